"""The runtime's backend for any model of transformers, on any device."""

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.arrays import Packed


class TorchBackend:
    """Gives a model's first output: its logits, or an encoder's last hidden states. The model must be in eval mode."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.pad_id = model, tokenizer.pad_token_id or 0
        self.takes_type_ids = "token_type_ids" in tokenizer.model_input_names

    @torch.no_grad()
    def __call__(self, batch: Packed) -> np.ndarray:
        inputs = batch.padded(self.pad_id)
        if batch.type_ids is None or not self.takes_type_ids:
            del inputs["token_type_ids"]
        tensors = {name: torch.from_numpy(values).to(self.model.device) for name, values in inputs.items()}
        outputs = self.model(**tensors)[0].float().cpu().numpy()
        is_token = inputs["attention_mask"] != 0
        return outputs[:, : is_token.shape[1]][is_token] if outputs.ndim == 3 else outputs
