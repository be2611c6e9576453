"""The config of the model that a pretraining run trains: a preset's, or a checkpoint's with what the run changes."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase

from pcgmlm_runtime.settings import (
    READING_LENGTH,
    TRAINED_LENGTH,
    check_length,
    max_positions,
    max_sequence_length,
    reading_length,
)

from ..data.tokenizing.matching import is_unrelated, pieces_of, role_ids
from ..data.tokenizing.vocabulary import spellings
from ..errors import UsageError, as_usage_error
from ..model.architectures import architecture_named, architecture_of, dropout_values
from ..model.bert.checkpoint import in_saved_format, upstream_config
from ..model.checkpoint import Checkpoint, check_tokenizer_fits
from ..model.modernbert.models import has_only_windows, with_global_layers
from ..options.base import Values
from ..options.pretraining import PretrainOptions, SequenceOptions
from ..options.record import refuse_changes
from ..training.objectives import Objective, objective_named, saved_objective


@dataclass(frozen=True)
class InitialCheckpoints:
    """What `model_name_or_path`, `tokenizer_name` and `config_name` name, each opened once."""

    model: Checkpoint | None = None
    tokenizer: Checkpoint | None = None
    config: Checkpoint | None = None

    @classmethod
    def open(cls, options: PretrainOptions) -> "InitialCheckpoints":
        names = options.model_name_or_path, options.tokenizer_name, options.config_name
        return cls(*(Checkpoint.open(name, hub=options.hub) if name else None for name in names))

    @property
    def stored_config(self) -> PreTrainedConfig | None:
        source = self.model or self.config
        return source.config if source else None

    @property
    def own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The pretrained model's."""
        return self.model.tokenizer if self.model and self.model.has_tokenizer else None

    def named_tokenizer(self, options: PretrainOptions) -> PreTrainedTokenizerBase | None:
        """Return the run's tokenizer, or None where the run trains or trims one."""
        source = self.tokenizer or self.model
        if source is None or not options.tokenizer_source:
            return None
        return source.tokenizer if options.use_fast_tokenizer else source.load_tokenizer(use_fast=False)

    def changes_vocabulary(self, options: PretrainOptions, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Return whether the run's tokenizer gives ids other meanings than the model's own. Adding tokens does not."""
        if not self.model or not self.tokenizer:
            return bool(self.model and not options.tokenizer_source)
        own = self.own_tokenizer
        if own is None or own.get_vocab().items() <= tokenizer.get_vocab().items():
            return False
        return not len(own) <= len(tokenizer) <= self.model.config.vocab_size or is_unrelated(own, tokenizer)

    def added_tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
        """Return the old pieces of each token by which `tokenizer` extends the model's own."""
        own = self.own_tokenizer
        if own is None or len(tokenizer) <= len(own) or not own.get_vocab().items() <= tokenizer.get_vocab().items():
            return []
        return pieces_of(own, spellings(tokenizer, len(own)))


def vocabulary_values(stored: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, trims: bool) -> Values:
    """The fields of a pretrained model's config that follow its tokenizer."""
    ids = {f"{role}_token_id": i for role, i in role_ids(tokenizer).items()}
    values = {name: i for name, i in ids.items() if getattr(stored, name, None) is not None}
    values |= {name.replace("token_id", "index"): ids[name] for name in ids if hasattr(stored, name[:-8] + "index")}
    if max_positions(stored) != getattr(stored, "max_position_embeddings", None):  # they count from the pad token's id
        if stored.model_type == "mpnet" and tokenizer.pad_token_id != 1 and not trims:
            raise UsageError(
                "MPNet takes id 1 for padding, whatever the tokenizer says; trim its vocabulary with --vocab_size "
                "alone, or name a tokenizer whose pad token has that id"
            )
        values["max_position_embeddings"] = (max_positions(stored) or 0) + (tokenizer.pad_token_id or 0) + 1
    if getattr(stored, "tokenizer_class", None) and not trims:  # it would overrule the class of the new tokenizer
        values["tokenizer_class"] = None
    return {**values, "vocab_size": len(tokenizer)}


def depth_values(stored: PreTrainedConfig, layers: int) -> Values:
    """The fields of a pretrained model's config that change when only its first `layers` layers are kept."""
    if layers > (depth := stored.num_hidden_layers):
        raise UsageError(f"num_layers keeps some of the model's {depth} layers, so it cannot be {layers}")
    lists = {name: getattr(stored, name, None) for name in ("layer_types", "attention_window")}
    values = {name: value[:layers] for name, value in lists.items() if isinstance(value, list)}
    return {**values, stored.attribute_map.get("num_hidden_layers", "num_hidden_layers"): layers}


def config_overrides(text: str | None, config_class: type[PreTrainedConfig], objective: Objective) -> Values:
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
    options: PretrainOptions, tokenizer: PreTrainedTokenizerBase, length: int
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


def _length_values(stored: PreTrainedConfig, values: Values, length: int, options: PretrainOptions) -> Values:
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
    stored = Checkpoint(str(checkpoint)).copy_config()
    stored.name_or_path = config.name_or_path
    names = ["model_type", "hidden_size", "num_hidden_layers", *overrides]
    found, wanted = ({name: getattr(upstream_config(each), name, None) for name in names} for each in (stored, config))
    refuse_changes(checkpoint, found, wanted)
    return stored


def check_objective(config: PreTrainedConfig, objective: Objective) -> None:
    if not objective.fits(config):
        own = saved_objective(config)
        hint = f"; pass --objective {own.name}" if own.fits(config) else ""
        raise UsageError(
            f"the objective {objective.name} needs {objective.needs}, and this is a {config.model_type} model{hint}"
        )


def _stored_values(
    options: PretrainOptions, initial: InitialCheckpoints, stored: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> Values:
    """Return a stored config's fields, with the run's vocabulary, depth, dropout and length."""
    values = stored.to_dict()
    if initial.changes_vocabulary(options, tokenizer):
        options.check_can_reshape()
        values |= vocabulary_values(stored, tokenizer, options.trims)
    elif not options.tokenizer_source:  # the tokenizer was trained for this run
        values |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    elif options.adds_words and initial.added_tokens(tokenizer):
        values["vocab_size"] = max(values["vocab_size"], len(tokenizer))
    if options.num_layers:
        values |= depth_values(stored, options.num_layers)
    values |= dropout_values(stored, options.dropout)
    if options.context_length or not initial.model:
        values |= _length_values(stored, values, options.max_seq_length, options)
    return values


def _known_length(options: PretrainOptions, initial: InitialCheckpoints, config: PreTrainedConfig) -> int:
    """Return the length that the model reads well before this run."""
    if has_only_windows(config):
        return max_sequence_length(config)
    if initial.model is None or (options.context_length and has_only_windows(initial.model.config)):
        return 0
    return reading_length(initial.model.config)


def build_model_config(
    options: PretrainOptions, initial: InitialCheckpoints, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    objective, length = objective_named(options.objective), options.max_seq_length
    if stored := initial.stored_config:
        config_class, values = type(stored), _stored_values(options, initial, stored, tokenizer)
    else:
        config_class, values = _preset_values(options, tokenizer, length)
        values = {**values, **objective.config_values(tokenizer)}
    overrides = config_overrides(options.config_overrides, config_class, objective)
    with as_usage_error("config_overrides", ValueError, TypeError, StrictDataclassError):
        config = config_class(**{**values, **overrides})
    if options.tokenizer_source:
        is_own = str(options.tokenizer_source) == str(options.config_source) or bool(initial.added_tokens(tokenizer))
        check_tokenizer_fits(tokenizer, config, own=is_own)
    if options.checkpoint and (options.checkpoint / "config.json").is_file():
        config = _resumed_config(options.checkpoint, config, overrides)
    config.update({TRAINED_LENGTH: length, READING_LENGTH: max(length, _known_length(options, initial, config))})
    check_objective(config, objective)
    check_length(config, length)
    return in_saved_format(config, options.save_as, initial.model)


def check_packing(config: PreTrainedConfig, options: SequenceOptions) -> None:
    if options.fit_documents and not architecture_of(config):
        raise UsageError(
            f"packing documents needs our BERT or ModernBERT: in {config.model_type} they could attend to each other"
        )
