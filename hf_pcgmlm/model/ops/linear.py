"""Linear layers and dropout in torch, by the fastest method that leaves hooks and adapters in effect."""

import platform
from pathlib import Path
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layout import rounded
from .internals import HAS_ONEDNN_LINEAR, has_hooks, is_capturing, onednn_linear

_SMALLEST_ONEDNN_PRODUCT = 1 << 24  # multiply-adds; below this its set-up costs more than it saves


def _onednn_is_faster() -> bool:
    """Torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors; its oneDNN does not."""
    if not HAS_ONEDNN_LINEAR:
        return False
    try:
        with Path("/proc/cpuinfo").open() as info:
            vendor = info.read(256)
    except OSError:
        vendor = platform.processor()
    return "AuthenticAMD" in vendor and torch.backends.cpu.get_cpu_capability() == "AVX512"


PREFER_ONEDNN = _onednn_is_faster()


def is_plain(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Is calling this module nothing but `F.linear` with its weights?"""
    return type(module) is nn.Linear and type(module.weight) in (nn.Parameter, Tensor) and not has_hooks(module)


def _takes_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFER_ONEDNN
        and not is_capturing()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * weight.shape[0] >= _SMALLEST_ONEDNN_PRODUCT
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        rows = grad.reshape(-1, grad.shape[-1])
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if wants_x else None,
            outer_sum(rows, x.reshape(-1, x.shape[-1])) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def autocasts_on_cpu(x: Tensor) -> bool:
    """oneDNN then runs the products, and compiles each new shape, which takes about as long as the product itself."""
    return x.is_cpu and x.dtype != torch.float64 and torch.is_autocast_enabled("cpu") and not is_capturing()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if autocasts_on_cpu(x) and x.ndim == 2 and rounded(len(x), 5) != len(x):  # so that few shapes occur
        padded = F.pad(x.to(torch.get_autocast_dtype("cpu")), (0, 0, 0, rounded(len(x), 4) - len(x)))
        return F.linear(padded, weight, bias)[: len(x)]
    if not _takes_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _OneDNNLinear.apply(x, weight, bias) if torch.is_grad_enabled() else onednn_linear(x, weight, bias)


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b` for (N, A) and (N, B). oneDNN copies its left operand when transposed, so that is the narrower one."""
    if not _takes_onednn(a.T, b.T):
        return a.T @ b
    if a.shape[1] <= b.shape[1]:
        return linear(a.T, b.T)
    return linear(b.T, a.T).T.contiguous()


def project(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, for a linear layer or whatever has replaced it."""
    return linear(x, module.weight, module.bias) if is_plain(module) else module(x)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` may be more precise than the factors."""
    if a.dtype == total.dtype and not _takes_onednn(a, b.T):
        total.addmm_(a, b)
    else:
        total += linear(a, b.T) if a.is_contiguous() else outer_sum(a.T, b)


Dropout = nn.Module | float  # a dropout module, whatever has replaced one, or the probability that applies now
_LEVELS = 1 << 16  # the probability is rounded to a multiple of 1/65536, and the scale matches the rounded value
_FINEST = 0.01  # nearer to 0 or 1 than this, the rounding would show


def probability(dropout: Dropout) -> float | None:
    """The probability that applies now; None for a module that must be called, because it may do anything."""
    if not isinstance(dropout, nn.Module):
        return dropout
    return (dropout.p if dropout.training else 0.0) if type(dropout) is nn.Dropout and not has_hooks(dropout) else None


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
