"""Rotary position embeddings, and the projection to queries, keys and values that they are applied to."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import ModernBertConfig

from ..ops.linear import cast_for_products, is_worth_splitting, linear, project, split_linear
from ..packed.inputs import Inputs
from ..packed.layout import Layout


def head_size(config: ModernBertConfig) -> int:
    return config.hidden_size // config.num_attention_heads


def frequencies(config: ModernBertConfig, layer_type: str, device: torch.device | None = None) -> Tensor:
    """The rotary frequencies. As in transformers, they are float32 whatever the type of the weights."""
    steps = torch.arange(0, head_size(config), 2, dtype=torch.float32, device=device)
    return 1.0 / config.rope_parameters[layer_type]["rope_theta"] ** (steps / head_size(config))


@dataclass
class Positions:
    """What the layers of one type, global or sliding, know about positions."""

    cos: Tensor  # (N, 1, head size)
    sin: Tensor  # the same shape; negated in the first half
    window: int | None  # how far to each side a token attends
    _rotations: Tensor | None = None

    def rotations(self, heads: int) -> Tensor:
        """Return complex (N, heads, head size / 2). A product that broadcast over heads would not be vectorized."""
        if self._rotations is None:
            half = self.cos.shape[-1] // 2
            self._rotations = torch.complex(self.cos[..., half:], self.sin[..., half:]).repeat(1, heads, 1)
        return self._rotations


def positions_of(config: ModernBertConfig, layer_type: str, inputs: Inputs, layout: Layout, like: Tensor) -> Positions:
    angles = inputs.positions()[..., None].float() * frequencies(config, layer_type, inputs.device)
    cos, sin = angles.cos(), angles.sin()
    both = torch.cat([cos, cos, -sin, sin], -1).to(torch.promote_types(like.dtype, torch.float32))
    cos, sin = layout.pack(both.expand(*inputs.shape, -1))[:, None].chunk(2, -1)
    return Positions(cos, sin, config.local_attention // 2 if layer_type == "sliding_attention" else None)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i of a head and channel i + size / 2 are one complex number."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def _project_and_rotate(hidden: Tensor, weight: Tensor, bias: Tensor | None, rotations: Tensor) -> Tensor:
    """Project with reordered weights, which puts each real part beside its imaginary part, and rotate in one pass.

    Queries and keys come out with their channels in the same new order, so their dot products do not change.
    """
    pairs = rotations.shape[-1]

    def interleave(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)

    x = linear(hidden, interleave(weight), None if bias is None else interleave(bias))
    numbers = torch.view_as_complex(x.to(rotations.dtype.to_real()).unflatten(-1, (-1, pairs, 2)))
    return torch.view_as_real(numbers * rotations).flatten(2).to(x.dtype)


def rotated_qkv(
    projection: nn.Module, hidden: Tensor, layout: Layout, prune: bool, positions: Positions
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, the rotated keys and the values, each as (tokens, heads, head size)."""
    cos, sin, size = positions.cos, positions.sin, positions.cos.shape[-1]
    if not is_worth_splitting(projection, hidden):
        query, key, value = project(projection, hidden).unflatten(-1, (3, -1, size)).unbind(1)
        return _rotate(*(layout.query_tokens(x, prune) for x in (query, cos, sin))), _rotate(key, cos, sin), value
    hidden, rotations = cast_for_products(hidden), positions.rotations(hidden.shape[-1] // size)
    to_query, to_key, to_value = split_linear(projection, 3)
    return (
        _project_and_rotate(layout.query_tokens(hidden, prune), *to_query, layout.query_tokens(rotations, prune)),
        _project_and_rotate(hidden, *to_key, rotations),
        linear(hidden, *to_value).unflatten(-1, (-1, size)),
    )
