"""The options of the commands. Each field is a keyword of the library call and a flag of the same name.

`--help` reads this module, so it imports nothing slow.
"""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from ..errors import UsageError
from .presets import SIZES, Size
from .reading import ReadOptions, option

Values = Mapping[str, Any]  # options by name; their types are those of the fields below
Group = TypeVar("Group")

OBJECTIVES = ("mlm", "electra", "t5")  # the first is the default
TASKS = ("single_label_classification", "regression", "multi_label_classification", "token_classification")
SMALLEST_VOCABULARY = 16
TOKENIZER_TYPES = ("wordpiece", "bpe", "unigram", "char", "kmer")
NEW_TOKENIZER_OPTIONS = ("tokenizer_type", "vocab_size", "do_lower_case", "strip_accents", "kmer_size")
EXPORT_FORMATS = ("transformers", "onnx", "wheel")
INITS = ("vectors", "neighbours", "normal")


def check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_at_least(options: object, **lowest: int) -> None:
    for name, limit in lowest.items():
        if (value := getattr(options, name)) is not None and value < limit:
            raise UsageError(f"{name} must be at least {limit}, got {value}")


def _check_dropout(dropout: float | None, name: str = "dropout") -> None:
    if not 0 <= (dropout or 0) < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, got {dropout}")


def listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def seconds_in(budget: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", str(budget)) or not re.search("[1-9]", budget):
        raise UsageError(f"budget must be a time with its unit, such as 90s, 10m or 1h30m; got {budget!r}")
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(r"([\d.]+)(.)", budget))


@dataclass(frozen=True)
class SequenceOptions:
    max_seq_length: int | None = option(
        None, "Tokens per sequence, special tokens included. By default 128, or in eval as in training."
    )
    line_by_line: bool = option(False, "Start a new sequence with each document, instead of joining documents.")
    packing: str = option(
        "stream", "stream joins the documents. documents gives each its special tokens, and no attention to the others."
    )

    @property
    def fit_documents(self) -> bool:
        return self.packing == "documents"

    def __post_init__(self) -> None:
        check_choice("packing", self.packing, ("stream", "documents"))
        if self.fit_documents and self.line_by_line:
            raise UsageError("packing documents puts several documents in a sequence; drop it, or line_by_line")
        check_at_least(self, max_seq_length=2)


@dataclass(frozen=True)
class RunOptions:
    train_file: list[str] | None = option(None, "Files, folders, globs or save_to_disk directories.")
    validation_file: list[str] | None = option(
        None, "The validation set. By default it is split off the training data."
    )
    validation_split_percentage: float = option(5.0, "The size of that split, where there is no validation_file.")
    overwrite_output_dir: bool = option(False, "Replace the model and the checkpoints in output_dir.")
    save_as: str | None = option(
        None, "'stock' saves a pcg-bert as transformers' BERT, which opens without this package."
    )
    license: str | None = option(None, "For the card, by its name on the Hub, such as apache-2.0.")
    language: list[str] | None = option(None, "For the card: ISO 639 codes, such as en.")
    decay_share: float | None = option(
        None, "Hold the learning rate, then decay it over this last share of the run; 0.6 in train."
    )
    earlier_totals: list[int] | None = option(
        None, "Pairs of TOTAL STEP: until STEP, the run was planned for TOTAL steps. A changed total sets this."
    )
    dry_run: bool = option(False, "Prepare the data, print the plan and where each option comes from, and stop.")

    def __post_init__(self) -> None:
        check_choice("save_as", self.save_as, ("stock",))
        for code in listed(self.language or []):
            if not re.fullmatch("[a-z]{2,3}|multilingual|code", str(code)):
                raise UsageError(f"language takes ISO 639 codes, such as en or swa, or multilingual; got {code!r}")
        if not 0 <= self.validation_split_percentage <= 50:
            raise UsageError(f"validation_split_percentage must be 0 to 50, got {self.validation_split_percentage}")
        if len(self.earlier_totals or ()) % 2:
            raise UsageError(f"earlier_totals takes pairs of a total and a step, got {self.earlier_totals}")
        if not 0 <= (self.decay_share or 0) <= 1:
            raise UsageError(f"decay_share must be 0 to 1, got {self.decay_share}")


