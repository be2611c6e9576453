"""A pretrained model with another vocabulary or fewer layers, as a new model that holds the tensors that remain."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from pcgmlm_runtime.settings import max_positions

from .loading import quiet_transformers
from .resize import indexed_by_token, learned_positions

_PIECES_EXPONENT = 0.75  # between a sum of independent pieces (0.5) and their mean (1)
_ESM_CONTACTS = "esm.contact_head.regression.weight"  # it has a column for each attention head of each layer


def compose_embeddings(old: Tensor, pieces: Sequence[Sequence[int]]) -> Tensor:
    """One row for each list of old ids. One id gives its row unchanged, and none gives the mean row.

    Several are added around the mean row. Their plain mean would be shorter than a trained embedding.
    """
    counts = torch.tensor([len(ids) for ids in pieces])
    flat, centre = torch.tensor([i for ids in pieces for i in ids]), old.mean(0, dtype=torch.float32)
    owners = torch.arange(len(pieces)).repeat_interleave(counts)
    sums = centre.new_zeros(len(pieces), *old.shape[1:]).index_add_(0, owners, old[flat] - centre)
    new = (centre + sums / counts.clamp(min=1).pow(_PIECES_EXPONENT).view(-1, *[1] * centre.ndim)).to(old.dtype)
    new[counts == 1] = old[flat[counts[owners] == 1]]
    return new


def _without_top_layers(model: PreTrainedModel, layers: int) -> dict[str, Tensor]:
    stacks = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers
    ]
    depth = re.compile(rf"(?:{'|'.join(map(re.escape, stacks))})\.(\d+)\.")
    kept = {name: x for name, x in model.state_dict().items() if not (at := depth.match(name)) or int(at[1]) < layers}
    if _ESM_CONTACTS in kept:
        kept[_ESM_CONTACTS] = kept[_ESM_CONTACTS][:, : layers * model.config.num_attention_heads].clone()
    return kept


def _shifted_positions(model: PreTrainedModel, config: PreTrainedConfig, embeddings: Tensor) -> Tensor:
    """RoBERTa counts positions from after the id of the pad token, so they move when that id does."""
    usable = max_positions(model.config) or len(embeddings)
    unused = embeddings.new_zeros(config.max_position_embeddings - usable, embeddings.shape[1])
    return torch.cat([unused, embeddings[-usable:]])


@torch.no_grad()
def reshaped(
    model: PreTrainedModel, config: PreTrainedConfig, pieces: Sequence[Sequence[int]] | None
) -> PreTrainedModel:
    """Build the model of `config` from the first layers of `model`.

    Args:
        model: a model with a masked-LM head.
        config: differs from the model's own in its depth, its vocabulary or the ids of its special tokens.
        pieces: the old ids that spell each new token. None keeps the vocabulary.
    """
    tensors = _without_top_layers(model, config.num_hidden_layers)
    composed: dict[nn.Parameter, Tensor] = {}  # so that tied parameters stay tied
    for name in indexed_by_token(model) if pieces else ():
        if (old := model.get_parameter(name)) not in composed:
            composed[old] = compose_embeddings(old, pieces or ())
        tensors[name] = composed[old]
    positions = learned_positions(model)
    if positions is not None and len(positions.weight) != config.max_position_embeddings:
        name = next(name for name, parameter in model.named_parameters() if parameter is positions.weight)
        tensors[name] = _shifted_positions(model, config, positions.weight)
    with quiet_transformers():
        new, report = type(model).from_pretrained(
            None, config=config, state_dict=tensors, dtype=model.dtype, use_kernels=False, output_loading_info=True
        )
    assert not report["missing_keys"], report
    new.fresh_tensors = model.fresh_tensors
    return new
