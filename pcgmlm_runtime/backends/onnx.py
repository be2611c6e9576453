"""Running a `model.onnx` with ONNX Runtime, on the CPU."""

import importlib.util
import mmap
import os
from pathlib import Path

import numpy as np

from ..arrays import Packed
from ..errors import UsageError, as_usage_error
from . import default_threads

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_CALL_TOKENS = 512  # with padding. The activations of more would leave the processor's cache
_MOST_PADDING = 0.25  # of a sequence in a call


def require_onnx_packages(*packages: str) -> None:
    """Check that these packages are installed. Call this before anything imports ONNX Runtime."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(f"ONNX needs {', '.join(missing)}; run `pip install {' '.join(missing)}`")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the official builds send it unless told not to


def _scales_by_batch(path: Path) -> bool:
    """Return whether a graph quantizes its activations with one scale for all of a batch, as int8 ones do."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"DynamicQuantize") >= 0


class OnnxBackend:
    """Gives the graph's first output. An int8 graph gets one sequence at a time, so that no text affects another."""

    def __init__(self, path: Path, pad_id: int | None, threads: int | None = None) -> None:
        require_onnx_packages("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or default_threads()
        with as_usage_error(f"{path} cannot be loaded", Exception):  # its errors have no base class of their own
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.input_names = [node.name for node in self.session.get_inputs()]
        if unknown := set(self.input_names) - _INPUTS:
            raise UsageError(f"{path} needs the input {min(unknown)}; write it with `pcgmlm export --format onnx`")
        self.output_name, self.pad_id = self.session.get_outputs()[0].name, pad_id or 0
        self._call_tokens = 0 if _scales_by_batch(path) else _CALL_TOKENS * options.intra_op_num_threads

    def run(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        """Return the output for a padded batch."""
        return self.session.run([self.output_name], {name: inputs[name] for name in self.input_names})[0]

    def __call__(self, batch: Packed) -> np.ndarray:
        inputs, lengths, outputs, start = batch.padded(self.pad_id), batch.lengths.tolist(), [], 0
        while start < len(lengths):
            end, length = start + 1, lengths[start]
            most = min(len(lengths), start + self._call_tokens // length)
            while end < most and (1 - _MOST_PADDING) * length <= lengths[end] <= length:
                end += 1
            some = {name: values[start:end, :length] for name, values in inputs.items()}
            found = self.run(some)
            outputs.append(found[some["attention_mask"] != 0] if found.ndim == 3 else found)
            start = end
        return np.concatenate(outputs)