@dataclass(frozen=True)
class DataOptions:
    budget: str | None = option(
        None, "A time such as 90s, 10m or 8h. Chooses the size and the number of steps that fill it on this machine."
    )
    train_weights: list[float] | None = option(
        None, "Each train_file's share of the sequences. An epoch is one pass over the first."
    )
    dataset_name: str | None = option(None, "A dataset on the Hub, instead of train_file.")
    dataset_config_name: str | None = option(None, "That dataset's configuration.")
    streaming: bool = option(False, "Read the text while training, for a corpus too large to prepare. Needs max_steps.")
    pad_to_max_length: bool = option(False, "Pad every batch to max_seq_length.")
    max_train_samples: int | None = option(None, "Train on this many sequences only.")
    max_eval_samples: int | None = option(None, "Evaluate on this many sequences only.")
    cache_dir: str | None = option(None, "Where downloads and tokenized text go. By default, Hugging Face's caches.")
    overwrite_cache: bool = option(False, "Tokenize the text again even if it is cached.")
    preprocessing_num_workers: int | None = option(None, "Threads that tokenize. By default, one per core.")

    def __post_init__(self) -> None:
        check_at_least(self, max_train_samples=1, max_eval_samples=1, preprocessing_num_workers=1)
        if not all(0 < weight < float("inf") for weight in self.train_weights or ()):
            raise UsageError(f"train_weights must all be above 0, got {self.train_weights}")
        if self.train_weights and self.max_train_samples:
            raise UsageError("max_train_samples does not go with train_weights; limit the run with max_steps")
        if self.budget is not None:
            seconds_in(self.budget)
        if self.dataset_config_name and not self.dataset_name:
            raise UsageError("dataset_config_name needs dataset_name")
        if self.streaming and self.max_train_samples:
            raise UsageError("max_train_samples does not go with streaming; limit the run with max_steps")


@dataclass(frozen=True)
class TokenizerOptions:
    tokenizer_name: str | None = option(
        None, "By default the model's own, or one trained on the text. An unrelated one replaces the model's."
    )
    tokenizer_type: str | None = option(
        None,
        f"The kind to train: {', '.join(TOKENIZER_TYPES)}. By default it suits the text, or is the model's own.",
    )
    vocab_size: int | None = option(
        None, "The size of a new vocabulary; by default it follows size. Alone, it trims a pretrained model's own."
    )
    do_lower_case: bool | None = option(
        None, "Whether a new tokenizer lowercases. By default wordpiece and unigram do."
    )
    strip_accents: bool | None = option(
        None, "Whether a new tokenizer drops accents and vowel marks. By default it does not."
    )
    kmer_size: int | None = option(None, "Letters per token, for kmer. By default it follows vocab_size.")

    def __post_init__(self) -> None:
        check_choice("tokenizer_type", self.tokenizer_type, TOKENIZER_TYPES)
        check_at_least(self, vocab_size=SMALLEST_VOCABULARY, kmer_size=1)
        if self.kmer_size and self.tokenizer_type != "kmer":
            raise UsageError("kmer_size needs tokenizer_type kmer")
        self._refuse_with("tokenizer_name", *NEW_TOKENIZER_OPTIONS)

    @property
    def tokenizer_kind(self) -> str:
        return self.tokenizer_type or TOKENIZER_TYPES[0]

    @property
    def lower_case(self) -> bool:
        return self.tokenizer_kind in ("wordpiece", "unigram") if self.do_lower_case is None else self.do_lower_case

    def _refuse_with(self, deciding: str, *excluded: str) -> None:
        for name in excluded:
            if getattr(self, deciding) and getattr(self, name) is not None:
                raise UsageError(f"{name} cannot be set along with {deciding}, which settles it")


@dataclass(frozen=True)
class TokenizerOutput:
    output_dir: str | None = option(None, "Save the tokenizer here, for tokenizer_name of a run.")


