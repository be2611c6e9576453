"""The kernels' matrix product on tensors."""

import numpy as np
from torch import Tensor

from pcgmlm_runtime.kernels import ABSENT
from pcgmlm_runtime.kernels.products import IN_BFLOAT16, PLAIN, product

from .threads import torch_threads


def as_rows(x: Tensor | None) -> np.ndarray:
    """Return a tensor as a contiguous matrix, which shares its memory if it is contiguous itself."""
    return ABSENT if x is None else np.ascontiguousarray(x.numpy()).reshape(-1, x.shape[-1])


def multiply(
    out: Tensor, a: np.ndarray, b: np.ndarray, bfloat16: bool, bias: Tensor | None = None, add: bool = False
) -> None:
    """Store `a @ b + bias` in `out`, or add it."""
    product(torch_threads(), as_rows(out), a, b, IN_BFLOAT16 if bfloat16 else PLAIN, as_rows(bias), add)
