"""The options of the commands. Each field is a keyword of the library call and a flag of the same name."""

import difflib
from dataclasses import dataclass, fields
from typing import Any

from ..data.collator import PCGMLMCollator
from ..data.reading.options import ReadOptions, option
from ..data.span_collator import PCGSpanCorruptionCollator
from ..data.wordpiece import SMALLEST_VOCABULARY

OBJECTIVES = ("mlm", "electra", "t5")


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocab_size: int
    dropout: float
    learning_rate: float

    @property
    def deviation(self) -> float:
        """Of fresh weights: BERT's 0.02 suits its width of 768, and stalls a narrow model."""
        return round(0.02 * max(1.0, 768 / self.width) ** 0.6, 3)


SIZES = {
    "tiny": Size(2, 128, 4000, 0.0, 2e-3),
    "mini": Size(4, 256, 8000, 0.1, 1e-3),
    "small": Size(4, 512, 16000, 0.1, 5e-4),
    "base": Size(12, 768, 30522, 0.1, 1e-4),
    "large": Size(24, 1024, 30522, 0.1, 1e-4),
}


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_at_least(settings: Any, **lowest: int) -> None:
    for name, limit in lowest.items():
        if (value := getattr(settings, name)) is not None and value < limit:
            raise ValueError(f"{name} must be at least {limit}, got {value}")


@dataclass(frozen=True)
class RowSettings:
    max_seq_length: int | None = option(None, "Tokens in a row, framing included.")
    line_by_line: bool = option(False, "Start a new row with each document, instead of packing rows full.")

    def __post_init__(self) -> None:
        check_at_least(self, max_seq_length=2)


@dataclass(frozen=True)
class RunSettings:
    train_file: list[str] | None = option(None, "Files, folders, globs or save_to_disk directories.")
    validation_file: list[str] | None = option(None, "Held-out data. By default some of the training data is held out.")
    validation_split_percentage: float = option(5.0, "How much to hold out where there is no validation data.")
    overwrite_output_dir: bool = option(False, "Replace the model and the checkpoints in output_dir.")

    def __post_init__(self) -> None:
        if not 0 <= self.validation_split_percentage <= 50:
            raise ValueError(f"validation_split_percentage must be 0 to 50, got {self.validation_split_percentage}")


@dataclass(frozen=True)
class DataSettings:
    dataset_name: str | None = option(None, "A dataset on the Hub, instead of train_file.")
    dataset_config_name: str | None = option(None, "That dataset's configuration.")
    streaming: bool = option(False, "Read the text while training, for a corpus too large to prepare. Needs max_steps.")
    pad_to_max_length: bool = option(False, "Pad every batch to max_seq_length.")
    max_train_samples: int | None = option(None, "Train on the first rows only.")
    max_eval_samples: int | None = option(None, "Evaluate on the first rows only.")
    cache_dir: str | None = option(None, "Where downloads and prepared rows go. By default, Hugging Face's caches.")
    overwrite_cache: bool = option(False, "Prepare the rows again even if they are cached.")
    preprocessing_num_workers: int | None = option(None, "Threads that tokenize. By default, one a core.")
    dry_run: bool = option(False, "Stop after preparing the data.")

    def __post_init__(self) -> None:
        check_at_least(self, max_train_samples=1, max_eval_samples=1, preprocessing_num_workers=1)
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("dataset_config_name needs dataset_name")
        if self.streaming and self.max_train_samples:
            raise ValueError("max_train_samples does not go with streaming; limit the run with max_steps")


