"""Extend a trained model's vocabulary or positions. Its hidden states for the old inputs stay the same."""

import copy
from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel


def indexed_by_token(model: PreTrainedModel) -> list[str]:
    """The names of the parameters whose size follows the vocabulary's.

    `resize_token_embeddings` misses some (ESM's output bias), and takes a hidden layer for the decoder in DeBERTa.
    """
    config = copy.deepcopy(model.config)
    config.vocab_size += 1
    with torch.device("meta"):
        larger = dict(type(model)(config).named_parameters(remove_duplicate=False))
    return [name for name, p in model.named_parameters(remove_duplicate=False) if p.shape != larger[name].shape]


@torch.no_grad()
def extend_embeddings(model: PreTrainedModel, first: int, pieces: Sequence[Sequence[int]]) -> None:
    """Add tokens from the id `first` on. Each starts from the mean of its old pieces, in every tensor that it indexes.

    A vocabulary that was rounded up has unused ids, and those are taken first.
    """
    end = first + len(pieces)
    extended: dict[nn.Parameter, nn.Parameter] = {}  # so that tied parameters stay tied
    for name in indexed_by_token(model):
        old = model.get_parameter(name)
        if old not in extended:
            means = torch.stack([old[list(ids) or slice(first)].mean(0) for ids in pieces])
            extended[old] = nn.Parameter(torch.cat([old[:first], means, old[end:]]), old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, extended[old])
        for size in {"num_embeddings", "out_features"} & vars(module).keys():
            setattr(module, size, len(extended[old]))
    model.config.vocab_size = max(end, model.config.vocab_size)
    if hasattr(model, "vocab_size"):
        model.vocab_size = model.config.vocab_size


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
