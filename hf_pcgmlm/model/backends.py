"""Bridges to the runtime: any model of transformers as its backend, and its ONNX backend as a model of transformers."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import MaskedLMOutput

from pcgmlm_runtime.arrays import Packed
from pcgmlm_runtime.files import ONNX_FILE
from pcgmlm_runtime.loading import open_onnx

from ..errors import UsageError
from .checkpoint import Checkpoint, check_tokenizer_fits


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


class OnnxModel(nn.Module):
    """The runtime's ONNX backend, with as many threads as torch has. It serves inference only."""

    device = torch.device("cpu")

    def __init__(self, folder: object, config: PreTrainedConfig) -> None:
        super().__init__()
        self.backend, self.config = open_onnx(str(folder), config, torch.get_num_threads()), config
        self.path = Path(str(folder), ONNX_FILE)

    @property
    def base_model(self) -> PreTrainedModel:
        """The encoder's modules without their weights, for code that asks how the model is built."""
        with torch.device("meta"):
            return AutoModel.from_config(copy.deepcopy(self.config))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        return_dict: bool = True,
    ) -> MaskedLMOutput:
        inputs = {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids) if attention_mask is None else attention_mask,
            "token_type_ids": torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids,
        }
        arrays = {name: values.long().cpu().numpy() for name, values in inputs.items()}
        return MaskedLMOutput(logits=torch.from_numpy(self.backend.run(arrays)))

    def embedding_matrix(self) -> Tensor:
        """Return the graph's largest matrix with a row for each token. That of an int8 export is not scaled."""
        import onnx

        stored = onnx.load(self.path).graph.initializer
        matrices = [each for each in stored if len(each.dims) == 2 and each.dims[0] == self.config.vocab_size]
        if not matrices:
            raise UsageError(f"{self.path} holds no embedding matrix for {self.config.vocab_size:,} tokens")
        return torch.tensor(onnx.numpy_helper.to_array(max(matrices, key=lambda each: each.dims[1])))

    def get_output_embeddings(self) -> None:
        """The decoder is inside the graph, so it cannot be run on the masked positions alone."""


def load_for_inference(checkpoint: Checkpoint, model_class: type[PreTrainedModel]) -> PreTrainedModel:
    """Return a saved model on the accelerator, if there is one, or an ONNX export on the CPU."""
    if checkpoint.is_onnx:
        model = OnnxModel(checkpoint.name, checkpoint.copy_config())
    else:
        model = checkpoint.load(model_class).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    check_tokenizer_fits(checkpoint.tokenizer, checkpoint.config)
    return model
