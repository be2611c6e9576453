"""More words or more positions for a trained model. What it did before, it still does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


@torch.no_grad()
def extend_embeddings(model: Any, first: int, pieces: Sequence[Sequence[int]]) -> None:
    """The ids from `first` on are new. Each starts from the mean of its old pieces, in every tensor that it indexes."""
    model.resize_token_embeddings(max(first + len(pieces), model.config.vocab_size), mean_resizing=False)
    decoder = model.get_output_embeddings()
    tensors = [model.get_input_embeddings().weight, *(decoder.parameters() if decoder is not None else ())]
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        tensor[first : first + len(pieces)] = torch.stack([tensor[list(ids) or slice(first)].mean(0) for ids in pieces])


def learned_positions(model: Any) -> Any:
    """None where a model has no table of positions."""
    return getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)


@torch.no_grad()
def extend_positions(model: Any, count: int) -> None:
    """The learnt positions repeat, as in Longformer (Beltagy et al., 2020), so neighbours stay neighbours."""
    if (table := learned_positions(model)) is not None:
        skipped = 0 if table.padding_idx is None else table.padding_idx + 1  # RoBERTa's first positions
        places = torch.arange(count)
        rows = torch.where(places < skipped, places, skipped + (places - skipped) % (len(table.weight) - skipped))
        table.weight, table.num_embeddings = nn.Parameter(table.weight[rows]), count
        for name, buffer in model.base_model.embeddings.named_buffers():  # stock's ready position and type ids
            setattr(model.base_model.embeddings, name, (places * (name == "position_ids"))[None].to(buffer))
    model.config.max_position_embeddings = count
