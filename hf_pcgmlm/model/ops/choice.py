"""A layer's operations in two sets with the same methods, and the choice between them for each forward pass.

`TorchOps` suits any device, dtype, hook or adapter, and is the reference. `KernelOps` runs on the CPU kernels.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUActivation

from pcgmlm_runtime.kernels.attention import NO_WINDOW
from pcgmlm_runtime.kernels.checks import passes
from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16
from pcgmlm_runtime.kernels.loss import cross_entropy
from pcgmlm_runtime.kernels.threads import ONE_THREAD

from ..layout import Layout
from .attention import Attending, attend, rotate
from .functions import Attention, Drop, Gelu, Linear, Norm, Operation, can_share_threads
from .internals import has_hooks, is_capturing, is_intercepted, own_parameters
from .linear import Dropout, drop, probability, project


class TorchOps:
    def project(self, linear: nn.Module, x: Tensor) -> Tensor:
        return project(linear, x)

    def normalize(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x)

    def activate(self, activation: Callable[[Tensor], Tensor], x: Tensor, gated: bool = False) -> Tensor:
        """Apply the activation. With `gated`, the second half of `x` multiplies that of the first."""
        if not gated:
            return activation(x)
        inner, gate = x.chunk(2, -1)
        return activation(inner.contiguous()) * gate  # GELU is slow on a strided tensor

    def drop(self, dropout: Dropout, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return drop(dropout, x, residual)

    def attend(
        self, linears: Sequence[nn.Module], hidden: Tensor, layout: Layout, prune: bool, how: Attending
    ) -> tuple[Tensor, Tensor | None]:
        """Return the context and, if asked for, the weights. `linears` make queries, keys and values: one, or three."""
        if len(linears) == 1:
            query, key, value = project(linears[0], hidden).chunk(3, -1)
            query = layout.query_tokens(query, prune)
        else:
            query, key, value = map(project, linears, (layout.query_tokens(hidden, prune), hidden, hidden))
        query, key, value = (x.unflatten(-1, (how.heads, -1)) for x in (query, key, value))
        if how.angles:
            query, key = rotate(query, *(layout.query_tokens(x, prune) for x in how.angles)), rotate(key, *how.angles)
        return attend((query, key, value), layout, how.dropout, prune, how.output_weights, how.window)


TORCH = TorchOps()


def is_narrow(linear: nn.Linear) -> bool:
    """Return whether the kernels' product suits this layer. For a wider one, torch's library is as fast or faster."""
    return min(linear.weight.shape) <= 256


def _seed() -> int:
    """Draw from torch's generator, whose state a resume and gradient checkpointing restore."""
    return int(torch.randint(1 << 62, (), device="cpu"))


