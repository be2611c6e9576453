"""The model that a pretraining run starts from."""

import copy
import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from ...config.options import ModelOptions, TokenizerOptions
from ...config.record import refuse_changes
from ...data.tokenizing.kinds import TokenizerSpec
from ...errors import UsageError
from ...model.architectures import architecture_named, fastest_class, init_neighbours
from ...model.io.loading import check_tokenizer_fits, load_config, load_model, max_positions
from ...model.io.resize import extend_embeddings, extend_positions
from ...model.speed_up import can_speed_up, speed_up
from ...objectives.base import Objective
from .new_tokens import new_words
from .pretrained import TRAINED_LENGTH, check_length, check_objective

logger = logging.getLogger(__name__)


def tokenizer_spec(settings: TokenizerOptions, vocab_size: int) -> TokenizerSpec:
    kind = settings.tokenizer_type or "wordpiece"
    lower_case = kind in ("wordpiece", "unigram") if settings.do_lower_case is None else settings.do_lower_case
    return TokenizerSpec(
        settings.vocab_size or vocab_size, kind, lower_case, bool(settings.strip_accents), settings.kmer_size
    )


def _overrides(text: str | None, config_class: Any, objective: Objective) -> dict[str, Any]:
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


def _fresh_values(settings: ModelOptions, tokenizer: Any, length: int) -> tuple[Any, dict[str, Any]]:
    """A config class and the size preset, under every name that the supported model types use."""
    if settings.model_type not in CONFIG_MAPPING:
        raise UsageError(f"unknown model_type {settings.model_type!r}; try bert, roberta, distilbert or modernbert")
    ours = architecture_named(settings.model_type)
    config_class = ours.config_class if ours else CONFIG_MAPPING[settings.model_type]
    skipped = 0 if ours else (tokenizer.pad_token_id or 0) + 1  # RoBERTa's first positions
    size, defaults = settings.preset, config_class()
    aliases = [
        ("num_hidden_layers num_decoder_layers", size.layers),
        ("hidden_size embedding_size", size.width),
        ("num_attention_heads", size.width // 64),
        ("intermediate_size hidden_dim d_ff", 4 * size.width),
        ("hidden_dropout_prob attention_probs_dropout_prob dropout dropout_rate", size.dropout),
        ("initializer_range", size.deviation),
        ("max_position_embeddings", max(512, length) + skipped),
    ]
    values = {
        defaults.attribute_map.get(n, n): v for names, v in aliases for n in names.split() if hasattr(defaults, n)
    }
    roles = [f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep")]
    values |= {role: getattr(tokenizer, role) for role in roles if hasattr(defaults, role)}
    shape = ours.shape(size.width, size.dropout) if ours else {}
    return config_class, {**values, **shape, "vocab_size": len(tokenizer)}


def _resumed_config(checkpoint: Path, config: Any, overrides: dict[str, Any]) -> Any:
    """A resume builds the checkpoint's own model, which today's presets might not give."""
    stored = load_config(checkpoint)
    stored.name_or_path = config.name_or_path
    names = ["model_type", "hidden_size", "num_hidden_layers", *overrides]
    found, wanted = ({name: getattr(each, name, None) for name in names} for each in (stored, config))
    refuse_changes(checkpoint, found, wanted)
    return stored


def make_config(
    settings: ModelOptions,
    objective: Objective,
    tokenizer: Any,
    length: int,
    hub: dict[str, Any],
    checkpoint: Path | None,
) -> Any:
    if source := settings.config_source:
        stored = load_config(source, hub)
        config_class, values = type(stored), stored.to_dict()
        if not settings.tokenizer_source:  # the tokenizer was trained for this run
            values |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    else:
        config_class, values = _fresh_values(settings, tokenizer, length)
        values |= objective.config_values(tokenizer)
    if (
        settings.model_name_or_path
        and settings.adds_words
        and new_words(settings.model_name_or_path, tokenizer, hub)[1]
    ):
        values["vocab_size"] = max(values["vocab_size"], len(tokenizer))
    overrides = _overrides(settings.config_overrides, config_class, objective)
    try:
        config = config_class(**{**values, **overrides})
    except (TypeError, StrictDataclassError) as error:
        raise UsageError(f"config_overrides: {' '.join(str(error).split())}") from error
    if settings.tokenizer_source:
        check_tokenizer_fits(tokenizer, config, own=settings.tokenizer_source == source)
    if checkpoint and (checkpoint / "config.json").is_file():
        config = _resumed_config(checkpoint, config, overrides)
    setattr(config, TRAINED_LENGTH, length)
    check_objective(config, objective)
    check_length(config, length)
    return config


def make_model(
    settings: ModelOptions, objective: Objective, config: Any, tokenizer: Any, hub: dict[str, Any], counts: Any
) -> Any:
    if source := settings.model_name_or_path:
        dtype = "auto" if settings.dtype == "auto" else getattr(torch, settings.dtype)
        stored, smaller = load_config(source, hub), copy.deepcopy(config)
        first, pieces = new_words(source, tokenizer, hub) if settings.adds_words else (0, [])
        smaller.vocab_size = stored.vocab_size if pieces else config.vocab_size
        if longer := (max_positions(config) or 0) > (max_positions(stored) or math.inf):
            smaller.max_position_embeddings = stored.max_position_embeddings
        model = load_model(
            source, objective.model_class, smaller, new_head=objective.takes_new_head, dtype=dtype, hub=hub
        )
        if pieces:
            extend_embeddings(model, first, pieces)
        if longer:
            extend_positions(model, config.max_position_embeddings)
        if model.fresh_tensors:
            logger.warning("%s has no head for this objective, so a fresh one is trained.", source)
    else:
        model_class = fastest_class(objective.model_class, config)
        model = getattr(model_class, "from_config", model_class)(config)
        if settings.init != "normal":
            init_neighbours(model, counts)
        model = model.to(torch.float32 if settings.dtype == "auto" else getattr(torch, settings.dtype))
    return speed_up(model) if can_speed_up(model) else model
