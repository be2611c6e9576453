"""The interface of a fine-tuning task, and what the tasks that classify a whole text share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from pcgmlm_runtime.encoding import TRUNCATED, encode_texts, groups_of

from ..data.chunks import as_dicts
from ..data.tokenizing.encoder import TextEncoder
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..readers.documents import ReadCounts
from ..readers.labelled.cells import as_number
from ..readers.labelled.examples import Example, naming_lines
from .losses import LABELS, SOFT_TARGETS, CrossEntropy, Loss
from .scores import LabelSummary, Scores, ScoresByLabel, lowest_score, scores_by_label

Tokenized = Sequence[Mapping[str, list[int]]]  # tokenized examples


@dataclass
class ExampleEncoder:
    """Turns the texts of examples into token ids, and their labels into label ids."""

    names: list[str]  # of the labels, in the order of their ids
    tokenizer: Tokenizer
    max_length: int
    truncate: bool
    skipped: Counter[str]

    def __post_init__(self) -> None:
        self.label_ids = {name: i for i, name in enumerate(self.names)}
        self.text_encoder = TextEncoder(self.tokenizer)

    def tokenize(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Encode texts or pairs, as the runtime does for prediction."""
        inputs, sequences = [example.as_input() for example in examples], []
        for group in groups_of(inputs):
            with naming_lines(examples[group]):
                encoded = encode_texts(inputs[group], self.text_encoder, self.max_length, self.truncate)
            self.skipped[TRUNCATED] += encoded.truncated
            sequences += as_dicts(encoded, self.tokenizer.model_input_names)
        return sequences


class Task(ABC):
    """Everything that differs between tasks: the model's head, the labels, the loss and the metrics."""

    name: str
    headline_metric: str  # it chooses the best step and ranks models. Higher is better, and no constant answer wins it
    metric_names: tuple[str, ...]
    pipeline = "text-classification"  # the Hub's tag for the trained model
    model_class = AutoModelForSequenceClassification
    loss: Loss = CrossEntropy()
    min_labels = 2
    is_tagger = False

    @abstractmethod
    def matches_examples(self, examples: Sequence[Example]) -> bool:
        """Whether the labels suggest this task, when the user names none."""

    @abstractmethod
    def prepare_examples(self, examples: Sequence[Example], remedy: str = "see --problem_type") -> None:
        """Refuse an example that does not suit the task, and convert the labels in place to the form that it reads."""

    @abstractmethod
    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder, to_train: bool = False) -> list[dict]:
        """Return the model's inputs and `labels` for each example. For training, a tagger's are cut into several."""

    @abstractmethod
    def encode_unlabelled(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict]:
        """Return the model's inputs for each example. A tagger's `labels` number the words, at their first tokens."""

    @abstractmethod
    def outcomes(self, logits: Iterable[Tensor], sequences: Tokenized, names: list[str]) -> np.ndarray:
        """Compare each sequence's logits with its labels.

        Returns:
            A row for each item that is scored: its example's number first, and last its predicted and its true value.
            `metrics` takes the rows of any choice of examples, which is how intervals are estimated.
        """

    @abstractmethod
    def metrics(self, outcomes: np.ndarray) -> dict[str, float]: ...

    @abstractmethod
    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        """Say how the model fails to beat guessing, in words that follow "the model", or return None."""

    def learning_warnings(self, outcomes: np.ndarray, names: list[str]) -> list[str]:
        how = self.why_not_learnt(outcomes, names)
        return [f"the model {how}; give it more examples, or try another --learning_rate"] if how else []

    def by_label(self, outcomes: np.ndarray, names: list[str]) -> ScoresByLabel:
        return scores_by_label(outcomes[:, -2:], names)

    def target(self, example: Example, ids: Mapping[str, int]) -> Any:
        """Return an example's label as its sequence holds it. `ids` numbers the labels."""
        return [ids[name] for name in example.labels]

    def targets(self, labels: Any, num_labels: int) -> Tensor:
        """Return one sequence's `labels` as the loss takes them. A label that the model lacks has no loss."""
        return (ids := torch.tensor(labels)).masked_fill(ids >= num_labels, IGNORE)

    def soft_targets(self, logits: Tensor) -> Tensor:
        """Return what a student should learn from a teacher's logits for a text, or for each of its words."""
        return logits.softmax(-1)

    def label_of(self, logits: Tensor, names: list[str]) -> str | list[str]:
        """Return the label that such logits choose, in the form that an example has it."""
        return names[int(logits.argmax())]

    def log_priors(self, sequences: Tokenized, num_labels: int) -> Tensor | None:
        """Return the logits of a model that knows only how rare each label is, or None if that is not to be offset."""
        return None

    def for_model(self, config: PreTrainedConfig) -> "Task":
        """Return this task as the model with this config does it."""
        return self

    def align(self, examples: Sequence[Example], names: list[str]) -> list[str]:
        """Rewrite the labels in place to suit a model's `names`. Returns those, and any more of the same kind."""
        return names

    def prepare_for_model(self, examples: Sequence[Example], names: list[str]) -> None:
        """Convert the labels in place to those of a trained model, and refuse data that has none of its `names`."""
        self.prepare_examples(
            examples, 'if the model was trained for another task, set "problem_type" in its config.json'
        )
        self.align(examples, names)
        has_unknown = len(self.with_unknown_labels(examples, names, ReadCounts())) > len(names)
        if has_unknown and not any(set(example.labels) & set(names) for example in examples):
            raise UsageError(f"{examples[0].where}: the model knows none of these labels; its own are {names[:100]}")

    def with_unknown_labels(self, examples: Sequence[Example], names: list[str], counts: ReadCounts) -> list[str]:
        """Append the labels that a model lacks to its `names`, and count them. Each is then scored as a miss."""
        known = set(names)
        for example in examples:
            if unknown := set(example.mentioned_labels) - known:
                counts.note("examples have a label that the model lacks, which is scored as a miss", example.where)
                names = names + sorted(unknown.difference(names))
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
        names = {name for example in examples for name in example.mentioned_labels}
        return sorted(names, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))