@dataclass(frozen=True)
class ModelOptions(TokenizerOptions):
    objective: str = option(OBJECTIVES[0], f"One of {', '.join(OBJECTIVES)}.")
    model_name_or_path: str | None = option(
        None, "Continue from this pretrained model. By default a new one is trained."
    )
    size: str | None = option(None, f"A new model's size: {', '.join(SIZES)}. By default tiny.")
    num_layers: int | None = option(
        None, "A new model's depth, which by default follows size. A pretrained model keeps its first layers."
    )
    context_length: int | None = option(
        None, "Learn sequences of this length, in the last part of a new model's run or all of a pretrained one's."
    )
    dropout: float | None = option(
        None, "By default 0, or 0.1 beyond eight epochs. A pretrained model gets its own back after the run."
    )
    freeze_encoder_steps: int | None = option(
        None, "For this many steps, train only a pretrained model's head, and its embeddings if some are new."
    )
    model_type: str | None = option(None, "A new model's architecture, such as bert. By default modernbert.")
    init: str | None = option(
        None, f"A new model's initialization: {', '.join(INITS)}. By default the first that fits."
    )
    config_name: str | None = option(None, "A config to build a new model from, instead of size and model_type.")
    config_overrides: str | None = option(None, "Changes to the config, such as hidden_size=192,num_attention_heads=3.")
    add_tokens: str | None = option(
        None, "Words to add to a pretrained vocabulary: a number, or a file with one per line."
    )
    use_fast_tokenizer: bool = option(True, "Passed to AutoTokenizer as use_fast.")
    model_revision: str = option("main", "A branch, tag or commit on the Hub.")
    token: str | None = option(None, "For private Hub repositories.")
    trust_remote_code: bool = option(False, "Must stay false: no code from a model directory is run.")
    dtype: str = option("float32", "The type of the weights: float32, bfloat16, float16 or auto.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("size", self.size, SIZES)
        check_choice("init", self.init, INITS)
        check_choice("dtype", self.dtype, ("float32", "bfloat16", "float16", "auto"))
        check_at_least(self, num_layers=1, context_length=2)
        _check_dropout(self.dropout)
        if self.trust_remote_code:
            raise UsageError("trust_remote_code is not supported; load that model in Python and use PCGMLMTrainer")
        if self.add_tokens is not None and not self.model_name_or_path:
            raise UsageError("add_tokens needs model_name_or_path; a new model gets a tokenizer made for its text")
        if self.add_tokens is not None and not (str(self.add_tokens).isdecimal() or os.path.isfile(self.add_tokens)):
            raise UsageError(f"add_tokens takes a number or a file, and {self.add_tokens} is neither")
        self._refuse_with("model_name_or_path", "size", "model_type", "init", "config_name")
        self._refuse_with("config_name", "size", "num_layers", "dropout", "model_type")
        check_at_least(self, freeze_encoder_steps=0)
        if not self.model_name_or_path:
            if self.freeze_encoder_steps:
                raise UsageError("freeze_encoder_steps protects pretrained weights, so it needs model_name_or_path")
            return
        for name in ("do_lower_case", "strip_accents"):
            if getattr(self, name) is not None and not self.tokenizer_type:
                raise UsageError(f"{name} is for a new tokenizer; add --tokenizer_type to replace the model's own")
        if self.add_tokens is not None and (self.vocab_size or self.tokenizer_type):
            raise UsageError("add_tokens extends the model's vocabulary; drop it, or vocab_size and tokenizer_type")
        if self.reshapes or self.freeze_encoder_steps:
            self.check_can_reshape()

    def check_can_reshape(self) -> None:
        if self.objective != "mlm":
            raise UsageError(
                f"with the objective {self.objective}, a pretrained model keeps its vocabulary and trains all layers"
            )

    @property
    def preset(self) -> Size:
        size = SIZES[self.size or "tiny"]
        return replace(size, layers=self.num_layers or size.layers)

    @property
    def tokenizer_source(self) -> str | None:
        """Where the run's tokenizer is stored; None if the run makes it from the text."""
        return None if self.vocab_size or self.tokenizer_type else self.tokenizer_name or self.model_name_or_path

    @property
    def reshapes(self) -> bool:
        """Do these options by themselves change a pretrained model's vocabulary or depth?"""
        return bool(self.model_name_or_path and (self.vocab_size or self.tokenizer_type or self.num_layers))

    @property
    def trims(self) -> bool:
        return bool(self.model_name_or_path and self.vocab_size and not self.tokenizer_type)

    @property
    def adds_words(self) -> bool:
        return bool(self.add_tokens or self.tokenizer_name)

    @property
    def source(self) -> str:
        """The pretrained model of a run that has one. From Python it may be an object in memory."""
        assert self.model_name_or_path
        return self.model_name_or_path

    @property
    def config_source(self) -> str | None:
        return self.model_name_or_path or self.config_name


@dataclass(frozen=True)
class MaskingOptions:
    """None leaves the collator's default."""

    mlm_probability: float | None = option(
        None, "The mask rate: the share of tokens to predict. By default 0.3 in train, else 0.15."
    )
    final_mlm_probability: float | None = option(None, "Move the mask rate linearly to this one during training.")
    eval_mlm_probability: float | None = option(None, "The mask rate in evaluation. By default 0.15 in train.")
    mask_replace_prob: float | None = option(None, "The share of selected tokens replaced by [MASK]. By default 0.8.")
    random_replace_prob: float | None = option(
        None, "The share replaced by a random token. By default 0.1, or what is left."
    )
    random_from: str | None = option(
        None, "Draw random replacements from 'all' tokens (the default), or 'regular' ones only."
    )
    whole_word_mask: bool | None = option(None, "Mask whole words.")
    span_mask: bool | None = option(None, "Mask spans of 1 to 10 words, as SpanBERT does.")
    exact_count: bool | None = option(None, "Mask a fixed number of tokens per sequence, as the original BERT did.")
    max_predictions: int | None = option(None, "Mask at most this many tokens per sequence.")
    static: bool | None = option(None, "Use the same masks in every epoch.")
    noise_density: float | None = option(None, "For t5: the share of tokens to remove. By default 0.15.")
    mean_noise_span_length: float | None = option(None, "For t5: the mean length of a span. By default 3.")


@dataclass(frozen=True)
class InputOptions:
    text_pair_column: str | None = option(None, "A second text, for tasks on pairs.")
    max_seq_length: int | None = option(None, "A longer text is read in chunks. By default it follows the model.")
    truncate: bool = option(False, "Read only the start of a longer text, and count those.")

    def __post_init__(self) -> None:
        check_at_least(self, max_seq_length=4)


@dataclass(frozen=True)
class LabelledOptions(InputOptions):
    label_column: list[str] | None = option(
        None, "The column of the labels, or a column of 0 and 1 for each label. Found where it has a usual name."
    )
    merge_labels: bool | None = option(None, "Whether labels that differ only in case or spaces are one label.")

    def columns(self, read: ReadOptions) -> tuple[str | None, str | None, list[str]]:
        return read.text_column, self.text_pair_column, list(map(str, listed(self.label_column or [])))


@dataclass(frozen=True)
class FinetuneOptions(LabelledOptions):
    problem_type: str | None = option(None, f"One of {', '.join(TASKS)}. By default it is told from the labels.")
    test_file: list[str] | None = option(None, "Labelled data to score the finished model on, once.")
    max_train_samples: int | None = option(None, "Train on this many of the training examples, drawn by the seed.")
    dropout: float | None = option(None, "The encoder's dropout. By default 0.1, or the model's own if it has one.")
    token_dropout: float | None = option(
        None, "The share of input tokens that training masks. By default 0.15 for a tagger with 1,000 examples."
    )
    class_balance: float | None = option(
        None,
        "How far training favours rare labels, from 0 to 1 (as if all were equally common). By default 0.5.",
    )
    standardize_labels: bool | None = option(None, "Learn a regression's labels standardized, as is the default.")
    early_stopping_patience: int | None = option(
        None, "Stop after this many evaluations without a better model. By default 4, unless you set the run's length."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_dropout(self.dropout)
        _check_dropout(self.token_dropout, "token_dropout")
        check_at_least(self, max_train_samples=1, early_stopping_patience=1)
        if not 0 <= (self.class_balance or 0) <= 1:
            raise UsageError(f"class_balance must be 0 to 1, got {self.class_balance}")
        check_choice("problem_type", self.problem_type, TASKS)


@dataclass(frozen=True)
class DistillOptions:
    unlabelled_file: list[str] | None = option(None, "Text like that which the model will meet: files, folders, globs.")
    unlabelled_column: str | None = option(None, "The column that holds that text. Found where only one fits.")
    unlabelled_encoding: str | None = option(None, "That text's encoding, if it is not that of the labelled files.")
    budget: str = option("30m", "The time for all of it: pretraining, labelling and learning.")
    student: str | None = option(None, "A pretrained model to teach. By default one is pretrained on the text.")
    size: str | None = option(None, "A new student's size. By default tiny; mini for an embedder, or if time allows.")
    num_layers: int | None = option(None, "A new student's depth. By default 4, 1 for an embedder, or size's.")
    cache_dir: str | None = option(None, "Where the teacher's labels and the tokenized text are kept.")

    def __post_init__(self) -> None:
        seconds_in(self.budget)
        check_choice("size", self.size, SIZES)
        check_at_least(self, num_layers=1)
        if self.unlabelled_file is None:
            raise UsageError("distill needs text for the teacher to label; give it with --unlabelled_file")
        if self.student and (self.size or self.num_layers):
            raise UsageError("size and num_layers are for a new student; drop them, or student")


@dataclass(frozen=True)
class InferenceOptions(InputOptions):
    batch_size: int = option(32, "Sequences per batch; the result does not depend on it.")

    def predictor_options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "max_seq_length": self.max_seq_length, "truncate": self.truncate}


@dataclass(frozen=True)
class ClassifyOptions(InferenceOptions, LabelledOptions):
    """The options of `eval` on a classifier."""


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    all_scores: bool = option(False, "Add every label's score to each answer of a classifier.")


@dataclass(frozen=True)
class EvalOptions:
    seed: int = option(42, "The seed of the masks.")
    batch_size: int = option(16, "Sequences per batch; the result does not depend on it.")
    baseline: str | None = option(None, "Another masked LM to score on the same masked positions.")

    def __post_init__(self) -> None:
        check_at_least(self, batch_size=1)


@dataclass(frozen=True)
class PreviewOptions:
    seed: int = option(42, "The seed of the masks.")
    epoch: int = option(0, "The epoch whose masks to show. By default 0.")
    objective: str = option(OBJECTIVES[0], "t5 shows span corruption.")
    max_seq_length: int = option(128, "A longer document continues in another sequence.")
    rows: int = option(10, "How many sequences to list. The shares are measured on all.")
    html: str | None = option(None, "Also write a self-contained page to this file.")

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_at_least(self, rows=0)


PRETRAIN_OPTIONS = (RunOptions, DataOptions, SequenceOptions, ReadOptions, ModelOptions, MaskingOptions)
FINETUNE_OPTIONS = (FinetuneOptions, RunOptions, ReadOptions)
DISTILL_OPTIONS = (DistillOptions, *FINETUNE_OPTIONS)
NOT_FOR_DISTILL = (  # the teacher settles the task, no step is chosen by a score, and the budget makes the plan
    *("problem_type", "class_balance", "standardize_labels", "early_stopping_patience", "max_train_samples"),
    *("validation_split_percentage", "load_best_model_at_end", "eval_strategy", "do_train", "dry_run"),
)
EVAL_OPTIONS = (EvalOptions, SequenceOptions, ReadOptions, MaskingOptions)
CLASSIFY_OPTIONS = (ClassifyOptions, ReadOptions)
PREDICT_OPTIONS = (PredictOptions, ReadOptions)
TOKENIZER_OPTIONS = (TokenizerOptions, TokenizerOutput, ReadOptions)
PREVIEW_OPTIONS = (PreviewOptions, MaskingOptions, ReadOptions)


PREPARE_OPTIONS = (
    *("train_file", "validation_file", "validation_split_percentage", "train_weights", "dataset_name"),
    *("dataset_config_name", "cache_dir", "overwrite_cache", "preprocessing_num_workers", "budget"),
    *("objective", "size", "model_name_or_path", "add_tokens", "use_fast_tokenizer", "model_revision", "token"),
    *(field.name for group in (SequenceOptions, ReadOptions, TokenizerOptions) for field in fields(group)),
)


def field_names(*groups: type) -> list[str]:
    return [field.name for group in groups for field in fields(group) if field.init]


def suggestion(name: str, known: Iterable[str], form: str = "{!r}") -> str:
    """A hint for a misspelt or shortened name. Sharing a word with a known name is not enough."""
    name, names = name.lstrip("-").replace("-", "_"), list(known)
    longer = [other for other in names if other.startswith(name) and len(name) >= 5]
    close = difflib.get_close_matches(name, names, 1, 0.8) or (longer if len(longer) == 1 else [])
    return f"; did you mean {form.format(close[0])}?" if close else ""


def check_known(options: Iterable[str], *groups: type, also: Iterable[str] = ()) -> None:
    known = [*field_names(*groups), *also]
    for name in options:
        if name not in known:
            raise UsageError(f"unknown option {name!r}{suggestion(name, known)}")


def build(values: Values, group: type[Group]) -> Group:
    """One group of options, from those of the values that are its fields."""
    return group(**{name: values[name] for name in field_names(group) if name in values})