@dataclass
class KernelOps(TorchOps):
    bfloat16: bool = False  # whether the factors of products are rounded to it. All tensors stay float32

    def project(self, linear: nn.Module, x: Tensor) -> Tensor:
        if type(linear) is nn.Linear and is_narrow(linear):
            return Linear(self.bfloat16)(x, linear.weight, linear.bias)
        return super().project(linear, x).float()

    def normalize(self, norm: nn.Module, x: Tensor) -> Tensor:
        if type(norm) is not nn.LayerNorm or norm.weight is None:
            return norm(x)
        return Norm(norm.eps)(x, norm.weight, norm.bias)

    def activate(self, activation: Callable[[Tensor], Tensor], x: Tensor, gated: bool = False) -> Tensor:
        is_gelu = activation is F.gelu or type(activation) is GELUActivation
        return Gelu(gated)(x) if is_gelu else super().activate(activation, x, gated)

    def drop(self, dropout: Dropout, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not (p := probability(dropout)) or p == 1:
            return super().drop(dropout, x, residual)
        return Drop(p, _seed())(x) if residual is None else Drop(p, _seed())(x) + residual

    def attend(
        self, linears: Sequence[nn.Module], hidden: Tensor, layout: Layout, prune: bool, how: Attending
    ) -> tuple[Tensor, Tensor | None]:
        p = probability(how.dropout)
        if layout.offsets is None or p is None or p == 1:
            context, weights = super().attend(linears, hidden, layout, prune, how)
            return context.float(), weights
        settings = (
            how.heads,
            NO_WINDOW if how.window is None else min(how.window, NO_WINDOW),
            float(p),
            _seed() if p else 0,
        )
        wanted = layout.wanted.numpy() if prune and layout.wanted is not None else np.arange(len(hidden))
        projections = [self.project(linear, hidden) for linear in linears]
        return Attention(layout.offsets, wanted, how.angles, settings)(*projections), None


_KNOWN_MODULES = ("torch.nn.modules.", "transformers.", "hf_pcgmlm.")


def _compare_with_torch() -> None:
    """Run each operation forward and backward, on sizes that fill no vector or tile exactly."""
    x, y, z = (
        (torch.arange(3 * 43 * 38, dtype=torch.float32, device="cpu") ** 2).sin().bfloat16().float().view(3, 43, 38)
    )
    cases: list[tuple[Operation, list[Tensor]]] = [
        (Linear(), [x, y[:38], z[0]]),
        (Linear(bfloat16=True), [x, y[:38], z[0]]),
        (Norm(1e-5), [x, y[0], z[0]]),
        (Gelu(True), [torch.hstack([x, y])]),
        (Drop(0.3, 1), [x]),
        (Attention(np.array([0, 3, 43]), np.arange(1, 43), (y[:, :19], z[:, :19]), (1, 9, 0.3, 1)), [x, y, z]),
    ]
    logits, labels = x.clone(), torch.arange(43, device="cpu") % 38
    cross_entropy(ONE_THREAD, (losses := torch.empty_like(x[:, :1])).numpy(), logits.numpy(), labels.numpy(), 1.0)
    if not (torch.allclose(losses.mean(), F.cross_entropy(x, labels)) and logits.sum(1).abs().max() < 1e-4):
        raise ArithmeticError("the loss differs from torch's")
    for operation, tensors in cases:
        inputs = [each.clone().requires_grad_() for each in tensors]
        found, expected = (run(*inputs) for run in (operation, operation.reference))
        results = [[out, *torch.autograd.grad(out, inputs, z[: len(out)])] for out in (found, expected)]
        if not all(torch.allclose(one, other, 1e-4, 1e-4) for one, other in zip(*results, strict=True)):
            raise ArithmeticError(f"{type(operation).__name__} differs from torch's")


@cache
def kernels_work() -> bool:
    """Check the kernels, once in each process. The first time on a machine, that compiles them."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)  # hides this from a checkpoint
    with torch.inference_mode(False), torch.enable_grad(), hooks, torch.autocast("cpu", enabled=False):
        return passes(_compare_with_torch)


def seconds_to_prepare(device: torch.device) -> float:
    """Have the kernels ready for a run on this device, and return the time that it took, which no budget should pay."""
    start = time.monotonic()
    if device.type == "cpu":
        kernels_work()
    return time.monotonic() - start


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32)


def _is_changed(module: nn.Module) -> bool:
    is_hooked = has_hooks(module) and type(module) is not nn.Embedding  # which is called either way
    return is_hooked or not type(module).__module__.startswith(_KNOWN_MODULES)


def _suits_autocast(model: nn.Module, layout: Layout | None) -> bool:
    """A wide model leaves its products to torch, and pays for a cast of each one's result to float32.

    That is worth it only for sequences of different lengths, which torch's attention has to pad.
    """
    linears = (each for each in model.modules() if type(each) is nn.Linear)
    gains = (layout is not None and layout.lengths_differ) or all(map(is_narrow, linears))
    return HAS_BFLOAT16 and gains and torch.get_autocast_dtype("cpu") == torch.bfloat16


def ops_for(model: nn.Module, x: Tensor | None = None, layout: Layout | None = None) -> TorchOps:
    """Return the operations for one forward pass of this model or part of a model, whose input is `x` if not ids.

    Hooks, adapters, other dtypes and devices, and whatever records or intercepts torch's calls need torch's.
    """
    if is_capturing() or is_intercepted() or not (_is_plain(x) and can_share_threads()):
        return TORCH
    for module in model.modules():
        if not all(map(_is_plain, own_parameters(module))) or (module is not model and _is_changed(module)):
            return TORCH
    autocasts = torch.is_autocast_enabled("cpu")
    return KernelOps(autocasts) if (not autocasts or _suits_autocast(model, layout)) and kernels_work() else TORCH
