"""Changing a pretrained model's vocabulary, positions or depth, and fitting what is new in it to a corpus."""

import copy
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.settings import max_positions

from .checkpoint import quiet_transformers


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


VECTOR_WIDTH = 256  # of the co-occurrence vectors that `refine_embeddings` was tuned with
_RIDGE, _PIECES_WEIGHT = 100.0, 0.5
_MASK_EVERY, _MOST_LOGITS, _BIAS_ROUNDS = 7, 1 << 25, 2


def _parameters_by_token(model: PreTrainedModel, dimensions: int) -> list[Tensor]:
    found = dict.fromkeys(map(model.get_parameter, indexed_by_token(model)))  # tied parameters appear once
    return [parameter for parameter in found if parameter.ndim == dimensions]


@torch.no_grad()
def refine_embeddings(model: PreTrainedModel, new_ids: Sequence[int], vectors: Tensor) -> None:
    """Move the embeddings of new tokens towards those of old tokens that the corpus uses alike.

    As in FOCUS (Dobler and de Melo, 2023), the tokens that both vocabularies share link the corpus's word vectors to
    the model's embeddings. Here that link is a ridge regression, and its prediction is added to half of what a token
    got from its old pieces.

    Args:
        model: its new embeddings have been composed of their old pieces.
        new_ids: the tokens that the old vocabulary does not have.
        vectors: from `word_vectors`, with zeros for the tokens that the corpus lacks.
    """
    is_new, in_corpus = torch.zeros(len(vectors), dtype=torch.bool), vectors.any(1)
    is_new[list(new_ids)] = True
    shared, new = in_corpus & ~is_new, in_corpus & is_new
    if not shared.any():
        return
    centred = vectors - vectors[shared].mean(0)
    gram = centred[shared].T @ centred[shared] + _RIDGE * torch.eye(vectors.shape[1])
    for matrix in _parameters_by_token(model, 2):
        old = matrix[shared].float()
        mean = old.mean(0)
        predicted = centred[new] @ torch.linalg.solve(gram, centred[shared].T @ (old - mean))
        matrix[new] = (mean + predicted + _PIECES_WEIGHT * (matrix[new] - mean)).to(matrix.dtype)


def _logits_at_masks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sequences: Sequence[Sequence[int]]
) -> Tensor:
    """Every seventh token is masked, so that no generator of random numbers is touched."""
    found: list[Tensor] = []
    for number, sequence in enumerate(sequences):
        ids = torch.tensor(sequence)
        masked = torch.arange(len(ids)) % _MASK_EVERY == number % _MASK_EVERY
        masked &= ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
        found.append(model(input_ids=ids.masked_fill(masked, tokenizer.mask_token_id)[None]).logits[0, masked].float())
        if sum(map(torch.numel, found)) >= _MOST_LOGITS:
            break
    return torch.cat(found)


@torch.no_grad()
def calibrate_output_bias(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sequences: Sequence[Sequence[int]],
    token_counts: np.ndarray,
) -> None:
    """Set the bias so that, averaged over masked positions, the model predicts each token as often as it occurs."""
    logits, biases = _logits_at_masks(model.eval(), tokenizer, sequences), _parameters_by_token(model, 1)
    if not biases or not len(logits):
        return
    counts = np.pad(np.asarray(token_counts, float), (0, logits.shape[1] - len(token_counts))) + 1
    wanted = torch.from_numpy(np.log(counts / counts.sum())).float()
    change = wanted - logits.mean(0)
    for _ in range(_BIAS_ROUNDS):
        change += wanted - (logits + change).log_softmax(1).logsumexp(0) + np.log(len(logits))
    for bias in biases:
        bias += change.to(bias.dtype)
