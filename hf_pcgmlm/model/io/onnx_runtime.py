"""Running a folder that `pcgmlm export --format onnx` wrote, behind the interface of a transformers model."""

import copy
import importlib.util
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from ...errors import UsageError, as_usage_error

ONNX_FILE = "model.onnx"


def require_onnx_extra(*packages: str) -> None:
    """Check that these packages are installed. Call this before anything imports ONNX Runtime."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(f"ONNX needs {', '.join(missing)}; run `pip install {' '.join(missing)}`")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the official builds send it unless told not to


def is_onnx_folder(source: object) -> bool:
    """Whether the folder's only weights are ONNX. Many folders from the Hub hold both kinds, and PyTorch's win."""
    folder = Path(str(source))
    return (folder / ONNX_FILE).is_file() and not any([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")])


class OnnxModel(nn.Module):
    """An ONNX Runtime session on the CPU, with as many threads as torch has. It serves inference only."""

    device = torch.device("cpu")

    def __init__(self, path: Path, config: PreTrainedConfig) -> None:
        super().__init__()
        require_onnx_extra("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        with as_usage_error(f"{path} cannot be loaded", Exception):  # its errors have no base class of their own
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.path, self.config = path, config
        self.input_names = [node.name for node in self.session.get_inputs()]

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
        """The graph's first output, as `logits`."""
        inputs = {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids) if attention_mask is None else attention_mask,
            "token_type_ids": torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids,
        }
        if unknown := set(self.input_names) - set(inputs):
            raise UsageError(f"{self.path} needs the input {min(unknown)}; write it with `pcgmlm export --format onnx`")
        feed = {name: inputs[name].long().cpu().numpy() for name in self.input_names}
        return MaskedLMOutput(logits=torch.from_numpy(self.session.run(None, feed)[0]))

    def get_output_embeddings(self) -> None:
        """The decoder is inside the graph, so it cannot be run on the masked positions alone."""


def load_onnx_model(folder: object, config: PreTrainedConfig) -> OnnxModel:
    """Open the classifier or the masked LM in an ONNX folder."""
    model = OnnxModel(Path(str(folder), ONNX_FILE), config)
    if model.session.get_outputs()[0].name != "logits":
        raise UsageError(f"{model.path} is an encoder without a head, so it has no logits to predict from")
    return model
