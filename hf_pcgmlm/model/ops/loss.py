"""The decoder and the cross-entropy in one, a chunk of tokens at a time."""

from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..packed.inputs import IGNORE
from .internals import is_capturing
from .linear import is_plain, linear, outer_sum

_CHUNK_LOGITS = 1 << 24  # the most logits alive at once on a CPU; an accelerator gets eight times as many
_TILE_LOGITS = 1 << 19  # a CPU works through a chunk in tiles that stay in its cache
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


class _DecoderLoss(torch.autograd.Function):
    """Gradients are computed along with the loss, while a chunk's logits exist, and only scaled in `backward`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, count: Tensor, low: torch.dtype
    ) -> Tensor:
        exact = torch.promote_types(weight.dtype, torch.float32)
        wants_weight = ctx.needs_input_grad[1]
        scales = (labels != IGNORE) / count.to(exact)
        labels = labels.where(labels != IGNORE, labels.max()).clamp(min=0)  # id 0 may be barred by a bias of -inf
        loss = scales.new_zeros(())
        grad_hidden = torch.empty_like(hidden, dtype=exact)
        grad_weight = torch.empty_like(weight, dtype=exact) if wants_weight else None
        grad_bias = torch.zeros_like(bias, dtype=exact)
        weight, bias = weight.to(low), bias.to(low)

        chunks = -(-len(hidden) * len(weight) // (_CHUNK_LOGITS if hidden.is_cpu else 8 * _CHUNK_LOGITS))
        step = -(-len(hidden) // chunks)
        span = max(256, _TILE_LOGITS // step // 64 * 64) if hidden.is_cpu else len(weight)
        tiles = [slice(start, start + span) for start in range(0, len(weight), span)]
        for start in range(0, len(hidden), step):
            x, y = hidden[start : start + step].to(low), labels[start : start + step]  # (n, D), (n,)
            scale = scales[start : start + step]
            exps, peaks, sums = [], [], []
            for tile in tiles:
                logits = linear(x, weight[tile], bias[tile]).to(exact)  # (n, span)
                peaks.append(logits.amax(1).clamp_(min=torch.finfo(exact).min))
                sums.append(logits.sub_(peaks[-1][:, None]).exp_().sum(1))
                exps.append(logits.to(low))
            peak = torch.stack(peaks)
            log_total = (peak + torch.stack(sums).log()).logsumexp(0)
            target, x = weight[y].to(exact), x.to(exact)
            loss += ((log_total - (x * target).sum(1) - bias[y]) * scale).sum()

            # The gradient of the logits is (softmax - one-hot) * scale, and a tile's softmax is its exps times a
            # factor for each token. That factor goes into the small operand, which saves a pass over the tile.
            grad_x = target * -scale[:, None]
            for tile, exp, factor in zip(tiles, exps, (peak - log_total).exp() * scale, strict=True):
                grad_x.addcmul_(linear(exp, weight[tile].T), factor[:, None])
                grad_bias[tile] += factor.to(low) @ exp
                if grad_weight is not None:
                    part = outer_sum(exp, (x * factor[:, None]).to(low))
                    grad_weight[tile].add_(part) if start else grad_weight[tile].copy_(part)
            grad_hidden[start : start + step] = grad_x
            grad_bias.index_add_(0, y, -scale)
            if grad_weight is not None:
                grad_weight.index_add_(0, y, x * -scale[:, None])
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
