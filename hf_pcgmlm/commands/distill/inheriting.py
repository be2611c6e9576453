"""A new student, which inherits its teacher's tokenizer and learns a projection of its teacher's embeddings."""

import copy
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.tokenizing.kinds import TokenizerSpec, suitable_kind, train_tokenizer
from ...data.tokenizing.matching import ignores_case
from ...data.tokenizing.trim import count_tokens, is_trimmable, trim_tokenizer
from ...model.checkpoint import Checkpoint
from ...model.modernbert.models import preset_shape
from ...options.classifiers import DistillOptions
from ...options.defaults import SEQUENCE_LENGTH
from ...options.pretraining import PretrainOptions
from ...pretraining.config import InitialCheckpoints, build_model_config
from ...pretraining.model import untrained_model
from .labeller import Labeller

_TEACHER_TIMES = 20  # how many times as large as the student's embedding matrix a classifier or a tagger is, at least
_MOST_EMBEDDING_PARAMETERS = 4_600_000  # so that any student stays under a twentieth of a base-size model
_NARROW_EMBEDDER = 160  # the width that leaves room for nearly all of BERT's vocabulary
_CORRECTION_GAIN = 10.0  # lets a token move far in the few steps that meet it
_FEWEST_TOKENS, _CHARACTERS_TO_TRIM_BY = 10_000, 4_000_000


def _inherited_tokenizer(teacher: Labeller, sample: list[str], width: int) -> PreTrainedTokenizerBase:
    """Return the teacher's tokenizer, trimmed to the sample's tokens and the commonest others if it is too large."""
    tokenizer, parameters = copy.deepcopy(teacher.tokenizer), _MOST_EMBEDDING_PARAMETERS
    if not teacher.embeds:
        parameters = min(parameters, teacher.parameters // _TEACHER_TIMES)
    most_tokens = max(_FEWEST_TOKENS, parameters // width)
    if len(tokenizer) > most_tokens and is_trimmable(tokenizer):
        return trim_tokenizer(tokenizer, sample, most_tokens, fills=True)
    return tokenizer


def _new_tokenizer(teacher: Labeller, sample: list[str], size: int) -> PreTrainedTokenizerBase:
    """This is no default, although it suits a special domain better: a private text's names would be in its file."""
    return train_tokenizer(sample, TokenizerSpec(size, suitable_kind(sample, size), ignores_case(teacher.tokenizer)))


def _has_room(tokenizer: PreTrainedTokenizerBase, sample: list[str], width: int) -> bool:
    """Return whether a student of this width can keep every token that the sample uses."""
    return width * int(np.count_nonzero(count_tokens(tokenizer, sample))) <= _MOST_EMBEDDING_PARAMETERS


def untrained_student(teacher: Labeller, documents: list[str], options: DistillOptions) -> Checkpoint:
    """Return a new ModernBERT with its tokenizer. An embedder gains from width, and the others from depth."""
    size, layers = ("mini", 1) if teacher.embeds else ("tiny", 4)
    shape = PretrainOptions(
        size=options.size or size,
        num_layers=options.num_layers or (None if options.size else layers),
        model_type="modernbert",
        max_seq_length=SEQUENCE_LENGTH,
        init="normal" if teacher.embeds else "neighbours",
    )
    sample = [*teacher.prompts, *documents[:: 1 + sum(map(len, documents)) // _CHARACTERS_TO_TRIM_BY]]
    width = shape.preset.width
    if options.vocab_size:
        tokenizer = _new_tokenizer(teacher, sample, options.vocab_size)
    else:
        if teacher.embeds and not options.size and not _has_room(teacher.tokenizer, sample, width):
            width = _NARROW_EMBEDDER  # whole words matter more to an embedder than width
        tokenizer = _inherited_tokenizer(teacher, sample, width)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    config = build_model_config(shape, InitialCheckpoints(), tokenizer)
    config.update({"hidden_size": width, **preset_shape(config.num_hidden_layers, width, 0.0, SEQUENCE_LENGTH)})
    return Checkpoint("<student>", held=untrained_model(shape, config), tokenizer=tokenizer)


def _leading_axes(vectors: Tensor, count: int) -> Tensor:
    """Return the principal axes as columns. Where there are too few, random ones follow."""
    axes = torch.linalg.eigh(vectors.T @ vectors).eigenvectors.flip(1)[:, :count]
    return torch.cat([axes, torch.randn(len(axes), count - axes.shape[1]) / len(axes) ** 0.5], 1)


class InheritedEmbeddings(nn.Module):
    """The teacher's frozen embeddings under a learnt projection, so a token that training never meets is learnt too.

    Each token also gets a correction of its own, which starts at zero. A checkpoint holds the result as `weight` too,
    and so opens as an ordinary model.
    """

    takes_any_shape = True  # so our encoders give it no padding

    def __init__(self, inherited: Tensor, width: int) -> None:
        super().__init__()
        # This is no buffer, because DDP would send a buffer to every process at each step.
        self.inherited = F.normalize(inherited - inherited.mean(0)) * inherited.shape[1] ** 0.5
        self.projection = nn.Parameter(_leading_axes(self.inherited, width))
        self.corrections = nn.Parameter(torch.zeros(len(inherited), width))
        self.register_state_dict_post_hook(_add_product)
        self.register_load_state_dict_pre_hook(_drop_product)

    def _vectors(self, ids: Tensor) -> Tensor:
        self.inherited = self.inherited.to(ids.device)
        return (self.inherited[ids] @ self.projection).float() + _CORRECTION_GAIN * F.embedding(ids, self.corrections)

    @property
    def weight(self) -> Tensor:
        with torch.no_grad():
            return self._vectors(torch.arange(len(self.inherited), device=self.projection.device))

    def forward(self, input_ids: Tensor) -> Tensor:
        distinct, places = input_ids.unique(return_inverse=True)
        return F.embedding(places, self._vectors(distinct))


def _add_product(module: InheritedEmbeddings, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state[f"{prefix}weight"] = module.weight


def _drop_product(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    state.pop(f"{prefix}weight", None)


def inherit_embeddings(encoder: PreTrainedModel, inherited: Tensor) -> Callable[[], None]:
    """Give the encoder `InheritedEmbeddings`. Returns what turns them into an ordinary embedding matrix."""
    ordinary, projected = encoder.get_input_embeddings(), InheritedEmbeddings(inherited, encoder.config.hidden_size)
    encoder.set_input_embeddings(projected)

    def store_product() -> None:
        ordinary.weight.data = projected.weight
        encoder.set_input_embeddings(ordinary)

    return store_product
