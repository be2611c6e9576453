"""What the packed forward passes of all architectures share: their inputs, and running their layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Final, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from ..errors import UsageError
from .layout import Layout, dense_layout, packed_layout, rounded_layout, with_fillers
from .ops.internals import checkpoint_function, has_hooks

IGNORE = -100
BOUNDS: Final = "cu_seq_lens_q"  # this and the next are keywords of every forward pass
LAYOUT: Final = "layout"
ROUNDED_ON = {"cuda", "xpu", "mps", "hpu", "xla", "npu"}  # the devices that are faster with few shapes


@dataclass
class Inputs:
    input_ids: Tensor | None = None  # (B, T), like the rest
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None  # (B, T, D)
    bounds: Tensor | None = None  # `cu_seq_lens_q`: where each sequence starts in the flat batch, and the end

    def __post_init__(self) -> None:
        given = [x for x in (self.input_ids, self.inputs_embeds) if x is not None]
        if len(given) != 1:
            raise UsageError("give exactly one of input_ids and inputs_embeds")
        if given[0].ndim != (2 if self.inputs_embeds is None else 3) or 0 in given[0].shape:
            raise UsageError(f"the input must be a non-empty batch of sequences, got shape {tuple(given[0].shape)}")
        if self.input_ids is not None and self.input_ids.is_floating_point():
            raise UsageError(f"input_ids must hold integers, got {self.input_ids.dtype}")
        self.shape, self.device = (given[0].shape[0], given[0].shape[1]), given[0].device

    @classmethod
    def of(cls, batch: Mapping[str, Tensor]) -> "Inputs":
        names = "input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds", BOUNDS
        return cls(*map(batch.get, names))

    def per_token(self, name: str, values: Tensor) -> Tensor:
        """`values` as (B, T); values for one sequence apply to all."""
        if tuple(values.shape) not in (self.shape, (1, self.shape[1]), self.shape[1:]):
            raise UsageError(f"{name} has shape {tuple(values.shape)}, but the input has {self.shape}")
        return values.expand(self.shape)

    def starts(self) -> Tensor | None:
        """Flags on the first position of each sequence, in a batch of concatenated sequences.

        As in transformers' BERT, without an attention mask a sequence starts wherever `position_ids` do not rise by 1.
        """
        if self.bounds is not None:
            flags = torch.zeros(self.shape[0] * self.shape[1] + 1, dtype=torch.bool, device=self.device)
            flags = flags.index_fill(0, self.bounds.long().clamp(0, len(flags) - 1).to(self.device), True)[:-1]
            return flags.view(self.shape) | (torch.arange(self.shape[1], device=self.device) == 0)
        if self.position_ids is None or self.attention_mask is not None:
            return None
        positions = self.per_token("position_ids", self.position_ids)
        return positions.diff(prepend=positions[:, :1]) != 1

    def positions(self) -> Tensor:
        """(B or 1, T). Where only `cu_seq_lens_q` separates the sequences, each still counts from 0."""
        if self.position_ids is not None:
            return self.position_ids
        columns = torch.arange(self.shape[1], device=self.device)[None]
        starts = self.starts()
        return columns if starts is None else columns - (columns * starts).cummax(1).values


@dataclass(frozen=True)
class Limits:
    """What computing a layout needs to know about a model. It is small enough to send to a data loader's workers."""

    sizes: dict[str, tuple[int, str]]  # for each input that indexes an embedding, its size and the config's field
    width: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Limits":
        fields = {"input_ids": "vocab_size"}
        if config.model_type != "modernbert":  # which has no token types, and whose rotary positions have no limit
            fields |= {"token_type_ids": "type_vocab_size", "position_ids": "max_position_embeddings"}
        fields["labels"] = "vocab_size"
        sizes = {name: (getattr(config, field), field) for name, field in fields.items() if hasattr(config, field)}
        return cls(sizes, config.hidden_size)

    def check(self, name: str, values: np.ndarray) -> None:
        limit, setting = self.sizes[name]
        if values.size and not (values.min() >= 0 and values.max() < limit):
            bad = values.min() if values.min() < 0 else values.max()
            raise UsageError(f"{name} holds {bad}, but the model's {setting} is {limit} (0 to {limit - 1})")


