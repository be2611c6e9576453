"""The interface of a fine-tuning task, and what the tasks that classify a whole text share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, PreTrainedConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from ..data.corpus.packing import passages
from ..data.labelled import Example
from ..data.labelled.cells import as_number
from ..data.labelled.words import WordSplitter
from ..data.tokenizing.encoder import TextEncoder
from ..errors import UsageError
from .results import LabelSummary, Prediction, Scores

_LONG_TEXT = 1 << 17  # characters
Sequences = Sequence[Mapping[str, list[int]]]  # tokenized examples
Forward = Callable[[Sequences], Iterator[Tensor]]  # gives the logits of each sequence


def stored_labels(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[i] for i in range(config.num_labels)]


@dataclass
class ExampleEncoder:
    """Turns the texts of examples into token ids, and their labels into label ids."""

    names: list[str]  # of the labels, in the order of their ids
    tokenizer: Tokenizer
    max_length: int
    truncate: bool
    skipped: Counter[str]
    splitter: WordSplitter = field(default_factory=WordSplitter)  # of a text that a tagger predicts on

    def __post_init__(self) -> None:
        self._ids = {name: i for i, name in enumerate(self.names)}
        self.text_encoder = TextEncoder(self.tokenizer)

    def label_ids(self, example: Example) -> list[int]:
        if unknown := [name for name in example.labels if name not in self._ids]:
            raise UsageError(f"{example.where}: the label {unknown[0]!r} never occurs in the training data")
        return [self._ids[name] for name in example.labels]

    def _beginning(self, text: str) -> str:
        """Of a very long text, enough to overfill a sequence. Tokenizing all of it could take gigabytes."""
        if len(text) <= _LONG_TEXT or self.tokenizer.truncation_side == "left":
            return text
        characters, tokens = 0, 0
        for passage in passages([text]):
            characters += len(passage)
            tokens += len(self.text_encoder.encode([passage])[0])
            if tokens > 2 * self.max_length:
                break
        return text[:characters]

    def tokenize(self, example: Example) -> dict[str, Any]:
        texts = self._beginning(str(example.text)), example.pair and self._beginning(example.pair)
        sequence = self.text_encoder.model_inputs(*texts)
        if (size := len(sequence["input_ids"])) <= self.max_length:
            return sequence
        if not self.truncate:
            limit = f"the maximum sequence length is {self.max_length}"
            over = "" if texts == (example.text, example.pair) else "over "
            raise UsageError(f"{example.where}: {over}{size} tokens, where {limit}; pass --truncate to cut it")
        self.skipped["ends of long texts"] += 1
        return self.text_encoder.model_inputs(*texts, truncate_to=self.max_length)


class Task(ABC):
    """Everything that differs between tasks: the model's head, the labels, the metrics and the predictions."""

    name: str
    headline_metric: str  # the one by which models are compared; higher is better
    pipeline = "text-classification"  # the Hub's tag for the trained model
    model_class = AutoModelForSequenceClassification
    collator_class = DataCollatorWithPadding
    min_labels = 2
    splits_long_texts = False
    learning_rate_factor = 1.0  # multiplies the default learning rate

    @abstractmethod
    def matches_examples(self, examples: Sequence[Example]) -> bool:
        """Whether the labels suggest this task, when the user names none."""

    @abstractmethod
    def matches_config(self, config: PreTrainedConfig) -> bool:
        """Whether a model with this config was trained for this task."""

    @abstractmethod
    def prepare_examples(self, examples: Sequence[Example]) -> None:
        """Refuse an example that does not suit the task, and convert the labels in place to the form that it reads."""

    @abstractmethod
    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict[str, Any]]:
        """The model's inputs and `labels` for each sequence."""

    @abstractmethod
    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        """Score the decoded logits of a dataset's sequences. A tagger's two arrays are padded with -100."""

    @abstractmethod
    def statistics(
        self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
    ) -> np.ndarray:
        """A row for each example, such that `headline_score` gives the headline metric of any choice of the rows."""

    @abstractmethod
    def why_no_better_than_constant(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
        """How the model fails to beat a constant answer, to follow "the model"; None if it does beat it."""

    @abstractmethod
    def predict(self, examples: Sequence[Example], encoder: ExampleEncoder, forward: Forward) -> list[Prediction]:
        """One answer for each example, in order."""

    def learning_warnings(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> list[str]:
        how = self.why_no_better_than_constant(predictions, labels, names)
        advice = "fine-tune with a lower --learning_rate, or for more steps (--num_train_epochs)"
        return [f"the model {how}; {advice}"] if how else []

    def headline_score(self, statistics: np.ndarray) -> float:
        """Accuracy from the columns (correct, total), or F1 from (correct, predicted, gold)."""
        sums = statistics.sum(0)
        return float(2 * sums[0] / max(sums[1] + sums[-1], 1))

    def with_labels(self, names: list[str]) -> "Task":
        """This task for a model with these labels."""
        return self

    def align(self, examples: Sequence[Example], names: list[str]) -> list[str]:
        """Rewrite the labels in place to suit a model's `names`. Returns those, and any more that scoring needs."""
        return names

    def describe_labels(self, examples: Sequence[Example]) -> LabelSummary:
        """What the user is shown before training."""
        return {"label_counts": dict(Counter(name for example in examples for name in example.labels).most_common())}

    def describe_example(self, examples: Sequence[Example]) -> dict[str, object]:
        """One of the examples as it was read: the first with the most labels, up to two."""
        example = max(examples, key=lambda example: min(len(example.labels), 2))
        pair = {} if example.pair is None else {"pair": example.pair}
        return {"where": example.where, "text": example.text, **pair, "label": example.label}

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        names = {name for example in examples for name in example.labels}
        return sorted(names, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))

    def decode(self, logits: Tensor) -> Tensor:
        """Reduce logits to predictions, so that evaluation does not have to keep the logits."""
        return logits.argmax(-1)


class SequenceTask(Task):
    """A task with one output for a whole text, or for a pair of texts."""

    @abstractmethod
    def _target(self, example: Example, encoder: ExampleEncoder) -> object: ...

    @abstractmethod
    def _prediction(self, logits: Tensor | None, names: list[str]) -> Prediction:
        """`logits` is None for an empty record."""

    def _accepts(self, label: str | list[str]) -> bool:
        return True

    def matches_config(self, config: PreTrainedConfig) -> bool:
        default = "regression" if config.num_labels == 1 else "single_label_classification"
        classifies = (config.architectures or [""])[0].endswith("ForSequenceClassification")
        return classifies and (config.problem_type or default) == self.name

    def prepare_examples(self, examples: Sequence[Example]) -> None:
        for example in examples:
            if isinstance(example.text, list):
                raise UsageError(f"{example.where}: {self.name} needs a text")
            if not self._accepts(example.label):
                raise UsageError(f"{example.where}: {example.label!r} is no label for {self.name}; see --problem_type")

    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict[str, Any]]:
        return [{**encoder.tokenize(example), "labels": self._target(example, encoder)} for example in examples]

    def predict(self, examples: Sequence[Example], encoder: ExampleEncoder, forward: Forward) -> list[Prediction]:
        filled = [i for i, example in enumerate(examples) if f"{example.text}{example.pair or ''}".strip()]
        logits = dict(zip(filled, forward([encoder.tokenize(examples[i]) for i in filled]), strict=True))
        return [self._prediction(logits.get(i), encoder.names) for i in range(len(examples))]
