"""What the packed forward passes of all architectures share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from ..ops.internals import checkpoint_function, has_hooks
from .inputs import IGNORE, Inputs, Limits, Request, lay_out
from .layout import Layout

Result = TypeVar("Result")
LayerOutput = tuple[Tensor, Tensor | None]  # the hidden states, and the attention weights if they were asked for


@dataclass
class Encoded:
    tokens: Tensor  # (N, D): the wanted positions or every packed token, in row-major order
    layout: Layout
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    def select(self, labels: Tensor) -> Tensor:
        """Those of the (B, T) labels that go with `tokens`. A filler token gets -100."""
        labels = self.layout.only_wanted(self.layout.pack(labels))
        return labels if self.layout.is_real is None else labels.masked_fill(~self.layout.is_real, IGNORE)

    def padded(self) -> Tensor:
        """Every packed token back in its place, as (B, T, D)."""
        return self.layout.unpack(self.tokens)


def run_block(forward: Callable[..., Result], block: nn.Module, *args: object) -> Result:
    """Compute `forward(block, *args)`, for one of our modules or for its counterpart in transformers.

    Our module has that function as its `forward`, so calling the module also runs its hooks and FSDP's. The module of
    transformers would expect padded tensors, so the function only reads its parameters.
    """
    if not type(block).__module__.startswith("transformers."):
        return block(*args)
    checkpoint = checkpoint_function(block) if isinstance(block, GradientCheckpointingLayer) else None
    return forward(block, *args) if checkpoint is None else checkpoint(partial(forward, block), *args)


def embed_tokens(embedding: nn.Module, inputs: Inputs, layout: Layout) -> Tensor:
    """The packed token embeddings."""
    if inputs.input_ids is None:
        assert inputs.inputs_embeds is not None
        return layout.pack(inputs.inputs_embeds)
    if type(embedding) is not nn.Embedding or has_hooks(embedding):  # NEFTune's hook, for one, needs (B, T, D)
        return layout.pack(embedding(inputs.input_ids))
    return embedding(layout.pack(inputs.input_ids))


def run_layers(
    layers: Sequence[Callable[[Tensor, Layout, bool, bool], LayerOutput]],
    hidden: Tensor,
    layout: Layout,
    output_states: bool,
    output_weights: bool,
    final_norm: Callable[[Tensor], Tensor] | None = None,
) -> Encoded:
    """Call each layer with `(hidden, layout, prune, output_weights)`. With `prune` it returns only wanted tokens."""
    states, attentions, prune = [hidden] if output_states else [], [], False
    for depth, layer in enumerate(layers, 1):
        prune = depth == len(layers) and layout.wanted is not None and not output_states
        hidden, weights = layer(hidden, layout, prune, output_weights)
        if final_norm is not None and depth == len(layers):
            hidden = final_norm(hidden)
        if output_states:
            states.append(layout.unpack(hidden))
        attentions.append(weights)
    return Encoded(
        hidden if prune else layout.only_wanted(hidden),
        layout,
        (layout.unpack(states[0]), *states[1:]) if output_states else None,
        tuple(attentions) if output_weights else None,  # type: ignore[arg-type]
    )


class PackedEncoder:
    """A mixin that gives our encoder classes their architecture's packed forward pass."""

    config: PreTrainedConfig
    _packed_forward: ClassVar[Callable[..., Encoded]]

    def limits(self) -> Limits:
        """The sizes that the inputs are checked against."""
        return Limits.of(self.config)

    def encode(
        self,
        inputs: Inputs,
        wanted: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        only: bool = False,
        hidden_states: bool = False,
        attentions: bool = False,
    ) -> Encoded:
        """`serve`, with the fields of the request as arguments."""
        return self.serve(inputs, Request(wanted, labels, only, dense=attentions), None, hidden_states)

    def serve(self, inputs: Inputs, request: Request, layout: Layout | None = None, states: bool = False) -> Encoded:
        """Encode what `request` asks for. A data loader may have computed the `layout` for it already."""
        if layout is None or layout.shape != inputs.shape:  # PEFT may have put a prompt in front
            layout = lay_out(inputs, self.limits(), request)
        return self._packed_forward(inputs, layout, states, request.dense)
