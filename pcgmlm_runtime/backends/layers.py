"""A checkpoint's layers, each as a function on the CPU kernels."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import UsageError
from ..kernels import ABSENT
from ..kernels.activations import gelu
from ..kernels.attention import attention
from ..kernels.norms import norm
from ..kernels.products import IN_BFLOAT16, PACKED, pack, product
from ..kernels.threads import Threads


class Weights:
    """The tensors of a model.safetensors. Each must have the shape that the config asks for.

    With `in_bfloat16`, the encoder's layers multiply in that precision. The head never does.
    """

    def __init__(self, path: Path, in_bfloat16: bool = False) -> None:
        self.in_bfloat16 = in_bfloat16
        try:
            self._file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise UsageError(f"{path} cannot be read: {error}") from error
        self.unused, self._missing_prefix = set(self._file.keys()), ""

    def keep_only_encoder(self, prefix: str) -> None:
        """Ignore any head, and find the tensors of an encoder that was saved alone, and so without this prefix."""
        if not any(name.startswith(prefix) for name in self.unused):
            self.unused, self._missing_prefix = {prefix + name for name in self.unused}, prefix
        self.unused = {name for name in self.unused if name.startswith(prefix)}

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Return a tensor as a float32 matrix."""
        if name not in self.unused:
            raise UsageError(f"it lacks the tensor {name}")
        stored = self._file.get_slice(name.removeprefix(self._missing_prefix))
        if stored.get_dtype() not in ("F32", "F16") or tuple(stored.get_shape()) != shape:
            raise UsageError(f"{name} is {stored.get_dtype()} of shape {stored.get_shape()}")
        self.unused.remove(name)
        return np.atleast_2d(self._file.get_tensor(name.removeprefix(self._missing_prefix))).astype(
            np.float32, copy=False
        )


class Embedding:
    def __init__(self, weights: Weights, name: str, count: int, width: int) -> None:
        self.name, self.table = name, weights.take(f"{name}.weight", count, width)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        if ids.min() < 0 or ids.max() >= len(self.table):
            bad = ids.min() if ids.min() < 0 else ids.max()
            raise UsageError(f"the input holds {bad}, but {self.name} has the ids 0 to {len(self.table) - 1}")
        return self.table.take(ids, 0)


class Linear:
    """Several `names` give one layer, with their outputs side by side."""

    def __init__(self, weights: Weights, names: list[str], inputs: int, outputs: int, has_bias: bool = True) -> None:
        self.width = outputs * len(names)
        self.form = PACKED + IN_BFLOAT16 if weights.in_bfloat16 and ".layer" in names[0] else PACKED
        self.packed = pack(np.vstack([weights.take(f"{name}.weight", outputs, inputs) for name in names]).T, self.form)
        self.bias = np.hstack([weights.take(f"{name}.bias", outputs) for name in names]) if has_bias else ABSENT

    def __call__(self, threads: Threads, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(x), self.width), np.float32) if add_to is None else add_to
        product(threads, out, x, self.packed, self.form, self.bias, add_to is not None)
        return out


class Norm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float, has_bias: bool = True) -> None:
        self.gain, self.epsilon = weights.take(f"{name}.weight", width), float(epsilon)
        self.bias = weights.take(f"{name}.bias", width) if has_bias else ABSENT

    def __call__(self, threads: Threads, x: np.ndarray) -> np.ndarray:
        norm(threads, out := np.empty_like(x), x, self.gain, self.bias, self.epsilon)
        return out


def activate(threads: Threads, x: np.ndarray, gated: bool = False) -> np.ndarray:
    gelu(threads, out := np.empty((len(x), x.shape[1] // 2), np.float32) if gated else x, x)
    return out


def attend(
    threads: Threads, qkv: np.ndarray, offsets: np.ndarray, heads: int, window: int, cos: np.ndarray, sin: np.ndarray
) -> np.ndarray:
    width = qkv.shape[1] // 3
    out, parts = np.empty((len(qkv), width), np.float32), (qkv[:, :width], qkv[:, width:-width], qkv[:, -width:])
    attention(threads, out, parts, offsets, np.arange(len(qkv)), cos, sin, (heads, window, 0.0, 0))
    return out
