"""CPU bodies for aten's flash-attention operators, with CUDA's checks, so that torch's real `varlen_attn` runs."""

from itertools import pairwise

import torch

LENGTHS = []  # the longest sequence of each forward call
_library = torch.library.Library("aten", "IMPL")


def _sequences(q, k, v, bounds, left, right):
    """For each sequence: its tokens, its (heads, length, size) queries, keys and values, and its attention weights."""
    for start, end in pairwise(bounds.tolist()):
        query, key, value = (x[start:end].float().transpose(0, 1) for x in (q, k, v))
        scores, places = query @ key.mT * q.shape[-1] ** -0.5, torch.arange(end - start)
        if left is not None and left >= 0:
            distances = places[:, None] - places
            scores = scores.masked_fill((distances > left) | (-distances > right), -torch.inf)
        yield slice(start, end), query, key, value, scores.softmax(-1)


def _check(q, k, v, bounds, longest, capability):
    lengths = bounds.diff()
    conditions = {
        "FlashAttention only supports Ampere GPUs or newer.": capability >= (8, 0),
        "FlashAttention only support fp16 and bf16 data type": q.dtype in (torch.half, torch.bfloat16),
        "query, key and value must have the same dtype": q.dtype == k.dtype == v.dtype,
        "cu_seqlens_q must have dtype int32": bounds.dtype == torch.int32 and bounds.is_contiguous(),
        "Input tensor must have contiguous last dimension": all(x.stride(-1) == 1 for x in (q, k, v)),
        "head_size must be a multiple of 8": q.shape[-1] % 8 == 0 and q.shape[-1] <= 256,
        "tokens would stay unwritten": bounds[-1] == len(q) and lengths.min() >= 0 and lengths.max() <= longest,
    }
    for message, holds in conditions.items():
        if not holds:
            raise RuntimeError(message)


def _backward(grad, q, k, v, _out, _lse, bounds, *_, window_size_left=None, window_size_right=None, **__):
    assert grad.dtype == q.dtype, "query and dout must have the same dtype"
    grads = tuple(map(torch.empty_like, (q, k, v)))
    for tokens, query, key, value, weights in _sequences(q, k, v, bounds, window_size_left, window_size_right):
        of_output = grad[tokens].float().transpose(0, 1)
        of_weights = of_output @ value.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        for whole, part in zip(grads, (of_scores @ key, of_scores.mT @ query, weights.mT @ of_output), strict=True):
            whole[tokens] = part.transpose(0, 1)
    return grads


def install(capability):
    def forward(q, k, v, bounds, _bounds_k, longest, *_, window_size_left=None, window_size_right=None, **__):
        _check(q, k, v, bounds, longest, capability)
        LENGTHS.append(longest)
        output = torch.empty_like(q)
        for tokens, _, _, value, weights in _sequences(q, k, v, bounds, window_size_left, window_size_right):
            output[tokens] = (weights @ value).transpose(0, 1)
        return output, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(0), torch.zeros(0)

    _library.impl("_flash_attention_forward", forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")
