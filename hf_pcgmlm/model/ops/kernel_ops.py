"""A layer's operations on the CPU kernels. A module that the kernels do not know is simply called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUActivation

from pcgmlm_runtime.kernels.attention import NO_WINDOW

from ..packed.layout import Layout
from .attention import Attending
from .dropout import Dropout, probability
from .functions import Attention, Drop, Gelu, Linear, Norm
from .torch_ops import TorchOps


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
