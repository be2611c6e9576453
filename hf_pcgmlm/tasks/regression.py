"""A number for each text."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from pyarrow.compute import rank_quantile
from torch import Tensor

from ..data.labelled.cells import as_number
from ..data.labelled.examples import Example
from ..data.reading.documents import ReadCounts
from .base import Sequences, SequenceTask
from .results import LabelSummary, ScoresByLabel


class Regression(SequenceTask):
    name = "regression"
    headline_metric = "pearson"
    metric_names = ("mse", "pearson", "spearman")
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

    def summed_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return (logits.view(-1) - targets.view(-1)).square().sum()

    def outcomes(self, logits: Iterable[Tensor], sequences: Sequences, names: list[str]) -> np.ndarray:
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
