"""The one forward pass that every architecture and head uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...pcg32 import PCG32, normals
from ..ops.linear import has_hooks, is_capturing
from .inputs import IGNORE, Inputs, Limits, Request, lay_out
from .layout import Layout

_INIT_BLOCK = 1 << 20


@dataclass
class Encoded:
    tokens: Tensor  # (N, D): in C order, the wanted positions or every packed token
    layout: Layout
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    def select(self, labels: Tensor) -> Tensor:
        """The (B, T) labels that go with `tokens`. A spare token gets none."""
        labels = self.layout.only_wanted(self.layout.pack(labels))
        return labels if self.layout.counts is None else labels.masked_fill(~self.layout.counts, IGNORE)

    def padded(self) -> Tensor:
        """Every packed token back in its place, as (B, T, D)."""
        return self.layout.unpack(self.tokens)


def look_up(table: Any, inputs: Inputs, layout: Layout, sparse: bool) -> Tensor:
    """The packed words. `sparse` promises that a decoder gives the table a dense gradient, to which ours adds rows."""
    if inputs.input_ids is None:
        assert inputs.inputs_embeds is not None
        return layout.pack(inputs.inputs_embeds)
    if type(table) is not nn.Embedding or has_hooks(table):  # NEFTune's hook, for one, needs (B, T, D)
        return layout.pack(table(inputs.input_ids))
    sparse = sparse and table.weight.is_cpu and not is_capturing()
    return F.embedding(layout.pack(inputs.input_ids), table.weight, table.padding_idx, sparse=sparse)


def run_layers(
    layers: Sequence[Any] | nn.ModuleList,
    hidden: Tensor,
    layout: Layout,
    states: bool,
    weights: bool,
    *more: Any,
    last: Any = None,
) -> Encoded:
    """A layer takes `(hidden, layout, prune, weigh, *more)`. With `prune`, it gives the wanted tokens only.

    `last` is a module that follows the last layer.
    """
    kept, attentions = [hidden] if states else [], []
    prune = False
    for depth, layer in enumerate(layers, 1):
        prune = depth == len(layers) and layout.wanted is not None and not states
        hidden, attention = layer(hidden, layout, prune, weights, *more)
        if last is not None and depth == len(layers):
            hidden = last(hidden)
        if states:
            kept.append(hidden)
        attentions.append(attention)
    return Encoded(
        hidden if prune else layout.only_wanted(hidden),
        layout,
        tuple(layout.unpack(state) for state in kept) if states else None,
        tuple(attentions) if weights else None,
    )


class Encoding:
    """An architecture's encoder. It names its `tables`, and runs its embeddings and layers in `_run`."""

    config: Any
    tables: ClassVar[dict[str, str]]  # for each input that indexes a table, the config field with its size

    def _run(self, inputs: Inputs, layout: Layout, states: bool, weights: bool, sparse: bool) -> Encoded:
        raise NotImplementedError

    def limits(self) -> Limits:
        return Limits.of(self.config, self.tables)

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
        """`serve`, with the request spelt out."""
        return self.serve(inputs, Request(wanted, labels, only, dense=attentions), None, hidden_states, sparse)

    def serve(
        self, inputs: Inputs, request: Request, layout: Layout | None = None, states: bool = False, sparse: bool = False
    ) -> Encoded:
        """A loader may have worked out the `layout` for this request. Attention weights come with a dense one."""
        if layout is None or layout.shape != inputs.shape:  # a prompt may have been put in front
            layout = lay_out(inputs, self.limits(), request)
        return self._run(inputs, layout, states, request.dense, sparse)


def neighbour_of(head: int, heads: int, depth: int) -> int:
    """How far ahead a head looks under `init_neighbours`. A lone head takes turns by layer."""
    return (1, -1, 2, -2)[(depth if heads == 1 else head) % 4]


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
