"""The tasks with one output for a whole text: one label, any number of labels, or a number."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from pyarrow.compute import rank_quantile
from torch import Tensor

from ..readers.documents import ReadCounts
from ..readers.labelled.cells import as_number
from ..readers.labelled.examples import Example
from ..readers.labelled.labels import has_several_labels, split_labels
from ..readers.text_formats import FASTTEXT_PREFIX
from .base import SequenceTask, Tokenized
from .losses import BinaryCrossEntropy, Loss, SquaredError
from .scores import (
    NO_LABEL,
    LabelSummary,
    ScoresByLabel,
    f1_scores,
    label_counts,
    macro_f1,
    matched,
    why_no_better_than_chance,
)


class SingleLabelClassification(SequenceTask):
    name = "single_label_classification"
    headline_metric = "macro_f1"
    metric_names = ("accuracy", "macro_f1")

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return True

    def _accepts(self, label: str | list[str]) -> bool:
        return isinstance(label, str)

    def target(self, example: Example, ids: Mapping[str, int]) -> int:
        return ids[example.labels[0]]

    def log_priors(self, sequences: Tokenized, num_labels: int) -> Tensor:
        counts = (
            torch.tensor([sequence["labels"] for sequence in sequences]).bincount(minlength=num_labels).clamp(min=1)
        )
        return (counts / counts.max()).log()

    def outcomes(self, logits: Iterable[Tensor], sequences: Tokenized, names: list[str]) -> np.ndarray:
        pairs = zip(logits, sequences, strict=True)
        return np.array([(number, int(each.argmax()), gold["labels"]) for number, (each, gold) in enumerate(pairs)])

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        return {"accuracy": float((outcomes[:, 1] == outcomes[:, 2]).mean()), "macro_f1": macro_f1(outcomes[:, 1:])}

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        return why_no_better_than_chance(outcomes[:, 1:], names)


class MultiLabelClassification(SequenceTask):
    name = "multi_label_classification"
    headline_metric = "macro_f1"
    metric_names = ("exact_match", "accuracy", "micro_f1", "macro_f1")
    loss = BinaryCrossEntropy()
    min_labels = 1

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return has_several_labels(examples)

    def prepare_examples(self, examples: Sequence[Example], remedy: str = "") -> None:
        super().prepare_examples(examples, remedy)
        for example in examples:
            if isinstance(example.label, str):
                example.label = [name.removeprefix(FASTTEXT_PREFIX) for name in split_labels(example.label)]
        if all(set(e.label) <= {"0", "1"} and len(e.label) == len(examples[0].label) > 1 for e in examples):
            for example in examples:  # the labels are multi-hot vectors
                example.label = [str(place) for place, flag in enumerate(example.label) if flag == "1"]

    def target(self, example: Example, ids: Mapping[str, int]) -> list[int]:
        return sorted({ids[name] for name in example.labels})

    def targets(self, labels: Sequence[int], num_labels: int) -> Tensor:
        """Examples hold the ids of their labels, and only a batch has a place for every label."""
        return torch.zeros(num_labels).index_fill(0, torch.tensor([i for i in labels if i < num_labels]).long(), 1)

    def soft_targets(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def label_of(self, logits: Tensor, names: list[str]) -> list[str]:
        return list(compress(names, logits > 0))

    def log_priors(self, sequences: Tokenized, num_labels: int) -> Tensor:
        counts = torch.tensor([i for each in sequences for i in each["labels"]]).long().bincount(minlength=num_labels)
        return ((counts + 1) / (len(sequences) + 2)).logit()

    def outcomes(self, logits: Iterable[Tensor], sequences: Tokenized, names: list[str]) -> np.ndarray:
        rows = []
        for number, (each, gold) in enumerate(zip(logits, sequences, strict=True)):
            sides = ({i: i for i in ids} for ids in ((each > 0).nonzero()[:, 0].tolist(), gold["labels"]))
            rows.append(np.array([(number, *pair) for pair in matched(*sides) or [(NO_LABEL, NO_LABEL)]], np.int32))
        return np.concatenate(rows)

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        numbers, pairs = outcomes[:, 0], outcomes[:, 1:]
        exact = 1 - len(np.unique(numbers[pairs[:, 0] != pairs[:, 1]])) / len(np.unique(numbers))
        micro_f1 = f1_scores(*label_counts(pairs).sum(1))["f1"]
        return {"exact_match": exact, "accuracy": exact, "micro_f1": micro_f1, "macro_f1": macro_f1(pairs)}

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        (correct, predicted, gold), examples = label_counts(outcomes[:, 1:]), len(np.unique(outcomes[:, 0]))
        if (outcomes[:, 1] == outcomes[:, 2]).all():
            return None
        if np.isin(predicted, (0, examples)).all():
            return f"predicts {[names[i] for i in np.flatnonzero(predicted)] or 'no label'} for everything"
        chance = predicted @ gold / examples
        return (
            None
            if correct.sum() > chance
            else f"finds {correct.sum():,} true labels, and guessing would find {chance:,.0f}"
        )


class Regression(SequenceTask):
    name = "regression"
    headline_metric = "pearson"
    metric_names = ("mse", "pearson", "spearman")
    loss: Loss = SquaredError()
    min_labels = 1

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        """Return whether most labels are numbers, some with a fraction. Whole numbers are more often classes."""
        numbers = [value for example in examples if (value := as_number(example.label)) is not None]
        return 2 * len(numbers) > len(examples) and not all(value.is_integer() for value in numbers)

    def _accepts(self, label: str | list[str]) -> bool:
        return as_number(label) is not None

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return ["value"]

    def target(self, example: Example, ids: Mapping[str, int]) -> float | None:
        return as_number(example.label)

    def with_unknown_labels(self, examples: Sequence[Example], names: list[str], counts: ReadCounts) -> list[str]:
        return names

    def targets(self, labels: float, num_labels: int) -> Tensor:
        return torch.tensor(labels)

    def soft_targets(self, logits: Tensor) -> Tensor:
        return logits

    def label_of(self, logits: Tensor, names: list[str]) -> str:
        return str(float(logits))

    def outcomes(self, logits: Iterable[Tensor], sequences: Tokenized, names: list[str]) -> np.ndarray:
        pairs = zip(logits, sequences, strict=True)
        return np.array([(number, float(each), gold["labels"]) for number, (each, gold) in enumerate(pairs)])

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        """A constant has no correlation with anything, which counts as 0."""
        pairs = outcomes[:, 1:].T
        ranks = np.stack([rank_quantile(side) for side in pairs])
        pearson, spearman = (
            float(np.corrcoef(x)[0, 1]) if np.ptp(pairs, axis=1).all() else 0.0 for x in (pairs, ranks)
        )
        return {"mse": float(np.mean((pairs[0] - pairs[1]) ** 2)), "pearson": pearson, "spearman": spearman}

    def by_label(self, outcomes: np.ndarray, names: list[str]) -> ScoresByLabel:
        return {}

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        error, variance = self.metrics(outcomes)["mse"], outcomes[:, 2].var()
        if error < variance or variance == 0:
            return None
        return (
            f"has a mean squared error of {error:.3g}, no better than the {variance:.3g} of always predicting the mean"
        )

    def describe_labels(self, examples: Sequence[Example]) -> LabelSummary:
        values = np.array([as_number(example.label) for example in examples])
        return {"label_range": {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}}
