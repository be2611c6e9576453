"""The decoder and the cross-entropy in one, a chunk of tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcgmlm_runtime.kernels import loss as kernels

from ..packed import IGNORE
from .choice import KernelOps, ops_for
from .functions import as_rows, multiply, torch_threads
from .internals import is_capturing
from .linear import add_product, is_plain, linear

_CHUNK_LOGITS = 1 << 24  # the most logits alive at once on a CPU; an accelerator gets eight times as many
# The kernels take fewer, which stay in the cache, but enough tokens to repay reading the decoder's matrix.
_CACHED_LOGITS, _FEWEST_TOKENS = 1 << 21, 256
SMOOTHING: Final = "label_smoothing"  # a keyword of the fast masked LMs
Gradients = tuple[Tensor, Tensor | None, Tensor]  # of the hidden states, and of the decoder's weight and bias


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


def _chunks(hidden: Tensor, vocab_size: int, most_logits: int) -> list[slice]:
    size = -(-len(hidden) // -(-len(hidden) * vocab_size // most_logits))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _with_torch(
    low: torch.dtype, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, count: Tensor, gradients: Gradients
) -> Tensor:
    """Return the loss, and add to the `gradients`. The products run in the dtype `low`."""
    (grad_hidden, grad_weight, grad_bias), exact = gradients, gradients[0].dtype
    scales = (labels != IGNORE) / count.to(exact)
    labels = labels.where(labels != IGNORE, labels.max()).clamp(min=0)  # id 0 may be barred by a bias of -inf
    loss, weight, bias = scales.new_zeros(()), weight.to(low), bias.to(low)
    for chunk in _chunks(hidden, len(weight), _CHUNK_LOGITS if hidden.is_cpu else 8 * _CHUNK_LOGITS):
        x, y, scale, grad_x = hidden[chunk].to(low), labels[chunk], scales[chunk, None], grad_hidden[chunk]
        exps = linear(x, weight, bias).to(exact)
        peak = exps.amax(1, keepdim=True)
        total = exps.sub_(peak).exp_().sum(1, keepdim=True)
        exps, target, x = exps.to(low), weight[y].to(exact), x.to(exact)
        loss += ((peak + total.log() - (x * target).sum(1, keepdim=True) - bias[y, None]) * scale).sum()

        # The gradient of the logits is (exps / total - one-hot) * scale. Each token's factor goes into the small
        # operand of a product, which saves a pass over the logits.
        factor = scale / total
        add_product(grad_x, exps, weight)
        grad_x.mul_(factor).addcmul_(target, scale, value=-1)
        grad_bias += factor[:, 0].to(low) @ exps
        grad_bias.index_add_(0, y, -scale[:, 0])
        if grad_weight is not None:
            add_product(grad_weight, exps.T, (x * factor).to(low))
            grad_weight.index_add_(0, y, x * -scale)
    return loss


def _with_kernels(
    bfloat16: bool, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, count: Tensor, gradients: Gradients
) -> Tensor:
    (grad_hidden, grad_weight, grad_bias), matrix = gradients, as_rows(weight)
    chunks = _chunks(hidden, len(weight), max(_CACHED_LOGITS, _FEWEST_TOKENS * len(weight)))
    losses, room = hidden.new_empty(len(hidden), 1), hidden.new_empty(chunks[0].stop, len(weight))
    for chunk in chunks:
        x, y = as_rows(hidden[chunk]), labels[chunk].contiguous().numpy()
        multiply(logits := room[: len(x)], x, matrix.T, bfloat16, bias)
        kernels.cross_entropy(torch_threads(), as_rows(losses[chunk]), as_rows(logits), y, 1 / float(count))
        multiply(grad_hidden[chunk], as_rows(logits), matrix, bfloat16)
        grad_bias += logits.sum(0)
        if grad_weight is not None:
            multiply(grad_weight, as_rows(logits).T, x, bfloat16, add=True)
    return losses.sum()


class _DecoderLoss(torch.autograd.Function):
    """Gradients are computed along with the loss, while a chunk's logits exist, and only scaled in `backward`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        count: Tensor,
        run: Callable[..., Tensor],
    ) -> Tensor:
        zeros = partial(torch.zeros, dtype=torch.promote_types(weight.dtype, torch.float32), device=hidden.device)
        gradients = zeros(hidden.shape), zeros(weight.shape) if ctx.needs_input_grad[1] else None, zeros(bias.shape)
        loss = run(hidden, weight, bias, labels, count, gradients)
        ctx.save_for_backward(*gradients)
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
    ops = ops_for(decoder, hidden)
    run = partial(_with_kernels, ops.bfloat16) if isinstance(ops, KernelOps) else partial(_with_torch, low)
    with torch.autocast(kind, enabled=False):
        loss = _DecoderLoss.apply(hidden, decoder.weight, bias, labels.long(), count, run)
        if not smoothing:
            return loss
        # Smoothing adds the target's logit less the mean one, and the mean logit is that of the mean embedding.
        weight, bias, target = at_least_float32(decoder.weight), at_least_float32(bias), labels.long().clamp(min=0)
        margins = (hidden * (weight[target] - weight.mean(0))).sum(1) + bias[target] - bias.mean()
        return loss + smoothing * (margins * (labels != IGNORE)).sum() / count
