"""The model that a pretraining run starts from: a new one, or a checkpoint that is trimmed, extended or cut."""

import copy
import logging
import math
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from pcgmlm_runtime.settings import max_positions

from ..data.tokenizing.matching import old_pieces
from ..model.architectures import fastest_class, forget_reading, init_neighbours
from ..model.checkpoint import Checkpoint, check_size, check_tokenizer_fits
from ..model.initialization import init_from_vectors
from ..model.reshape import (
    VECTOR_WIDTH,
    calibrate_output_bias,
    extend_embeddings,
    extend_positions,
    refine_embeddings,
    reshaped,
)
from ..options.defaults import SEQUENCE_LENGTH
from ..options.pretraining import PretrainOptions
from ..training.objectives import objective_named
from .config import InitialCheckpoints, build_model_config, depth_values, vocabulary_values
from .data import PretrainingData

logger = logging.getLogger(__name__)

_CALIBRATION_SEQUENCES = 48


def final_config(
    options: PretrainOptions, initial: InitialCheckpoints, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """Return the model's config for the tokenizer that the run has made or opened, and tell that its longest input."""
    config = build_model_config(options, initial, tokenizer)
    if options.do_train or options.num_layers:  # a classifier that is only trimmed stays one
        forget_reading(config)
    is_new_tokenizer, limit = not options.tokenizer_source, max_positions(config)
    if is_new_tokenizer or (limit and (options.config_overrides or options.context_length)):
        tokenizer.model_max_length = limit or max(512, options.max_seq_length)
    if is_new_tokenizer and not options.checkpoint:  # on a resume, the record names what has changed
        check_tokenizer_fits(tokenizer, config)
    return config


def untrained_model(
    options: PretrainOptions, config: PreTrainedConfig, token_counts: np.ndarray | None = None
) -> PreTrainedModel:
    model_class = fastest_class(objective_named(options.objective).model_class, config)
    model = getattr(model_class, "from_config", model_class)(config)
    if options.init not in (None, "normal"):
        init_neighbours(model, token_counts)
    return model.to(torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype))


class InitialModel(NamedTuple):
    model: PreTrainedModel
    head_fits: bool = True  # False for a pretrained model's new head, or one made for other tokens or a deeper encoder
    has_new_tokens: bool = False


def initial_model(
    options: PretrainOptions, initial: InitialCheckpoints, config: PreTrainedConfig, data: PretrainingData
) -> InitialModel:
    set_seed(options.seed)
    if initial.model is None:
        model = untrained_model(options, config, data.corpus.token_counts)
        if options.init == "vectors" and not options.checkpoint:
            init_from_vectors(model, data.word_vectors(config.vocab_size, config.hidden_size))
        return InitialModel(model)

    pieces, is_replaced = None, False  # for each token of a changed vocabulary, the old tokens that spell it
    if initial.changes_vocabulary(options, data.tokenizer):
        own = initial.model.tokenizer
        pieces, is_replaced = (
            old_pieces(own, data.tokenizer),
            not data.tokenizer.get_vocab().keys() <= own.get_vocab().keys(),
        )
        # The new tokenizer must give the inputs that the model takes. RoBERTa has no second token type, for one.
        data.tokenizer.model_input_names = data.tokenizer.init_kwargs["model_input_names"] = list(own.model_input_names)
    added = initial.added_tokens(data.tokenizer) if options.adds_words and not pieces else []
    model = _load_in_shape(options, initial.model, config, data.tokenizer, pieces, added)
    if model.fresh_tensors:
        logger.warning("%s has no head for this objective, so the head is newly initialized.", initial.model)

    new_ids = [i for i, ids in enumerate(pieces or ()) if len(ids) != 1]
    if new_ids:  # also on a resume, which scores this model as the one before training
        refine_embeddings(model, new_ids, data.word_vectors(model.config.vocab_size, VECTOR_WIDTH))
    is_cut = options.num_layers not in (None, initial.model.config.num_hidden_layers)
    head_fits = not (is_replaced or is_cut or model.fresh_tensors)
    if not head_fits and options.objective == "mlm":
        sequences = [each["input_ids"][:SEQUENCE_LENGTH] for each in data.sample(_CALIBRATION_SEQUENCES)]
        calibrate_output_bias(model, data.tokenizer, sequences, data.corpus.token_counts)
    return InitialModel(model, head_fits, has_new_tokens=bool(new_ids or options.add_tokens))


def _load_in_shape(
    options: PretrainOptions,
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    pieces: list[list[int]] | None,
    added: list[list[int]],
) -> PreTrainedModel:
    """Load the checkpoint in its stored shape, and then give it the vocabulary, positions and depth of `config`."""
    objective, stored, as_stored = objective_named(options.objective), checkpoint.config, copy.deepcopy(config)
    if pieces:
        as_stored.update({name: getattr(stored, name) for name in vocabulary_values(stored, tokenizer, options.trims)})
    if added:
        as_stored.vocab_size = stored.vocab_size
    if options.num_layers:
        as_stored.update(depth_values(stored, stored.num_hidden_layers))
    extra_positions = max(0, (max_positions(config) or 0) - (max_positions(stored) or math.inf))
    if extra_positions:
        as_stored.max_position_embeddings = stored.max_position_embeddings

    dtype = "auto" if options.dtype == "auto" else getattr(torch, options.dtype)
    model = checkpoint.load(objective.model_class, as_stored, new_head=objective.takes_new_head, dtype=dtype)
    if added:
        extend_embeddings(model, len(tokenizer) - len(added), added)
    if extra_positions:
        extend_positions(model, stored.max_position_embeddings + int(extra_positions))
    if pieces or options.num_layers:
        model = reshaped(model, copy.deepcopy(config), pieces)
    return model


class Reshaping(TypedDict):
    """How a run changes a pretrained model. Each pair is the figure before, and the figure after."""

    parameters: list[int]
    layers: list[int]
    vocab_size: list[int]
    split_differently: NotRequired[float]  # after trimming: the share of the old tokens in a sample of the text


def reshaping_of(
    options: PretrainOptions, initial: InitialCheckpoints, config: PreTrainedConfig, data: PretrainingData
) -> Reshaping | None:
    """Return how the run changes a pretrained model's vocabulary or depth, or None if it changes neither."""
    if not initial.model or not (options.reshapes or initial.changes_vocabulary(options, data.tokenizer)):
        return None
    configs, model_class = (initial.model.config, config), objective_named(options.objective).model_class
    found = Reshaping(
        parameters=[check_size(each, model_class, initial.model) for each in configs],
        layers=[each.num_hidden_layers for each in configs],
        vocab_size=[each.vocab_size for each in configs],
    )
    if "split_differently" in data.summary:
        found["split_differently"] = data.summary["split_differently"]
    return found
