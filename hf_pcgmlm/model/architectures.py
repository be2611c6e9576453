"""The architectures that run on the packed forward pass. The rest of the package finds them here, by config."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import transformers
from numpy.typing import ArrayLike
from transformers import PreTrainedConfig, PreTrainedModel

from pcgmlm_runtime.settings import COLUMNS, TAG_SCHEME, WORD_RULES

from ..errors import UsageError
from .bert import models as bert
from .bert.config import AUTO_CLASSES, PCGBertConfig, check_config
from .initialization import init_bert, init_modernbert, missing_for_init
from .modernbert import models as modern

_MODERNBERT_HEADS = ("", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")


@dataclass(frozen=True)
class Architecture:
    upstream_type: str  # the `model_type` of transformers' checkpoints
    config_class: type[PreTrainedConfig]
    check: Callable[[PreTrainedConfig], None]  # raises a UsageError for a config that our classes do not support
    classes: dict[str, type[PreTrainedModel]]  # by the name of the Auto class that each stands in for
    init_neighbours: Callable[[PreTrainedModel, ArrayLike | None], None]
    missing_for_init: Callable[[PreTrainedConfig], str | None] = lambda config: None  # for `init_neighbours`
    shape: Callable[[int, int, float, int], dict[str, object]] = lambda *_: {}  # where its presets differ from BERT's
    takes_vectors: bool = False  # does `init_neighbours` leave the embedding matrix free for word vectors?


ARCHITECTURES = [
    Architecture(
        "bert",
        PCGBertConfig,
        check_config,
        {auto: getattr(bert, ours) for auto, ours in AUTO_CLASSES.items() if auto != "AutoConfig"},
        init_bert,
    ),
    Architecture(
        "modernbert",
        transformers.ModernBertConfig,
        modern.check_config,
        {f"AutoModel{head}": getattr(modern, f"PCGModernBert{head or 'Model'}") for head in _MODERNBERT_HEADS},
        init_modernbert,
        missing_for_init=missing_for_init,
        shape=modern.preset_shape,
        takes_vectors=True,
    ),
]


def architecture_named(model_type: str | None) -> Architecture | None:
    return next((a for a in ARCHITECTURES if model_type in (a.upstream_type, a.config_class.model_type)), None)


def architecture_of(config: PreTrainedConfig) -> Architecture | None:
    """Return the architecture of this config, or None if only transformers' classes can run it."""
    if architecture := architecture_named(config.model_type):
        with suppress(ValueError):
            architecture.check(config)
            return architecture
    return None


def fastest_class(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Our class in place of an Auto class, where there is one for this config."""
    found = architecture_of(config)
    return found.classes.get(model_class.__name__, model_class) if found else model_class


def init_neighbours(model: PreTrainedModel, token_counts: ArrayLike | None = None) -> PreTrainedModel:
    """Initialize a new model so that each attention head attends to one neighbouring token.

    Call it once, before training, since it destroys what was learnt.

    Args:
        model: a BERT, ELECTRA or ModernBERT, in this package's classes or transformers'.
        token_counts: how often each id occurs. ModernBERT's decoder bias is then set to the log frequencies.

    Returns:
        The same model.

    Examples:
        >>> model = init_neighbours(BertForMaskedLM(config))
    """
    found = architecture_named(getattr(getattr(model, "config", None), "model_type", None))
    if found is None:
        kinds = " or ".join(a.upstream_type for a in ARCHITECTURES)
        raise TypeError(f"init_neighbours takes a {kinds} model, not a {type(model).__name__}")
    if missing := found.missing_for_init(model.config):
        raise UsageError(f"init_neighbours needs a config with {missing}")
    found.init_neighbours(model, token_counts)
    return model


def _register() -> None:
    transformers.AutoConfig.register(PCGBertConfig.model_type, PCGBertConfig, exist_ok=True)
    transformers.AutoTokenizer.register(PCGBertConfig, transformers.BertTokenizer, exist_ok=True)
    for auto, ours in ARCHITECTURES[0].classes.items():
        getattr(transformers, auto).register(PCGBertConfig, ours, exist_ok=True)


_register()


_DROPOUTS = (
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
    *("dropout", "attention_dropout", "mlp_dropout", "embedding_dropout", "dropout_rate"),
)


def dropout_values(config: PreTrainedConfig, dropout: float | None = None) -> dict[str, float]:
    """Return the encoder's dropout under each of its names in this config: as it is, or set to `dropout`."""
    names = [name for name in _DROPOUTS if name in config.to_dict()]
    if dropout and not names:
        raise UsageError(f"dropout cannot be set: a {config.model_type} config has none of {', '.join(_DROPOUTS)}")
    return {name: getattr(config, name) if dropout is None else dropout for name in names}


READING = (COLUMNS, WORD_RULES, TAG_SCHEME)  # fields of a classifier's config, each written only where it is needed


def forget_reading(config: PreTrainedConfig) -> None:
    """Remove how an earlier classifier read its data. An old tagger's word rules list names from that data."""
    for field in READING:
        vars(config).pop(field, None)
