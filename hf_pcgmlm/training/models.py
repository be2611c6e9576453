"""The model that a run starts from, and the masked LM that a command opens."""

import json
import logging
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from ..model.config import PCGBertConfig
from ..model.electra import ELECTRA_FIELDS, PCGElectraForPreTraining
from ..model.loading import Source, check_fit, check_size, open_config, open_model, open_tokenizer
from ..model.speed_up import can_speed_up, speed_up
from .settings import ModelSettings

ROW_LENGTH = "pcgmlm_row_length"  # the config field that remembers how long the training rows were
logger = logging.getLogger(__name__)


def _overrides(text: str | None) -> dict[str, Any]:
    changes = {}
    for item in filter(None, (text or "").split(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"config_overrides takes name=value pairs, got {item!r}")
        try:
            changes[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            changes[name] = value
    return changes


def _fresh_settings(settings: ModelSettings, tokenizer: Any, length: int) -> tuple[Any, dict[str, Any]]:
    """A config class and the size preset, under every name that the supported model types use."""
    kind = settings.model_type or ("t5" if settings.objective == "t5" else "bert")
    if kind not in CONFIG_MAPPING:
        raise ValueError(f"unknown model_type {kind!r}; try bert, roberta, distilbert or modernbert")
    config_class = PCGBertConfig if kind == "bert" else CONFIG_MAPPING[kind]
    skipped = 0 if config_class is PCGBertConfig else (tokenizer.pad_token_id or 0) + 1  # RoBERTa's first positions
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
    if settings.objective == "t5":
        values["decoder_start_token_id"] = tokenizer.pad_token_id
    return config_class, {**values, "vocab_size": len(tokenizer)}


def make_config(settings: ModelSettings, tokenizer: Any, length: int, hub: dict[str, Any]) -> Any:
    if source := settings.model_name_or_path or settings.config_name:
        stored = open_config(source, hub)
        config_class, values = type(stored), stored.to_dict()
        if not (settings.model_name_or_path or settings.tokenizer_name):  # the tokenizer was trained for this run
            values |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    else:
        config_class, values = _fresh_settings(settings, tokenizer, length)
    defaults = config_class()
    for name, value in _overrides(settings.config_overrides).items():
        if not (hasattr(defaults, name) or (settings.objective == "electra" and name in ELECTRA_FIELDS)):
            raise ValueError(f"config_overrides: a {defaults.model_type} config has no field {name!r}")
        values[defaults.attribute_map.get(name, name)] = value
    try:
        config = config_class(**{**values, ROW_LENGTH: length})
    except (TypeError, StrictDataclassError) as error:
        raise ValueError(f"config_overrides: {' '.join(str(error).split())}") from error
    check_fit(tokenizer, config, own=not settings.tokenizer_name or settings.tokenizer_name == source)
    return config


def model_class_for(config: Any, objective: str) -> Any:
    fits = {
        "electra": isinstance(config, PCGBertConfig),
        "t5": config.is_encoder_decoder,
        "mlm": type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder,
    }
    if not fits[objective]:
        needs = {"electra": "a BERT", "t5": "an encoder-decoder", "mlm": "a masked LM"}[objective]
        hint = "; pass --objective t5" if config.is_encoder_decoder else ""
        raise ValueError(f"the objective {objective} needs {needs}, and this is a {config.model_type} model{hint}")
    return {"electra": PCGElectraForPreTraining, "t5": AutoModelForSeq2SeqLM, "mlm": AutoModelForMaskedLM}[objective]


def make_model(settings: ModelSettings, config: Any, hub: dict[str, Any]) -> Any:
    model_class = model_class_for(config, settings.objective)
    if source := settings.model_name_or_path:
        dtype = "auto" if settings.dtype == "auto" else getattr(torch, settings.dtype)
        model = open_model(source, model_class, config, new_head=settings.objective != "t5", dtype=dtype, hub=hub)
        if model.fresh_tensors:
            logger.warning("%s has no head for this objective, so a fresh one is trained.", source)
    else:
        check_size(config, model_class, "the config")
        model = getattr(model_class, "from_config", model_class)(config)
        model = model.to(torch.float32 if settings.dtype == "auto" else getattr(torch, settings.dtype))
    return speed_up(model) if can_speed_up(model) else model


def saved_objective(config: Any) -> str:
    if config.is_encoder_decoder:
        return "t5"
    return "electra" if config.architectures == ["PCGElectraForPreTraining"] else "mlm"


def open_masked_lm(source: Source, objective: str | None = "mlm") -> tuple[Any, Any]:
    """A model in eval mode, on the accelerator if there is one, and its tokenizer. None takes any objective."""
    config = open_config(source)
    if objective and saved_objective(config) != objective:
        raise ValueError(f"{source} was trained with the objective {saved_objective(config)}; this needs a masked LM")
    model = open_model(source, model_class_for(config, saved_objective(config)), config)
    tokenizer = open_tokenizer(source)
    check_fit(tokenizer, config)
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), tokenizer
