"""Attention kernels that take concatenated sequences and no mask. A kernel is used only once it has passed a check."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

Kernel = Callable[..., Tensor]
KERNELS: dict[tuple[str, torch.dtype], Kernel] = {
    ("cuda", dtype): varlen_attn  # type: ignore[misc]
    for dtype in (torch.bfloat16, torch.float16)
}
MAX_GAP = 0.03  # bfloat16 rounds to about 0.004, and a window of 128 that is off by one gives about 0.09
_LONGEST_CHECKED = 8192  # plain attention takes about 2 GB there
_warned: list[str] = []
logger = logging.getLogger(__name__)


def run_kernel(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None) -> Tensor:
    """(N, heads, size) each. `bounds` holds where each sequence starts, and then N."""
    reach = {} if window is None else {"window_size": (window, window)}
    return KERNELS[q.device.type, q.dtype](q, k, v, bounds, bounds, longest, longest, **reach)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int | None) -> Tensor:
    """What `run_kernel` should return, by the definition of attention, in at least float32."""
    places = torch.arange(len(q), device=q.device)
    owners = torch.searchsorted(bounds.long(), places, right=True)
    hidden = (owners[:, None] != owners) | ((places[:, None] - places).abs() > (len(q) if window is None else window))
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)).transpose(0, 1) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def kernel_gap(device: torch.device, dtype: torch.dtype, size: int, window: int | None, length: int) -> float:
    """The relative error against plain attention, in the result or a gradient, on sequences of up to `length`."""
    draws = torch.randn(4, 8 + length, 2, size, generator=torch.Generator().manual_seed(0), device="cpu")
    *inputs, direction = (x.to(device, dtype).requires_grad_() for x in draws)
    bounds = torch.tensor([0, 1, 8, 8 + length, 8 + length], dtype=torch.int32, device=device)
    results = [run_kernel(*inputs, bounds, length, window), plain_attention(*inputs, bounds, window).to(dtype)]  # type: ignore[call-arg]
    found, expected = (torch.stack([y, *torch.autograd.grad(y, inputs, direction)]).float().flatten(1) for y in results)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf).max().detach())


@cache
def _passes(device: torch.device, dtype: torch.dtype, size: int, window: int | None, length: int) -> bool:
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)  # hides this from a checkpointed layer
    try:
        with torch.enable_grad(), hooks, torch.autocast(device.type, enabled=False):
            gap = kernel_gap(device, dtype, size, window, length)
        problem = None if gap < MAX_GAP else f"it is off by {gap:.2g} at a length of {length}"
    except torch.OutOfMemoryError:  # says nothing about the kernel, so it must not be remembered
        raise
    except Exception as error:  # an older card or torch, or a head size that the kernel was not built for
        problem = str(error).partition("\n")[0] or type(error).__name__
    if problem and not _warned:
        _warned.append(problem)
        logger.warning("The variable-length attention kernel is not used, and SDPA is: %s", problem)
    return problem is None


@torch.compiler.assume_constant_result
def _is_usable(device: torch.device, dtype: torch.dtype, size: int, window: int | None, length: int) -> bool:
    return (device.type, dtype) in KERNELS and _passes(device, dtype, size, window, length)


def has_kernel(value: Tensor, window: int | None, longest: int) -> bool:
    """Torch chooses among kernels by the sequence length, so each power of two that a run reaches is checked."""
    length = 16
    while length < longest and length < _LONGEST_CHECKED:  # a loop, since `longest` may be symbolic when compiling
        length *= 2
    return _is_usable(value.device, value.dtype, int(value.shape[-1]), window, length)
