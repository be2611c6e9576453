"""Dropout that takes four decisions from each 64-bit word of torch's CPU generator, where torch takes one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .internals import has_hooks, is_capturing

Dropout = nn.Module | float  # a dropout module, whatever has replaced one, or the probability that applies now
_LEVELS = 1 << 16  # the probability is rounded to a multiple of 1/65536, and the scale matches the rounded value
_FINEST = 0.01  # nearer to 0 or 1 than this, the rounding would show


def probability(dropout: Dropout) -> float | None:
    """The probability that applies now; None for a module that must be called, because it may do anything."""
    if not isinstance(dropout, nn.Module):
        return dropout
    return dropout.p * dropout.training if type(dropout) is nn.Dropout and not has_hooks(dropout) else None


def drop(dropout: Dropout, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`dropout(x) + residual`."""
    p = probability(dropout)
    if p is None or not _FINEST <= p <= 1 - _FINEST or not x.is_cpu or is_capturing():
        x = dropout(x) if p is None else F.dropout(x, p) if p else x  # type: ignore[operator]
        return x if residual is None else x + residual
    dropped = round(p * _LEVELS)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    keep = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)
    scale = _LEVELS / (_LEVELS - dropped)
    if residual is not None:
        return torch.addcmul(residual, x, keep, value=scale)
    return x * keep.mul_(scale) if x.dtype.itemsize >= 4 else x * keep * scale  # 16 bits would round the scale
