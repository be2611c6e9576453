"""The one forward pass that both faces and every head use."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..pcg32 import PCG32, normals
from .inputs import Inputs, lay_out
from .layers import Embeddings, PCGBertLayer
from .layout import Layout

_INIT_BLOCK = 1 << 20


@dataclass
class Encoded:
    tokens: Tensor  # (N, D): in C order, the wanted positions or every packed token
    layout: Layout
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    def select(self, values: Tensor) -> Tensor:
        """The values of a (B, T) tensor that go with `tokens`."""
        values = self.layout.pack(values)
        return values if self.layout.wanted is None else values.index_select(0, self.layout.wanted)

    def padded(self) -> Tensor:
        """Every packed token back in its place, as (B, T, D)."""
        return self.layout.unpack(self.tokens)


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layer = nn.ModuleList(PCGBertLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, hidden: Tensor, layout: Layout, keep_states: bool, keep_weights: bool) -> Encoded:
        states, attentions = [hidden] if keep_states else [], []
        prune = False
        for depth, layer in enumerate(self.layer, 1):
            prune = depth == len(self.layer) and layout.queries is not None
            hidden, weights = layer(hidden, layout, prune, keep_weights)
            if keep_states:
                states.append(hidden)
            attentions.append(weights)
        if layout.wanted is not None and not prune:
            hidden = hidden.index_select(0, layout.wanted)
        return Encoded(
            hidden,
            layout,
            tuple(layout.unpack(state) for state in states) if keep_states else None,
            tuple(attentions) if keep_weights else None,
        )


class Encoding:
    """For a module with `config`, `embeddings` and `encoder`."""

    config: Any
    embeddings: Embeddings
    encoder: Stack

    def encode(
        self,
        inputs: Inputs,
        wanted: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        only: bool = False,
        hidden_states: bool = False,
        attentions: bool = False,
        sparse: bool = False,
    ) -> Encoded:
        """Encode the real tokens, and those that the (B, T) flags `wanted` name even if they are padding.

        With `only`, just the wanted ones come out. `labels` are token ids to check along with the inputs.
        """
        layout = lay_out(inputs, self.config, wanted, labels, only, dense=attentions)
        if hidden_states:
            layout.queries = None  # the last layer's state is asked for in full
        return self.encoder(self.embeddings(inputs, layout, sparse), layout, hidden_states, attentions)


@torch.no_grad()
def initialize(module: nn.Module, rng: PCG32, deviation: float) -> None:
    """Fresh values for a module's own parameters, leaving those that a checkpoint has filled."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta or getattr(parameter, "_is_hf_initialized", False):
            continue
        if parameter.ndim == 1:
            parameter.fill_(name == "weight")  # a LayerNorm's gain is 1, a bias 0
        else:
            for block in parameter.view(-1).split(_INIT_BLOCK):
                block.copy_(torch.from_numpy(normals(rng, len(block)) * deviation))