@dataclass(frozen=True)
class ModelSettings:
    objective: str = option("mlm", f"One of {', '.join(OBJECTIVES)}.")
    model_name_or_path: str | None = option(None, "Go on from these weights. By default a model starts from scratch.")
    size: str | None = option(None, f"Of a new model: {', '.join(SIZES)}. By default tiny.")
    model_type: str | None = option(None, "Of a new model, such as modernbert. By default our BERT.")
    config_name: str | None = option(None, "A config to build a new model from, instead of size and model_type.")
    config_overrides: str | None = option(None, "Changes to the config, such as hidden_size=192,num_attention_heads=3.")
    tokenizer_name: str | None = option(None, "By default the model's own, or a WordPiece trained on the text.")
    vocab_size: int | None = option(None, "Of the tokenizer to train. By default it follows size.")
    do_lower_case: bool | None = option(None, "Whether that tokenizer drops case and accents. By default it does.")
    use_fast_tokenizer: bool = option(True, "Passed to AutoTokenizer as use_fast.")
    model_revision: str = option("main", "A branch, tag or commit on the Hub.")
    token: str | None = option(None, "For private Hub repositories.")
    trust_remote_code: bool = option(False, "Must stay false: no code from a model directory is run.")
    dtype: str = option("float32", "Of the weights: float32, bfloat16, float16 or auto.")

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("size", self.size, SIZES)
        check_choice("dtype", self.dtype, ("float32", "bfloat16", "float16", "auto"))
        check_at_least(self, vocab_size=SMALLEST_VOCABULARY)
        if self.trust_remote_code:
            raise ValueError("trust_remote_code is not supported; load that model in Python and use PCGMLMTrainer")
        for ruling, ruled_out in (
            ("model_name_or_path", ("size", "model_type", "config_name", "vocab_size", "do_lower_case")),
            ("config_name", ("size", "model_type")),
            ("tokenizer_name", ("vocab_size", "do_lower_case")),
        ):
            for name in ruled_out:
                if getattr(self, ruling) and getattr(self, name) is not None:
                    raise ValueError(f"{name} cannot be set along with {ruling}, which settles it")

    @property
    def preset(self) -> Size:
        return SIZES[self.size or "tiny"]


@dataclass(frozen=True)
class MaskingSettings:
    """None leaves the collator's default."""

    mlm_probability: float | None = option(None, "The share of tokens to pick. By default 0.15.")
    final_mlm_probability: float | None = option(None, "Move the rate linearly to this one over training.")
    mask_replace_prob: float | None = option(None, "The share of picks that show the mask. By default 0.8.")
    random_replace_prob: float | None = option(
        None, "The share that show a random token. By default 0.1, or what is left."
    )
    random_from: str | None = option(None, "'all' tokens may be shown at random, or 'regular' ones only.")
    whole_word_mask: bool | None = option(None, "Pick whole words.")
    span_mask: bool | None = option(None, "Pick SpanBERT's spans of 1 to 10 words.")
    exact_count: bool | None = option(None, "Pick a fixed number of tokens a row, as the original BERT did.")
    max_predictions: int | None = option(None, "Pick at most this many tokens a row.")
    static: bool | None = option(None, "Use the same masks in every epoch.")
    noise_density: float | None = option(None, "For t5: the share of tokens to remove. By default 0.15.")
    mean_noise_span_length: float | None = option(None, "For t5: the mean length of a span. By default 3.")

    def collator(self, tokenizer: Any, objective: str, **more: Any) -> Any:
        kind = PCGSpanCorruptionCollator if objective == "t5" else PCGMLMCollator
        given = {name: value for name, value in vars(self).items() if value is not None}
        if foreign := sorted(set(given) - {field.name for field in fields(kind)}):
            raise ValueError(f"{foreign[0]} does not apply to the objective {objective}")
        if self.mask_replace_prob is not None and 0.9 < self.mask_replace_prob <= 1:
            given.setdefault("random_replace_prob", 1 - self.mask_replace_prob)
        return kind(tokenizer, **given, **more)


PRETRAIN_SETTINGS = (RunSettings, DataSettings, RowSettings, ReadOptions, ModelSettings, MaskingSettings)


def field_names(*kinds: Any) -> list[str]:
    return [field.name for kind in kinds for field in fields(kind) if field.init]


def check_known(options: Any, *kinds: Any) -> None:
    known = field_names(*kinds)
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise ValueError(f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def pick(options: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {name: options[name] for name in field_names(kind) if name in options}


def build(options: dict[str, Any], kind: Any) -> Any:
    return kind(**pick(options, kind))
