"""The model that a pretraining run starts from."""

import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.settings import (
    READING_LENGTH,
    TRAINED_LENGTH,
    check_length,
    max_positions,
    max_sequence_length,
    reading_length,
)

from ...config.options import ModelOptions, Values
from ...config.record import refuse_changes
from ...config.resolve import PretrainConfig
from ...errors import UsageError, as_usage_error
from ...model.architectures import architecture_named, fastest_class, init_neighbours
from ...model.bert.checkpoint import upstream_config
from ...model.io.lengths import has_only_windows
from ...model.io.loading import check_tokenizer_fits, load_config
from ...model.modernbert.models import with_global_layers
from ...model.speed_up import can_speed_up, speed_up
from ...objectives import objective_named
from ...objectives.base import Objective
from ..common.pretrained import check_objective, dropout_values, in_saved_format
from .new_tokens import new_words
from .source_model import changes_vocabulary, depth_values, vocabulary_values


def _overrides(text: str | None, config_class: type[PreTrainedConfig], objective: Objective) -> Values:
    changes, defaults = {}, config_class()
    for item in filter(None, (text or "").split(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UsageError(f"config_overrides takes name=value pairs, got {item!r}")
        if not (hasattr(defaults, name) or name in objective.config_fields):
            raise UsageError(f"config_overrides: a {defaults.model_type} config has no field {name!r}")
        name = defaults.attribute_map.get(name, name)
        try:
            changes[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            changes[name] = value
    return changes


def _preset_values(
    options: ModelOptions, tokenizer: PreTrainedTokenizerBase, length: int
) -> tuple[type[PreTrainedConfig], Values]:
    """A config class and the size preset, under every name that the supported model types use."""
    if options.model_type not in CONFIG_MAPPING:
        raise UsageError(f"unknown model_type {options.model_type!r}; try bert, roberta, distilbert or modernbert")
    ours = architecture_named(options.model_type)
    config_class = ours.config_class if ours else CONFIG_MAPPING[options.model_type]
    skipped = 0 if ours else (tokenizer.pad_token_id or 0) + 1  # RoBERTa's first positions
    size, defaults = options.preset, config_class()
    aliases = [
        ("num_hidden_layers num_decoder_layers", size.layers),
        ("hidden_size embedding_size", size.width),
        ("num_attention_heads", size.width // 64),
        ("intermediate_size hidden_dim d_ff", 4 * size.width),
        ("hidden_dropout_prob attention_probs_dropout_prob dropout dropout_rate", options.dropout or 0.0),
        ("initializer_range", size.initializer_range),
        ("max_position_embeddings", length + skipped),
    ]
    values = {
        defaults.attribute_map.get(n, n): v for names, v in aliases for n in names.split() if hasattr(defaults, n)
    }
    roles = [f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep")]
    values |= {role: getattr(tokenizer, role) for role in roles if hasattr(defaults, role)}
    shape = ours.shape(size.layers, size.width, options.dropout or 0.0, length) if ours else {}
    return config_class, {**values, **shape, "vocab_size": len(tokenizer)}


def _length_values(stored: PreTrainedConfig, values: Values, length: int, options: ModelOptions) -> Values:
    """Return the fields with which a model declares the length that it is about to learn, and knows no more."""
    is_new, limit = not options.model_name_or_path, max_positions(stored)
    if not limit or (is_new and has_only_windows(stored)):
        return {}
    if has_only_windows(stored):
        return {**with_global_layers(type(stored)(**values)), "max_position_embeddings": length}
    known = 0 if is_new else reading_length(stored)
    change = max(length, known if stored.model_type == "modernbert" or is_new else limit) - limit
    return {"max_position_embeddings": values["max_position_embeddings"] + change}


def _resumed_config(checkpoint: Path, config: PreTrainedConfig, overrides: Values) -> PreTrainedConfig:
    """A resume builds the checkpoint's own model, which today's presets might not give."""
    stored = load_config(checkpoint)
    stored.name_or_path = config.name_or_path
    names = ["model_type", "hidden_size", "num_hidden_layers", *overrides]
    found, wanted = ({name: getattr(upstream_config(each), name, None) for name in names} for each in (stored, config))
    refuse_changes(checkpoint, found, wanted)
    return stored


def build_model_config(
    options: ModelOptions,
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    hub: dict[str, str | None],
    checkpoint: Path | None = None,
) -> PreTrainedConfig:
    objective, weights = objective_named(options.objective), options.model_name_or_path
    new_vocabulary = changes_vocabulary(options, tokenizer, hub)
    if source := options.config_source:
        stored = load_config(source, hub)
        config_class, values = type(stored), stored.to_dict()
        if new_vocabulary:
            options.check_can_reshape()
            values |= vocabulary_values(stored, tokenizer, options.trims)
        elif not options.tokenizer_source:  # the tokenizer was trained for this run
            values |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
        values |= depth_values(stored, options.num_layers) if options.num_layers else {}
        values |= dropout_values(stored, options.dropout)
        values |= _length_values(stored, values, length, options) if options.context_length or not weights else {}
    else:
        config_class, values = _preset_values(options, tokenizer, length)
        values = {**values, **objective.config_values(tokenizer)}
    extends = bool(weights and options.adds_words and not new_vocabulary and new_words(weights, tokenizer, hub)[1])
    if extends:
        values["vocab_size"] = max(values["vocab_size"], len(tokenizer))
    overrides = _overrides(options.config_overrides, config_class, objective)
    with as_usage_error("config_overrides", ValueError, TypeError, StrictDataclassError):
        config = config_class(**{**values, **overrides})
    if options.tokenizer_source:
        check_tokenizer_fits(tokenizer, config, own=extends or options.tokenizer_source == source)
    if checkpoint and (checkpoint / "config.json").is_file():
        config = _resumed_config(checkpoint, config, overrides)
    known = reading_length(stored) if weights and not (options.context_length and has_only_windows(stored)) else 0
    known = max_sequence_length(config) if has_only_windows(config) else known
    config.update({TRAINED_LENGTH: length, READING_LENGTH: max(length, known)})
    check_objective(config, objective)
    check_length(config, length)
    return config


def model_config_for(config: PretrainConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    built = build_model_config(config.model, tokenizer, config.max_seq_length, config.hub, config.checkpoint)
    return in_saved_format(built, config.run.save_as, config.model.model_name_or_path, config.hub)


def build_model(
    config: PretrainConfig, model_config: PreTrainedConfig, token_counts: np.ndarray | None
) -> PreTrainedModel:
    """A model to train from scratch, or one of a pretrained model's shape to time."""
    options, model_class = config.model, objective_named(config.model.objective).model_class
    model_class = fastest_class(model_class, model_config)
    model = getattr(model_class, "from_config", model_class)(model_config)
    if options.init not in (None, "normal"):
        init_neighbours(model, token_counts)
    model = model.to(torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype))
    return on_fast_path(model)


def on_fast_path(model: PreTrainedModel) -> PreTrainedModel:
    return speed_up(model) if can_speed_up(model) else model
