"""Dropout that takes four decisions from each 64-bit word of torch's CPU generator, where torch takes one."""

import torch
from torch import Tensor, nn

from .linear import has_hooks, is_capturing

_LEVELS = 1 << 16  # the rate is rounded to a multiple of 1/65536, and the scale matches the rounded rate
_FINEST_RATE = 0.01  # nearer to 0 or 1 than this, the rounding would show


def is_active(module: nn.Module) -> bool:
    """Might calling this dropout module change its input?"""
    return type(module) is not nn.Dropout or has_hooks(module) or (module.training and module.p > 0)


def drop(module: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`module(x) + residual`."""
    if not (
        type(module) is nn.Dropout
        and module.training
        and _FINEST_RATE <= module.p <= 1 - _FINEST_RATE
        and x.is_cpu
        and not has_hooks(module)
        and not is_capturing()
    ):
        x = module(x) if is_active(module) else x
        return x if residual is None else x + residual
    dropped = round(module.p * _LEVELS)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    keep = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)
    scale = _LEVELS / (_LEVELS - dropped)
    if residual is not None:
        return torch.addcmul(residual, x, keep, value=scale)
    return x * keep.mul_(scale) if x.dtype.itemsize >= 4 else x * keep * scale  # 16 bits would round the scale