class SequenceTask(Task):
    """A task with one output for a whole text, or for a pair of texts."""

    def _accepts(self, label: str | list[str]) -> bool:
        return True

    def prepare_examples(self, examples: Sequence[Example], remedy: str = "see --problem_type") -> None:
        for example in examples:
            if isinstance(example.text, list):
                raise UsageError(f"{example.where}: {self.name} needs a text")
            if not self._accepts(example.label):
                raise UsageError(f"{example.where}: {example.label!r} is no label for {self.name}; {remedy}")

    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder, to_train: bool = False) -> list[dict]:
        sequences = zip(encoder.tokenize(examples), examples, strict=True)
        encoded = [{**sequence, LABELS: self.target(example, encoder.label_ids)} for sequence, example in sequences]
        if to_train and any(example.probabilities for example in examples):
            for sequence, example in zip(encoded, examples, strict=True):
                given = example.probabilities if isinstance(example.probabilities, dict) else {}
                given = given or dict.fromkeys(example.labels, 1.0)
                sequence[SOFT_TARGETS] = [given.get(name, 0.0) for name in encoder.names]
        return encoded

    def encode_unlabelled(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict]:
        return encoder.tokenize(examples)


def headline_interval(task: Task, outcomes: np.ndarray) -> list[float]:
    """Return the 95% interval of one model's headline metric.

    The jackknife sees no variance in a small set without a mistake, so the rule of three bounds the margin from below.
    """
    scores = Scores.of([outcomes], lambda some: task.metrics(some)[task.headline_metric])
    margin = max(scores.margin(), 3 / len(np.unique(outcomes[:, 0])))
    return [max(lowest_score(task.headline_metric), scores.mean - margin), min(1.0, scores.mean + margin)]
