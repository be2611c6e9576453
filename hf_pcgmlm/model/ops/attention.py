"""Attention on packed tokens, in torch's operations."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..packed.layout import Layout, in_blocks
from .dropout import Dropout, drop, probability
from .linear import autocasts_on_cpu
from .varlen import has_kernel, run_kernel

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
