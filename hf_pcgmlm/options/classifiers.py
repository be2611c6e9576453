"""The options of the commands for classifiers and taggers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from .base import Options, ReadOptions, check_at_least, check_choice, check_dropout, internal, listed, option
from .defaults import SIZES, SMALLEST_VOCABULARY
from .training import LOWER_IS_BETTER, TrainingOptions

TASKS = ("single_label_classification", "regression", "multi_label_classification", "token_classification")
EXPORT_FORMATS = ("transformers", "onnx", "wheel")


@dataclass(frozen=True)
class InputOptions(Options):
    text_pair_column: str | None = option(None, "A second text, for tasks on pairs.")
    max_seq_length: int | None = option(
        None, "Tokens that are read at once; a longer text is read in chunks. By default, the model's own."
    )
    truncate: bool = option(False, "Read only the start of a text that is too long, and report how many were cut.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, max_seq_length=4)


@dataclass(frozen=True)
class LabelledOptions(InputOptions, ReadOptions):
    label_column: list[str] | None = option(
        None,
        "The column of the labels, or one column for each label. Not needed if it has a usual name, such as label.",
    )
    merge_labels: bool | None = option(None, "Whether labels that differ only in case or spaces are one label.")

    @property
    def columns(self) -> tuple[str | None, str | None, list[str]]:
        return self.text_column, self.text_pair_column, list(map(str, listed(self.label_column or [])))


@dataclass(frozen=True)
class FinetuneOptions(LabelledOptions, TrainingOptions):
    command, default_output_dir = "finetune", "finetuned"
    fixed_on_resume = (
        *TrainingOptions.fixed_on_resume,
        "class_balance",
        "standardize_labels",
        "dropout",
        "linear_probe",
    )

    budget: str | None = option(
        None, "The longest that the run may take, such as 90s or 10m. It ends sooner if it can."
    )
    problem_type: str | None = option(None, f"One of {', '.join(TASKS)}. By default it is told from the labels.")
    labels: list[str] | None = option(
        None, "The classes: their names with commas between them, or a file with a name and a description on each line."
    )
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
    linear_probe: bool | None = option(
        None, "Start a new classifier's head as a logistic regression on the frozen encoder, as is the default."
    )
    standardize_labels: bool | None = option(None, "Learn a regression's labels standardized, as is the default.")
    early_stopping_patience: int | None = option(
        None, "Stop after this many evaluations without a better model. By default 4, unless you set the run's length."
    )
    # Whether the examples are trained on just as they are read. Otherwise those that are in the test set are left out,
    # a tagger learns the tokens inside its words, and long documents get extra passages.
    examples_as_read: bool = internal(False)
    passage_lengths: Sequence[int] = internal((8, 8, 16, 16, 32, 32, 64, 128))  # of those passages, in tokens
    dense_fingerprint: bool = internal(False)  # whether several labels are hashed as a vector with a place for each
    keeps_small_split: bool = internal(False)  # whether a validation split of any size is held out
    scores_test: bool = internal(True)  # if not, the test set is only kept out of training
    show_data: bool = internal(True)  # whether to print what was understood of the data

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dropout(self.dropout)
        check_dropout(self.token_dropout, "token_dropout")
        check_at_least(self, max_train_samples=1, early_stopping_patience=1)
        if not 0 <= (self.class_balance or 0) <= 1:
            raise UsageError(f"class_balance must be 0 to 1, got {self.class_balance}")
        check_choice("problem_type", self.problem_type, TASKS)

    @property
    def asks_for_validation(self) -> bool:
        """Whether the run needs a validation split however small it is."""
        needing = ("validation_split_percentage", "do_eval", "eval_strategy", "eval_steps", "eval_on_start")
        flags = self.flags()
        is_asked = any(flags.get(name) for name in (*needing, "load_best_model_at_end", "metric_for_best_model"))
        return is_asked or self.keeps_small_split


@dataclass(frozen=True)
class DistillOptions(FinetuneOptions):
    command, default_output_dir = "distill", "distilled"

    unlabelled_file: list[str] | None = option(
        None, "Raw text for the teacher to label, of the kind that the student will meet: files, folders or globs."
    )
    unlabelled_column: str | None = option(None, "The column of unlabelled_file that holds the text, if several could.")
    unlabelled_encoding: str | None = option(
        None, "The encoding of unlabelled_file, if it differs from the other files'."
    )
    budget: str = option("30m", "The time for the whole run, such as 5m or 1h.")
    student: str | None = option(None, "A pretrained model to teach. By default a new one is made from the teacher.")
    size: str | None = option(None, "A new student's size. By default tiny, or up to mini for an embedder.")
    num_layers: int | None = option(None, "A new student's depth. By default 4, or 1 for an embedder.")
    vocab_size: int | None = option(
        None, "Give a new student a vocabulary of this size, trained on your text. It then holds that text's words."
    )
    cache_dir: str | None = option(None, "Where the teacher's labels are kept.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("size", self.size, SIZES)
        check_at_least(self, num_layers=1, vocab_size=SMALLEST_VOCABULARY)
        if self.unlabelled_file is None and self.train_file is None:
            raise UsageError("distill needs text for the teacher to label; give it with --unlabelled_file")
        if self.student and (self.size or self.num_layers or self.vocab_size):
            raise UsageError("size, num_layers and vocab_size are for a new student; drop them, or student")


NOT_FOR_DISTILL = (  # the teacher settles the task, no step is chosen by a score, and the budget makes the plan
    *("problem_type", "class_balance", "standardize_labels", "early_stopping_patience", "max_train_samples"),
    *("validation_split_percentage", "load_best_model_at_end", "eval_strategy", "do_train", "dry_run"),
    "linear_probe",
)


@dataclass(frozen=True)
class InferenceOptions(InputOptions, ReadOptions):
    batch_size: int = option(32, "Sequences per batch; the result does not depend on it.")
    precision: str | None = option(None, "float32 by default. bfloat16 is faster on a processor that has it.")

    def predictor_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("batch_size", "max_seq_length", "truncate", "precision")}


@dataclass(frozen=True)
class ClassifyOptions(InferenceOptions, LabelledOptions):
    """The options of `eval` on a classifier."""


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    all_scores: bool = option(False, "Add every label's score to each answer of a classifier.")
    prompt_name: str | None = option(None, "Which of an embedder's prompts goes before each text, such as query.")


_NOT_FOR_A_COMPARISON = {
    "seed": "it runs the seeds 0 to N-1; give N with --seeds",
    "max_train_samples": "give the numbers of examples with --train_samples",
    "resume_from_checkpoint": "the same command continues an interrupted comparison",
    "push_to_hub": "upload the folder of the best model afterwards",
    "dry_run": "`pcgmlm finetune --dry_run` shows how the data is read",
}


@dataclass(frozen=True)
class CompareOptions(Options):
    """The options of `compare`, beside those that it passes on to each fine-tuning run."""

    seeds: int = option(3, "Fine-tune each model with the seeds 0 to N-1.")
    control: bool = option(True, "Add the first model's architecture and tokenizer with freshly initialized weights.")
    learning_rate: list[str] | None = option(
        None, "One or more learning rates to try on each model. The word default stands for finetune's choice."
    )
    train_samples: list[str] | None = option(
        None, "Repeat the comparison with these numbers of training examples, such as 100 1000 all."
    )
    output_dir: str = option("comparison", "Where the report, the finished runs and the best model go.")
    overwrite_output_dir: bool = option(False, "Discard the finished runs in output_dir, and start again.")

    def __post_init__(self) -> None:
        if not isinstance(self.seeds, int) or self.seeds < 1:
            raise UsageError(f"seeds is how many seeds to run, at least 1; got {self.seeds!r}")
        self.learning_rates()
        self.sample_sizes()

    def learning_rates(self) -> list[float | None]:
        """Each one once, with None for the model's default."""
        rates: list[float | None] = []
        for value in listed(self.learning_rate) or [None]:
            try:
                rate = None if value in (None, "default") else float(str(value))
            except ValueError:
                rate = math.nan
            if rate is not None and not 0 < rate < math.inf:
                raise UsageError(f"learning_rate takes numbers above 0 and the word default, got {value!r}")
            rates.append(rate)
        return list(dict.fromkeys(rates))

    def sample_sizes(self) -> list[int | None]:
        """Each one once, the largest first, with None for all examples."""
        sizes: set[int | None] = set()
        for value in listed(self.train_samples) or [None]:
            if value not in (None, "all") and not (str(value).isdecimal() and int(str(value))):
                raise UsageError(f"train_samples takes whole numbers above 0 and the word all, got {value!r}")
            sizes.add(None if value in (None, "all") else int(str(value)))
        return sorted(sizes, key=lambda size: -(size or math.inf))


def check_run_options(options: Mapping[str, object]) -> None:
    """Refuse the options of `finetune` that make no sense for the runs of a comparison."""
    for name, remedy in _NOT_FOR_A_COMPARISON.items():
        if options.get(name) is not None and options[name] is not False:
            raise UsageError(f"compare does not take {name}: {remedy}")
    if str(metric := options.get("metric_for_best_model")).endswith(LOWER_IS_BETTER):
        raise UsageError(
            f"compare ranks by a score of which more is better, such as macro_f1 or pearson; not by {metric}"
        )
    for name in ("do_train", "do_eval"):
        if not options.get(name, True):
            raise UsageError(f"compare trains and evaluates every model; drop {name}")
