"""The architectures that run on the packed forward pass. The rest of the package finds them here, by config."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import transformers

from ..errors import UsageError
from .bert import models as bert
from .bert import reading_heads
from .bert.config import AUTO_CLASSES, PCGBertConfig, check_config, read_upstream_config
from .init.bert import init_bert
from .init.modernbert import init_modernbert, missing_for_init
from .modernbert import models as modern


@dataclass(frozen=True)
class Architecture:
    upstream_type: str  # the `model_type` of stock's checkpoints
    config_class: Any
    check: Callable[[Any], None]  # raises a ValueError for a config that our classes cannot honour
    classes: dict[str, Any]  # by the name of the Auto class that each stands in for
    start: Callable[[Any, Any], None]  # turns fresh normal weights into those of `init_neighbours`
    read_upstream: Callable[[dict[str, Any]], Any] | None = None  # where our config is a class of its own
    import_line: str = ""  # what a script needs before the Auto classes open what we save
    missing_for_init: Callable[[Any], str | None] = lambda config: None  # what a config lacks for `start`
    shape: Callable[[int, float], dict[str, Any]] = lambda width, dropout: {}  # its presets, where not BERT's
    takes_vectors: bool = False  # does `start` leave the word table free for counted vectors?


ARCHITECTURES = [
    Architecture(
        "bert",
        PCGBertConfig,
        check_config,
        {auto: (vars(bert) | vars(reading_heads))[ours] for auto, ours in AUTO_CLASSES.items() if auto != "AutoConfig"},
        init_bert,
        read_upstream_config,
        "import hf_pcgmlm  # registers the model type\n",
    ),
    Architecture(
        "modernbert",
        transformers.ModernBertConfig,
        modern.check_config,
        {
            "AutoModel": modern.PCGModernBertModel,
            "AutoModelForMaskedLM": modern.PCGModernBertForMaskedLM,
            "AutoModelForSequenceClassification": modern.PCGModernBertForSequenceClassification,
            "AutoModelForTokenClassification": modern.PCGModernBertForTokenClassification,
        },
        init_modernbert,
        missing_for_init=missing_for_init,
        shape=modern.preset_shape,
        takes_vectors=True,
    ),
]


def architecture_named(model_type: str | None) -> Architecture | None:
    return next((a for a in ARCHITECTURES if model_type in (a.upstream_type, a.config_class.model_type)), None)


def architecture_of(config: Any) -> Architecture | None:
    """None where only stock's classes can run this config."""
    for architecture in ARCHITECTURES:
        if isinstance(config, architecture.config_class):
            with suppress(ValueError):
                architecture.check(config)
                return architecture
    return None


def fastest_class(model_class: Any, config: Any) -> Any:
    """Our class in place of an Auto class, where there is one for this config."""
    found = architecture_of(config)
    return found.classes.get(model_class.__name__, model_class) if found else model_class


def init_neighbours(model: Any, token_counts: Any = None) -> Any:
    """Reshape a fresh model's weights so that each head starts out looking at one neighbour. Returns the model.

    It takes BERT, ELECTRA and ModernBERT, in our classes or stock's. Call it once, before training: it destroys what
    was learnt. ModernBERT's decoder starts at the frequencies of `token_counts`, by id, where those are given.
    """
    found = architecture_named(getattr(getattr(model, "config", None), "model_type", None))
    if found is None:
        kinds = " or ".join(a.upstream_type for a in ARCHITECTURES)
        raise TypeError(f"init_neighbours takes a {kinds} model, not a {type(model).__name__}")
    if lack := found.missing_for_init(model.config):
        raise UsageError(f"init_neighbours needs a config with {lack}")
    found.start(model, token_counts)
    return model


def _register() -> None:
    transformers.AutoConfig.register(PCGBertConfig.model_type, PCGBertConfig, exist_ok=True)
    transformers.AutoTokenizer.register(PCGBertConfig, transformers.BertTokenizer, exist_ok=True)
    for auto, ours in ARCHITECTURES[0].classes.items():
        getattr(transformers, auto).register(PCGBertConfig, ours, exist_ok=True)


_register()
