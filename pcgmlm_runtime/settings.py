"""What a trained classifier's config says about reading texts for it. `config` is any object with its fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from .errors import UsageError, as_usage_error
from .tags import SCHEMES
from .words import WordSplitter

SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION, TAGGING, EMBEDDING = "regression", "token_classification", "embedding"

# Fields that this project adds to a config.
TRAINED_LENGTH = "pcgmlm_row_length"  # the sequence length of pretraining
READING_LENGTH = "pcgmlm_window"  # the length that the model reads well. A longer text is cut into chunks
COLUMNS = "pcgmlm_columns"  # the columns that the model was trained on, where they have unusual names
WORD_RULES = "pcgmlm_words"  # the arguments of a tagger's `WordSplitter`
TAG_SCHEME = "pcgmlm_tag_scheme"  # the scheme that decoding keeps to

TAGGER_LENGTH = 128  # taggers learn from sentences, and miss entities far into a long sequence
_INFERENCE_LABELS = {"entailment", "contradiction", "not_entailment"}
# These count positions from after the id of the pad token, so their first position embeddings are never used.
_POSITIONS_AFTER_PAD = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet"),
)


def config_from_json(stored: Mapping[str, Any]) -> SimpleNamespace:
    """Return a config.json with the defaults and the aliases that transformers' config classes would add."""
    config = {"model_type": None, "architectures": None, "problem_type": None, "pad_token_id": None, **stored}
    config.setdefault("max_position_embeddings", stored.get("n_positions"))
    with as_usage_error("id2label in the model's config.json", ValueError, TypeError, AttributeError):
        names = stored.get("id2label") or {i: f"LABEL_{i}" for i in range(stored.get("num_labels", 2))}
        config["id2label"] = {int(number): name for number, name in names.items()}
    return SimpleNamespace(**config)


def max_positions(config: Any) -> int | None:
    """Return the longest sequence that a model takes, where it has a limit."""
    positions = getattr(config, "max_position_embeddings", None)
    is_absolute_esm = config.model_type == "esm" and config.position_embedding_type == "absolute"
    if positions and (config.model_type in _POSITIONS_AFTER_PAD or is_absolute_esm):
        return positions - (config.pad_token_id or 0) - 1
    return positions


def max_sequence_length(config: Any) -> int:
    """Return `max_positions`, or a usual length for a model without a limit."""
    return max_positions(config) or 512


def check_length(config: Any, length: int) -> None:
    if (limit := max_positions(config)) and length > limit:
        remedy = "`pcgmlm train --context_length` teaches it more"
        raise UsageError(f"max_seq_length is {length}, but the model has only {limit} positions; {remedy}")


def reading_length(config: Any, is_tagger: bool = False) -> int:
    """Return the length of the chunks in which a longer text is read.

    A model that stores none may declare more positions than it was pretrained on.
    """
    limit, head = max_sequence_length(config), (config.architectures or [""])[0]
    stored = getattr(config, READING_LENGTH, None) if is_tagger or not head.endswith("ForTokenClassification") else None
    usual = limit if head.endswith("ForSequenceClassification") else getattr(config, TRAINED_LENGTH, limit)
    return min(limit, stored or min(usual, TAGGER_LENGTH if is_tagger else limit))


def stored_labels(config: Any) -> list[str]:
    with as_usage_error("id2label in the model's config.json lacks the id", KeyError):
        return [config.id2label[i] for i in range(len(config.id2label))]


def task_of(config: Any) -> str | None:
    """Return the task that a model was trained for, or None if the model is not a classifier."""
    head = (config.architectures or [""])[0]
    if head.endswith("ForSequenceClassification"):
        return config.problem_type or (REGRESSION if len(config.id2label) == 1 else SINGLE_LABEL)
    return TAGGING if head.endswith("ForTokenClassification") else None


def _is_for_pairs(config: Any) -> bool:
    """Return whether a classifier from elsewhere reads two texts, as NLI models and cross-encoders do."""
    is_cross_encoder = hasattr(config, "sentence_transformers") or hasattr(
        config, "sbert_ce_default_activation_function"
    )
    return is_cross_encoder or any(str(name).lower() in _INFERENCE_LABELS for name in config.id2label.values())


@dataclass(frozen=True)
class Settings:
    """How a classifier or a tagger was trained to read its input.

    Attributes:
        task: the name of the task, as in `problem_type`.
        labels: their names, in the order of their ids.
        max_length: a longer text is read in chunks.
        columns: by role, the columns that it was trained on. A model that takes pairs has a `pair`.
        splitter: a tagger's word rules, or None for its tokenizer's default.
        tag_scheme: the scheme that a tagger's training data followed, where that is known.
        encodes_words_alone: whether each word is tokenized by itself, as `pcgmlm finetune` does in training. A tagger
            from elsewhere gets the tokens of its whole text.
    """

    task: str
    labels: list[str]
    max_length: int
    columns: dict[str, str]
    splitter: WordSplitter | None
    tag_scheme: str | None
    encodes_words_alone: bool

    @classmethod
    def of(cls, config: Any) -> "Settings":
        task, scheme, rules = task_of(config), getattr(config, TAG_SCHEME, None), getattr(config, WORD_RULES, None)
        if task not in (SINGLE_LABEL, MULTI_LABEL, REGRESSION, TAGGING):
            raise UsageError(f"problem_type in the model's config.json is {task!r}, which is no task")
        if scheme not in (None, "IOB1", *SCHEMES):
            raise UsageError(f"{TAG_SCHEME} in the model's config.json is {scheme!r}, which is no tag scheme")
        with as_usage_error(f"{COLUMNS} or {WORD_RULES} in the model's config.json", TypeError, ValueError):
            columns, splitter = dict(getattr(config, COLUMNS, {})), None if rules is None else WordSplitter(**rules)
        if task != TAGGING and not hasattr(config, READING_LENGTH) and _is_for_pairs(config):
            columns.setdefault("pair", "text_pair")
        is_ours = any(name.startswith("pcgmlm_") for name in vars(config))
        length = reading_length(config, task == TAGGING)
        return cls(task, stored_labels(config), length, columns, splitter, scheme, is_ours)
