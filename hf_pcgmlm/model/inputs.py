"""A forward pass's inputs, checked and laid out with one transfer from the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .layout import Layout, dense_layout, packed_layout

IGNORE = -100


@dataclass
class Inputs:
    input_ids: Tensor | None = None  # (B, T), like the rest
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None  # (B, T, D)

    def __post_init__(self) -> None:
        given = [x for x in (self.input_ids, self.inputs_embeds) if x is not None]
        if len(given) != 1:
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if given[0].ndim != (2 if self.inputs_embeds is None else 3) or 0 in given[0].shape:
            raise ValueError(f"the input must be a non-empty batch of rows, got shape {tuple(given[0].shape)}")
        if self.input_ids is not None and self.input_ids.is_floating_point():
            raise ValueError(f"input_ids must hold integers, got {self.input_ids.dtype}")
        self.shape, self.device = (given[0].shape[0], given[0].shape[1]), given[0].device

    def per_token(self, name: str, values: Tensor) -> Tensor:
        """`values` as (B, T); a single row stands for all."""
        if tuple(values.shape) not in (self.shape, (1, self.shape[1]), self.shape[1:]):
            raise ValueError(f"{name} has shape {tuple(values.shape)}, but the input has {self.shape}")
        return values.expand(self.shape)


def _check_range(name: str, values: np.ndarray, limit: int, setting: str) -> None:
    if values.size and not (values.min() >= 0 and values.max() < limit):
        bad = values.min() if values.min() < 0 else values.max()
        raise ValueError(f"{name} holds {bad}, but the model's {setting} is {limit} (0 to {limit - 1})")


def lay_out(
    inputs: Inputs,
    config: Any,
    limits: dict[str, str],
    wanted: Tensor | None,
    labels: Tensor | None,
    only: bool,
    dense: bool,
) -> Layout:
    """Check the inputs, and find the positions to work on. `dense` keeps the padding; see `encode` for the rest."""
    if "position_ids" in limits and inputs.position_ids is None and inputs.shape[1] > config.max_position_embeddings:
        raise ValueError(
            f"a row has {inputs.shape[1]} tokens, but the model has {config.max_position_embeddings} positions; "
            "split or truncate it"
        )
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or inputs.device.type == "meta":
        return dense_layout(inputs.shape, inputs.attention_mask, wanted if only else None)  # suits any batch
    return _read_and_lay_out(inputs, config, limits, wanted, labels, only, dense)


@torch.compiler.disable
def _read_and_lay_out(
    inputs: Inputs,
    config: Any,
    limits: dict[str, str],
    wanted: Tensor | None,
    labels: Tensor | None,
    only: bool,
    dense: bool,
) -> Layout:
    mask = inputs.attention_mask
    dense = dense or (mask is not None and mask.ndim > 2)
    columns = {
        "input_ids": inputs.input_ids,
        "token_type_ids": inputs.token_type_ids,
        "position_ids": inputs.position_ids,
        "attention_mask": None if mask is None or mask.ndim > 2 else mask != 0,
        "labels": labels,
        "the wanted positions": wanted,
    }
    given = {name: inputs.per_token(name, x).long() for name, x in columns.items() if x is not None}
    host = dict(zip(given, torch.stack(list(given.values())).cpu().numpy(), strict=True)) if given else {}
    if labels is not None:
        host["labels"] = host["labels"][host["labels"] != IGNORE]
    for name, setting in {**limits, "labels": "vocab_size"}.items():
        if name in host:
            _check_range(name, host[name], getattr(config, setting), setting)
    real = host["attention_mask"] != 0 if "attention_mask" in host else np.ones(inputs.shape, bool)
    if dense:
        return dense_layout(inputs.shape, mask, wanted if only else None)
    if not only and real.all():
        return dense_layout(inputs.shape, None)
    flags = None if wanted is None else host["the wanted positions"] != 0
    return packed_layout(real, flags, only, config.hidden_size, inputs.device)
