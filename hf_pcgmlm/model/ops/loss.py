"""The decoder and the cross-entropy in one, a chunk of tokens at a time."""

from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..packed.inputs import IGNORE
from .internals import is_capturing
from .linear import add_product, is_plain, linear

_CHUNK_LOGITS = 1 << 24  # the most logits alive at once on a CPU; an accelerator gets eight times as many
# A CPU works through a chunk in tiles of the vocabulary, which stay in its caches.
_CPU_CHUNK_TOKENS = 704
_TILE_LOGITS = 1 << 19
SMOOTHING: Final = "label_smoothing"  # a keyword of the fast masked LMs


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def denominator(total: Tensor | float | None, own: Tensor | int, device: torch.device) -> Tensor:
    """What a summed loss is divided by: the count over the whole step where known. Never 0."""
    return torch.as_tensor(own if total is None else total, device=device).reshape(()).clamp(min=1)


def cross_entropy(
    logits: Tensor, labels: Tensor, total: Tensor | float | None = None, smoothing: float = 0.0
) -> Tensor:
    """The mean over labels other than -100, and 0 where there is none."""
    labels = labels.reshape(-1).to(logits.device, torch.long)
    summed = F.cross_entropy(
        at_least_float32(logits).flatten(0, -2), labels, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing
    )
    return summed / denominator(total, (labels != IGNORE).sum(), logits.device)


def _chunk_and_tile_sizes(tokens: int, vocab_size: int, is_cpu: bool) -> tuple[int, int]:
    """How many tokens go into a chunk, and how much of the vocabulary into a tile."""
    chunks = -(-tokens * vocab_size // (_CHUNK_LOGITS if is_cpu else 8 * _CHUNK_LOGITS))
    if not is_cpu:
        return -(-tokens // chunks), vocab_size
    chunk_size = -(-tokens // max(chunks, -(-tokens // _CPU_CHUNK_TOKENS)))
    return chunk_size, max(256, _TILE_LOGITS // chunk_size // 64 * 64)


class _DecoderLoss(torch.autograd.Function):
    """Gradients are computed along with the loss, while a chunk's logits exist, and only scaled in `backward`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, count: Tensor, low: torch.dtype
    ) -> Tensor:
        exact = torch.promote_types(weight.dtype, torch.float32)
        scales = (labels != IGNORE) / count.to(exact)
        labels = labels.where(labels != IGNORE, labels.max()).clamp(min=0)  # id 0 may be barred by a bias of -inf
        loss = scales.new_zeros(())
        grad_hidden = torch.zeros_like(hidden, dtype=exact)
        grad_weight = torch.zeros_like(weight, dtype=exact) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=exact)
        weight, bias = weight.to(low), bias.to(low)

        chunk_size, tile_size = _chunk_and_tile_sizes(len(hidden), len(weight), hidden.is_cpu)
        tiles = [slice(start, start + tile_size) for start in range(0, len(weight), tile_size)]
        chunks = (each.split(chunk_size) for each in (hidden.to(low), labels, scales[:, None], grad_hidden))
        for x, y, scale, grad_x in zip(*chunks, strict=True):  # (n, D), (n,), (n, 1), (n, D)
            blocks, peaks = [], []  # each tile's (n, tile size) logits, which become exp(logit - peak)
            for tile in tiles:
                blocks.append(linear(x, weight[tile], bias[tile]))
                peaks.append(blocks[-1].amax(1, keepdim=True))
            peak, total = torch.stack(peaks).amax(0).to(exact), torch.zeros_like(scale)
            for number, tile in enumerate(tiles):
                exps = blocks[number].to(exact).sub_(peak).exp_()
                total += exps.sum(1, keepdim=True)
                blocks[number] = exps.to(low)
                add_product(grad_x, blocks[number], weight[tile])
            target, x = weight[y].to(exact), x.to(exact)
            loss += ((peak + total.log() - (x * target).sum(1, keepdim=True) - bias[y, None]) * scale).sum()

            # The gradient of the logits is (exps / total - one-hot) * scale. Each token's factor goes into the small
            # operand of a product, which saves a pass over the tiles.
            factor = scale / total
            grad_x.mul_(factor).addcmul_(target, scale, value=-1)
            scaled_x, factor = (x * factor).to(low), factor[:, 0].to(low)
            for tile, block in zip(tiles, blocks, strict=True):
                grad_bias[tile] += factor @ block
                if grad_weight is not None:
                    add_product(grad_weight[tile], block.T, scaled_x)
            grad_bias.index_add_(0, y, -scale[:, 0])
            if grad_weight is not None:
                grad_weight.index_add_(0, y, x * -scale)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("second derivatives of the masked-LM loss need the full logits; pass skip_logits=False")
        return *(g if g is None else g * grad for g in ctx.saved_tensors), None, None, None


@torch.compiler.disable
def decoder_loss(
    hidden: Tensor, decoder: nn.Module, labels: Tensor, total: Tensor | float | None = None, smoothing: float = 0.0
) -> Tensor:
    """`cross_entropy(decoder(hidden), ...)` for (N, D) tokens, of which few or none lack a label."""
    kind = hidden.device.type
    low = hidden.dtype
    if torch.is_autocast_enabled(kind) and low != torch.float64:
        low = torch.get_autocast_dtype(kind)
    # float16 needs the gradient scaler's factor before it rounds, and that arrives only in the backward pass.
    if not (is_plain(decoder) and len(hidden) and torch.is_grad_enabled()) or low == torch.float16 or is_capturing():
        return cross_entropy(decoder(hidden), labels, total, smoothing)
    bias: Tensor = decoder.weight.new_zeros(len(decoder.weight)) if decoder.bias is None else decoder.bias
    count = denominator(total, (labels != IGNORE).sum(), hidden.device)
    with torch.autocast(kind, enabled=False):
        loss = _DecoderLoss.apply(hidden, decoder.weight, bias, labels.long(), count, low)
        if not smoothing:
            return loss
        # Smoothing adds the target's logit less the mean one, and the mean logit is that of the mean embedding.
        weight, bias, target = at_least_float32(decoder.weight), at_least_float32(bias), labels.long().clamp(min=0)
        margins = (hidden * (weight[target] - weight.mean(0))).sum(1) + bias[target] - bias.mean()
        return loss + smoothing * (margins * (labels != IGNORE)).sum() / count
