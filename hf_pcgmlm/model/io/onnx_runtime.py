"""An ONNX folder behind the interface of a transformers model, for the commands that take a masked LM."""

import copy

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from pcgmlm_runtime.loading import open_onnx


class OnnxModel(nn.Module):
    """The runtime's ONNX backend, with as many threads as torch has. It serves inference only."""

    device = torch.device("cpu")

    def __init__(self, folder: object, config: PreTrainedConfig) -> None:
        super().__init__()
        self.backend, self.config = open_onnx(str(folder), config, torch.get_num_threads()), config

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

    def get_output_embeddings(self) -> None:
        """The decoder is inside the graph, so it cannot be run on the masked positions alone."""
