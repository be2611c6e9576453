"""The CPU kernels as differentiable functions of float32 tensors, each beside its definition in torch."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from pcgmlm_runtime.kernels import ABSENT, activations, attention, dropout, norms
from pcgmlm_runtime.kernels.products import IN_BFLOAT16, PLAIN, product
from pcgmlm_runtime.kernels.threads import ONE_THREAD, Threads

from .attention import rotate
from .internals import openmp_address

Gradients = tuple[Tensor | None, ...]


class Operation:
    """Call an instance on its tensors. A tensor may be None where it is optional."""

    forward: Any  # (*tensors) -> output
    backward: Any  # (the output's gradient, which gradients are wanted, *tensors) -> Gradients
    reference: Any  # `forward` in torch's operations, for checks and for second derivatives

    def __call__(self, *tensors: Tensor | None) -> Tensor:
        return _Function.apply(self, *tensors) if torch.is_grad_enabled() else self.forward(*tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*tensors)
        return operation.forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if not torch.is_grad_enabled():
            return None, *ctx.operation.backward(grad, wanted, *tensors)
        inputs = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(ctx.operation.reference(*tensors), inputs, grad, create_graph=True))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _new(like: Tensor, width: int | None = None) -> Tensor:
    return like.new_empty((*like.shape[:-1], width or like.shape[-1]))


@dataclass
class Linear(Operation):
    bfloat16: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        multiply(out := _new(x, len(weight)), as_rows(x), as_rows(weight).T, self.bfloat16, bias)
        return out

    def backward(self, grad: Tensor, wanted: tuple[bool, ...], x: Tensor, weight: Tensor, _: object) -> Gradients:
        rows, d_x, d_weight = as_rows(grad), None, None
        if wanted[0]:
            multiply(d_x := _new(x), rows, as_rows(weight), self.bfloat16)
        if wanted[1]:
            multiply(d_weight := _new(weight), rows.T, as_rows(x), self.bfloat16)
        return d_x, d_weight, torch.from_numpy(rows).sum(0) if wanted[2] else None

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


@dataclass
class Norm(Operation):
    epsilon: float

    def forward(self, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        norms.norm(torch_threads(), as_rows(out := _new(x)), as_rows(x), as_rows(gain), as_rows(bias), self.epsilon)
        return out

    def backward(self, grad: Tensor, wanted: tuple[bool, ...], x: Tensor, gain: Tensor, _: object) -> Gradients:
        d_x, d_weights = _new(x), x.new_empty(2, len(gain))
        outputs = as_rows(d_x), as_rows(d_weights)
        norms.norm_backward(torch_threads(), *outputs, as_rows(grad), as_rows(x), as_rows(gain), self.epsilon)
        return d_x, d_weights[0], d_weights[1] if wanted[2] else None

    def reference(self, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        return F.layer_norm(x, gain.shape, gain, bias, self.epsilon)


@dataclass
class Gelu(Operation):
    gated: bool

    def forward(self, x: Tensor) -> Tensor:
        activations.gelu(torch_threads(), as_rows(out := _new(x, x.shape[-1] // (1 + self.gated))), as_rows(x))
        return out

    def backward(self, grad: Tensor, _: object, x: Tensor) -> Gradients:
        activations.gelu_backward(torch_threads(), as_rows(d_x := _new(x)), as_rows(grad), as_rows(x))
        return (d_x,)

    def reference(self, x: Tensor) -> Tensor:
        return F.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] if self.gated else F.gelu(x)


@dataclass
class Drop(Operation):
    probability: float
    seed: int

    def forward(self, x: Tensor) -> Tensor:
        dropout.dropout(torch_threads(), as_rows(out := _new(x)), as_rows(x), self.probability, self.seed)
        return out

    def backward(self, grad: Tensor, *_: object) -> Gradients:
        return (self.forward(grad),)

    def reference(self, x: Tensor) -> Tensor:
        return x * self.forward(torch.ones_like(x, dtype=torch.float32))


@dataclass
class Attention(Operation):
    """Its tensors are the queries, the keys and the values, or one that holds all three side by side."""

    offsets: np.ndarray
    wanted: np.ndarray  # the tokens that get an output
    angles: tuple[Tensor, Tensor] | None
    settings: attention.Settings

    def _triple(self, tensors: tuple[Tensor, ...]) -> tuple[np.ndarray, ...]:
        rows, width = tuple(map(as_rows, tensors)), tensors[0].shape[-1] // 3
        return rows if len(rows) == 3 else tuple(rows[0][:, part * width : (part + 1) * width] for part in range(3))

    def _arguments(self, tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
        cos, sin = map(as_rows, self.angles or (None, None))
        return self._triple(tensors), self.offsets, self.wanted, cos, sin, self.settings

    def forward(self, *tensors: Tensor) -> Tensor:
        out = tensors[0].new_empty(len(self.wanted), tensors[0].shape[-1] * len(tensors) // 3)
        attention.attention(torch_threads(), as_rows(out), *self._arguments(tensors))
        return out

    def backward(self, grad: Tensor, _: object, *tensors: Tensor) -> Gradients:
        gradients = tuple(map(_new, tensors))
        attention.attention_backward(torch_threads(), self._triple(gradients), as_rows(grad), *self._arguments(tensors))
        return gradients

    def reference(self, *tensors: Tensor) -> Tensor:
        (heads, window, probability, seed), lengths = self.settings, np.diff(self.offsets).tolist()
        q, k, v = torch.cat(tensors, -1).unflatten(-1, (3, heads, -1)).unbind(1)
        if self.angles:
            q, k = rotate(q, *self.angles), rotate(k, *self.angles)
        kept = Drop(probability, seed).reference(q.new_ones(heads, len(q), max(lengths))).permute(1, 0, 2)
        is_wanted = torch.zeros(len(q), dtype=torch.bool, device=q.device)
        is_wanted[self.wanted] = True
        contexts = []
        for query, key, value, factors, asks in zip(
            *(x.split(lengths) for x in (q, k, v, kept, is_wanted)), strict=True
        ):
            places = torch.arange(len(query), device=query.device)
            scores = torch.einsum("qhd,khd->khq", query[asks], key) * q.shape[-1] ** -0.5
            weights = scores.masked_fill((places[:, None, None] - places[asks]).abs() > window, -torch.inf).softmax(0)
            contexts.append(torch.einsum("khq,khd->qhd", weights * factors[..., : weights.shape[-1]], value))
        return torch.cat(contexts).flatten(1)


_OPENMP, _PROCESS = openmp_address("GOMP_parallel"), os.getpid()


def can_share_threads() -> bool:
    return bool(_OPENMP) or torch.get_num_threads() == 1


def torch_threads() -> Threads:
    """A forked child gets one thread, because the pool that it inherits would hang."""
    return (torch.get_num_threads(), _OPENMP, 0) if _OPENMP and os.getpid() == _PROCESS else ONE_THREAD


def as_rows(x: Tensor | None) -> np.ndarray:
    """Return a tensor as a contiguous matrix, which shares its memory if it is contiguous itself.

    `x.numpy()` would forbid resizing the tensor's storage for good, and FSDP frees a parameter by resizing it.
    """
    return ABSENT if x is None else np.ascontiguousarray(from_dlpack(to_dlpack(x)).numpy()).reshape(-1, x.shape[-1])


def multiply(
    out: Tensor, a: np.ndarray, b: np.ndarray, bfloat16: bool, bias: Tensor | None = None, add: bool = False
) -> None:
    """Store `a @ b + bias` in `out`, or add it."""
    product(torch_threads(), as_rows(out), a, b, IN_BFLOAT16 if bfloat16 else PLAIN, as_rows(bias), add)
