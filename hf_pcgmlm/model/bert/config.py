"""BERT's settings: `PCGBertConfig` for the Hugging Face classes, and `BertConfig` for the plain modules."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from pcgmlm_runtime.files import CONFIG_FORMAT, check_format

from ...errors import UsageError

HEADS = ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")
AUTO_CLASSES = {"AutoConfig": "PCGBertConfig", "AutoModel": "PCGBertModel"}
AUTO_CLASSES |= {f"AutoModelFor{head}": f"PCGBertFor{head}" for head in HEADS}
_LOADER = "modeling_pcg_bert"
# Settings of transformers' BERT of which we implement one value.
FIXED = {
    "hidden_act": "gelu",
    "is_decoder": False,
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
}


class PCGBertConfig(PreTrainedConfig):
    """The config of this package's BERT. It has the fields of transformers' `BertConfig`, and one more.

    Args:
        init_seed: the seed of new weights. By default they follow torch's generator.

    Examples:
        >>> config = PCGBertConfig(vocab_size=8000, hidden_size=256, num_attention_heads=4, init_seed=0)
    """

    model_type = "pcg-bert"

    def __init__(
        self,
        vocab_size: int = 30522,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        intermediate_size: int = 3072,
        hidden_act: str = "gelu",
        hidden_dropout_prob: float = 0.1,
        attention_probs_dropout_prob: float = 0.1,
        max_position_embeddings: int = 512,
        type_vocab_size: int = 2,
        initializer_range: float = 0.02,
        layer_norm_eps: float = 1e-12,
        pad_token_id: int | None = 0,
        classifier_dropout: float | None = None,
        init_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_format(kwargs, "config.json")
        kwargs.pop("model_type", None)  # "bert" would otherwise be saved as the type of our model
        super().__init__(**kwargs)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.intermediate_size = intermediate_size
        self.hidden_act = hidden_act
        self.hidden_dropout_prob = hidden_dropout_prob
        self.attention_probs_dropout_prob = attention_probs_dropout_prob
        self.max_position_embeddings = max_position_embeddings
        self.type_vocab_size = type_vocab_size
        self.initializer_range = initializer_range
        self.layer_norm_eps = layer_norm_eps
        self.pad_token_id = pad_token_id
        self.classifier_dropout = classifier_dropout
        self.init_seed = init_seed
        self.pcgmlm_format = CONFIG_FORMAT
        for name in ("tie_word_embeddings", "is_decoder", "add_cross_attention"):
            setattr(self, name, kwargs.get(name, FIXED[name]))
        for name in ("bos_token_id", "eos_token_id"):
            setattr(self, name, kwargs.get(name))
        check_config(self)

    @classmethod
    def get_config_dict(cls, *args: object, **kwargs: object) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, unused = super().get_config_dict(*args, **kwargs)
        if settings.get("model_type") == "bert":
            settings["model_type"] = cls.model_type
        elif settings.get("model_type", cls.model_type) != cls.model_type:
            raise UsageError(f"this is a {settings['model_type']!r} checkpoint, and PCGBert opens only BERT's")
        return settings, unused

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: object, **kwargs: object) -> None:
        """Also write the few lines that let the Auto classes find this package without its being imported."""
        self.auto_map = {auto: f"{_LOADER}.{ours}" for auto, ours in AUTO_CLASSES.items()}
        names = "".join(f"    {name},\n" for name in AUTO_CLASSES.values())
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{_LOADER}.py").write_text(
            f'"""Needs the hf-pcgmlm package."""\n\nfrom hf_pcgmlm import (  # noqa: F401\n{names})\n'
        )
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Nothing to do. The inherited method would make later saves copy this file out of its package."""


def check_config(config: PreTrainedConfig) -> None:
    """Refuse what the model does not support. Models call this too, since a config may change after it is built."""
    for name, only in FIXED.items():
        if (value := getattr(config, name, only)) != only:
            raise UsageError(f"PCGBert supports only {name}={only!r}, got {value!r}; use transformers' BERT for that")
    if getattr(config, "pruned_heads", None):
        raise UsageError("PCGBert does not support pruned_heads; use transformers' BERT for that")
    for name in [name for name in _FULL_NAMES.values() if name not in ("hidden_dropout_prob", "layer_norm_eps")]:
        if not hasattr(value := getattr(config, name), "__index__") or value < 1:
            raise UsageError(f"{name} must be a whole number of at least 1, got {value!r}")
    if config.hidden_size % config.num_attention_heads:
        raise UsageError(
            f"the width ({config.hidden_size}) must be a multiple of the number of heads ({config.num_attention_heads})"
        )
    for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
        if not 0 <= getattr(config, name) <= 1:
            raise UsageError(f"{name} must lie between 0 and 1, got {getattr(config, name)}")
    if config.pad_token_id is not None and config.pad_token_id >= config.vocab_size:
        raise UsageError(f"pad_token_id is {config.pad_token_id}, but vocab_size is only {config.vocab_size}")


_FULL_NAMES = {
    "vocab": "vocab_size",
    "max_len": "max_position_embeddings",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "d_ff": "intermediate_size",
    "type_vocab": "type_vocab_size",
    "dropout": "hidden_dropout_prob",
    "ln_eps": "layer_norm_eps",
}


@dataclass(frozen=True)
class BertConfig:
    """The settings of the plain PyTorch modules.

    Args:
        vocab: the vocabulary size.
        max_len: the number of position embeddings.
        d_model: the hidden size.
        n_heads: attention heads per layer.
        n_layers: the number of layers.
        d_ff: the inner size of the feed-forward block.
        type_vocab: the number of token types.
        dropout: the dropout probability, for hidden states and attention.
        ln_eps: the epsilon of each LayerNorm.

    Examples:
        >>> cfg = BertConfig(vocab=8000, d_model=256, n_heads=4, n_layers=4, d_ff=1024)
    """

    vocab: int
    max_len: int = 512
    d_model: int = 768
    n_heads: int = 12
    n_layers: int = 12
    d_ff: int = 3072
    type_vocab: int = 2
    dropout: float = 0.1
    ln_eps: float = 1e-12

    def __post_init__(self) -> None:
        full_config(self)


def full_config(cfg: BertConfig | PCGBertConfig) -> PCGBertConfig:
    if isinstance(cfg, PCGBertConfig):
        return cfg
    settings = {full: getattr(cfg, plain) for plain, full in _FULL_NAMES.items()}
    return PCGBertConfig(attention_probs_dropout_prob=cfg.dropout, **settings)


def plain_config(config: PCGBertConfig) -> BertConfig:
    return BertConfig(**{plain: getattr(config, full) for plain, full in _FULL_NAMES.items()})
