"""Attention on packed tokens: the one function that every architecture calls."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..packed.layout import Layout
from .dropout import drop, is_active
from .kernels import has_kernel, run_kernel

_LONGEST_PLAIN_ROW = 512  # plain products keep every score, which longer rows have no memory for


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    dropout: nn.Module,
    *,
    prune: bool = False,
    weigh: bool = False,
    window: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """(N, heads, size) each, to the (N, heads * size) contexts; and the attention weights if `weigh`.

    With `prune`, only the wanted tokens' come out, and `query` holds those of `layout.asking`. With a `window`, a
    token reads no further than that.
    """
    if layout.bounds is not None and not weigh and not is_active(dropout):  # the kernel has no dropout
        longest = layout.keys.shapes[0][1]
        window = None if window is None or window >= longest - 1 else window
        if has_kernel(value.device, value.dtype, int(value.shape[-1]), window is not None):
            context = run_kernel(query, key, value, layout.bounds, longest, window).flatten(1)
            return layout.only_wanted(context) if prune else context, None
    early = prune and layout.queries is not None
    grid = layout.queries if early and layout.queries else layout.keys
    visible = layout.readable(window, early, query.device)
    buckets = zip(grid.spread(query), layout.keys.spread(key), layout.keys.spread(value), visible, strict=True)
    results = [_rectangle(*bucket, dropout, weigh) for bucket in buckets]
    context = grid.collect([context for context, _ in results])
    return layout.only_wanted(context) if prune and not early else context, results[0][1]


def _rectangle(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: nn.Module, weigh: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (rows, heads, T, size)
    bias = visible
    if visible is not None:
        lowest = torch.finfo(q.dtype).min / 2  # finite, so that a row with nothing to read stays finite
        bias = visible.to(q.dtype) if visible.is_floating_point() else (~visible).to(q.dtype) * lowest
    # Torch's fused CPU kernel has no dropout, and in bfloat16 its backward pass is slower than plain products.
    slow = q.dtype == torch.bfloat16 and q.requires_grad and k.shape[2] <= _LONGEST_PLAIN_ROW
    if weigh or (q.is_cpu and (slow or is_active(dropout))):
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
        weights = drop(dropout, (scores if bias is None else scores.add_(bias)).softmax(-1))
        context = weights @ v
    else:
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        context, weights = F.scaled_dot_product_attention(q, k, v, bias, rate), None
    return context.transpose(1, 2).flatten(2), weights if weigh else None
