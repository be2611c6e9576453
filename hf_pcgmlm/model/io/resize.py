"""Extend a trained model's vocabulary or positions. Its hidden states for the old inputs stay the same."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel


@torch.no_grad()
def extend_embeddings(model: PreTrainedModel, first: int, pieces: Sequence[Sequence[int]]) -> None:
    """The ids from `first` on are new. Each starts from the mean of its old pieces, in every tensor that it indexes."""
    model.resize_token_embeddings(max(first + len(pieces), model.config.vocab_size), mean_resizing=False)
    decoder = model.get_output_embeddings()
    tensors = [model.get_input_embeddings().weight, *(decoder.parameters() if decoder is not None else ())]
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        tensor[first : first + len(pieces)] = torch.stack([tensor[list(ids) or slice(first)].mean(0) for ids in pieces])


def learned_positions(model: PreTrainedModel) -> nn.Embedding | None:
    """The model's position embeddings, if it has any."""
    return getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)


@torch.no_grad()
def extend_positions(model: PreTrainedModel, count: int) -> None:
    """The learnt positions repeat, as in Longformer (Beltagy et al., 2020), so neighbours stay neighbours."""
    if (embedding := learned_positions(model)) is not None:
        skipped = 0 if embedding.padding_idx is None else embedding.padding_idx + 1  # RoBERTa skips some
        places = torch.arange(count)
        period = len(embedding.weight) - skipped
        sources = torch.where(places < skipped, places, skipped + (places - skipped) % period)
        embedding.weight, embedding.num_embeddings = nn.Parameter(embedding.weight[sources]), count
        for name, buffer in model.base_model.embeddings.named_buffers():  # the default position and type ids
            setattr(model.base_model.embeddings, name, (places * (name == "position_ids"))[None].to(buffer))
    model.config.max_position_embeddings = count
