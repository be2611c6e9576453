"""A layer's operations in torch. They suit any device, dtype, hook or adapter, and are the kernels' reference."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..packed.layout import Layout
from .attention import Attending, attend, rotate
from .dropout import Dropout, drop
from .linear import project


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