@dataclass(frozen=True)
class Request:
    """What a head asks of the encoder."""

    wanted: Tensor | None = None  # (B, T) flags: these are encoded even if they are padding
    labels: Tensor | None = None  # token ids to check along with the inputs
    only: bool = False  # return only the wanted positions
    for_loss: bool = False  # they go only into a loss, so filler tokens may come with them
    dense: bool = False  # the padding is kept


def lay_out(inputs: Inputs, limits: Limits, request: Request, device: torch.device | None = None) -> Layout:
    """Check the inputs, and find the positions to work on. A loader names the `device` that will get the batch."""
    most = limits.sizes.get("position_ids", [inputs.shape[1]])[0]
    if inputs.position_ids is None and inputs.bounds is None and inputs.shape[1] > most:
        raise UsageError(
            f"a sequence has {inputs.shape[1]} tokens, but the model has {most} positions; split or truncate it"
        )
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or inputs.device.type == "meta":
        return _dense(inputs, request, inputs.starts())  # suits any batch
    return _read_and_lay_out(inputs, limits, request, (device or inputs.device).type)


def _dense(inputs: Inputs, request: Request, starts: Tensor | None) -> Layout:
    wanted = request.wanted if request.only else None
    return dense_layout(inputs.shape, inputs.attention_mask, wanted, None if starts is None else starts.cumsum(1))


@torch.compiler.disable
def _read_and_lay_out(inputs: Inputs, limits: Limits, request: Request, device_type: str) -> Layout:
    mask, starts = inputs.attention_mask, inputs.starts()
    columns = {
        "input_ids": inputs.input_ids,
        "token_type_ids": inputs.token_type_ids,
        "position_ids": inputs.position_ids if inputs.bounds is None else inputs.positions(),
        "attention_mask": None if mask is None or mask.ndim > 2 else mask != 0,
        "labels": request.labels,
        "the wanted positions": request.wanted,
        "starts": starts,
    }
    given = {name: inputs.per_token(name, x).long() for name, x in columns.items() if x is not None}
    host = dict(zip(given, torch.stack(list(given.values())).cpu().numpy(), strict=True)) if given else {}
    if "labels" in host:
        host["labels"] = host["labels"][host["labels"] != IGNORE]
    for name in limits.sizes:
        if name in host:
            limits.check(name, host[name])

    real = host["attention_mask"] != 0 if "attention_mask" in host else np.ones(inputs.shape, bool)
    several = "starts" in host and bool(host["starts"][:, 1:].any())
    if request.dense or (mask is not None and mask.ndim > 2):
        return _dense(inputs, request, starts if several else None)
    if not request.only and not several and real.all():
        offsets = np.arange(inputs.shape[0] + 1) * inputs.shape[1] if device_type == "cpu" else None
        return replace(dense_layout(inputs.shape, None), offsets=offsets)
    owners = host["starts"].cumsum().reshape(inputs.shape) - 1 if several else np.indices(inputs.shape)[0]
    wanted = None if request.wanted is None else host["the wanted positions"] != 0
    layout = None
    if request.for_loss and wanted is not None and device_type in ROUNDED_ON:
        layout = rounded_layout(real, owners, wanted)
    elif request.for_loss and wanted is not None:
        wanted = with_fillers(wanted, real)
    split = device_type == "cpu" or several
    layout = layout or packed_layout(real, owners, wanted, request.only, limits.width, split)
    return layout.sent(inputs.device)


def loss_request(labels: Tensor) -> Request:
    return Request(labels != IGNORE, labels, only=True, for_loss=True)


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
    takes_any_shape = getattr(embedding, "takes_any_shape", type(embedding) is nn.Embedding)
    if not takes_any_shape or has_hooks(embedding):  # NEFTune's hook, for one, needs (B, T, D)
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
