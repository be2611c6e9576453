"""Attention on packed tokens, in torch's operations."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from ..layout import Layout, in_blocks
from .linear import Dropout, autocasts_on_cpu, drop, probability

# From Hopper on, torch prefers cuDNN, which builds a plan for each new shape. Batches of text have many shapes.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LONGEST_EAGER = 512  # eager attention keeps every score, which takes too much memory for longer sequences


class Attending(NamedTuple):
    """How a layer attends."""

    heads: int
    dropout: Dropout
    output_weights: bool
    window: int | None = None  # how far to each side a token attends
    angles: tuple[Tensor, Tensor] | None = None  # the cosines and sines of rotary positions, each (N, head size / 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (N, heads, size) by its positions. Channel i and channel i + size / 2 are one complex number."""
    cos, sin = torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def attend(
    qkv: Sequence[Tensor], layout: Layout, dropout: Dropout, prune: bool, weights: bool, window: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """Take (N, heads, size) queries, keys and values. Return (N, heads * size), and with `weights` the attention.

    With `prune`, only the wanted tokens are returned, and the queries are those of `layout.query_tokens`. With a
    `window`, a token attends at most that far to each side.
    """
    query, key, value = qkv
    if layout.bounds is not None and not weights and probability(dropout) == 0:  # the kernel has no dropout
        longest = layout.keys.shapes[0][1]
        window = None if window is None or window >= longest - 1 else window
        if has_kernel(value, window, longest):
            context = run_kernel(query, key, value, layout.bounds, longest, window).flatten(1)
            return layout.only_wanted(context) if prune else context, None
    few_queries = prune and layout.queries is not None
    band = window if window and not weights and layout.is_banded(window) else 0
    if band and few_queries and layout.wanted is not None:  # a block has a place for each token's query
        query, few_queries = query.new_zeros(key.shape).index_copy(0, layout.wanted, query), False
    grid = layout.queries if few_queries and layout.queries else layout.keys
    visible = layout.banded_masks(band, query.device) if band else layout.masks(window, few_queries, query.device)
    # Buckets of varying shape are faster in float32, for which nothing is compiled.
    if in_float32 := autocasts_on_cpu(value) and len(layout.keys.shapes) > 1:
        query, key, value = query.float(), key.float(), value.float()
    buckets = zip(grid.spread(query), layout.keys.spread(key), layout.keys.spread(value), visible, strict=True)
    with torch.autocast("cpu", enabled=False) if in_float32 else nullcontext():
        results = [_attend_band(*x, dropout, band) if band else _attend_bucket(*x, dropout, weights) for x in buckets]
    context = grid.collect([context for context, _ in results])
    return layout.only_wanted(context) if prune and not few_queries else context, results[0][1]


def _attend_band(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: Dropout, window: int
) -> tuple[Tensor, None]:
    """Attend within a window in linear time and memory: each block of queries sees three blocks of keys."""

    def with_neighbours(x: Tensor) -> Tensor:  # as overlapping views. The mask hides another sequence's block
        tokens = F.pad(in_blocks(x, window, False).flatten(0, 1), [0, 0, 0, 0, window, window])
        return tokens.unfold(0, 3 * window, window).permute(0, 3, 1, 2)

    blocks = in_blocks(q, window, False), with_neighbours(k), with_neighbours(v)
    context, _ = _attend_bucket(*blocks, visible, dropout, False)
    return context.reshape(len(q), -1, context.shape[-1])[:, : q.shape[1]], None


def _attend_bucket(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: Dropout, output_weights: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (sequences, heads, T, size)
    bias = visible
    if visible is not None:
        lowest = torch.finfo(q.dtype).min / 2  # finite, so that a fully masked query stays finite
        bias = visible.to(q.dtype) if visible.is_floating_point() else (~visible).to(q.dtype) * lowest
    # Torch's fused CPU kernel has no dropout, and in bfloat16 its backward pass is slower than eager attention.
    slow = q.dtype == torch.bfloat16 and q.requires_grad and k.shape[2] <= _LONGEST_EAGER
    if output_weights or (q.is_cpu and (slow or probability(dropout) != 0)):
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
        weights = drop(dropout, (scores if bias is None else scores.add_(bias)).softmax(-1))
        context = weights @ v
    else:
        p = getattr(dropout, "p", 0.0) * dropout.training if isinstance(dropout, torch.nn.Module) else dropout
        with sdpa_kernel(_WITHOUT_CUDNN) if q.is_cuda else nullcontext():
            context, weights = F.scaled_dot_product_attention(q, k, v, bias, p), None
    return context.transpose(1, 2).flatten(2), weights if output_weights else None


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
