"""A number for each text."""

import math
from collections.abc import Sequence

import numpy as np
from pyarrow.compute import rank_quantile
from torch import Tensor

from ..data.labelled import Example
from ..data.labelled.cells import as_number
from .base import ExampleEncoder, Sequences, SequenceTask
from .results import LabelSummary, Prediction, Scores


class Regression(SequenceTask):
    name = "regression"
    headline_metric = "pearson"
    min_labels = 1

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        """Most labels are numbers, and some have a fraction. Whole numbers are more often classes."""
        numbers = [value for example in examples if (value := as_number(example.label)) is not None]
        return 2 * len(numbers) > len(examples) and not all(value.is_integer() for value in numbers)

    def _accepts(self, label: str | list[str]) -> bool:
        return as_number(label) is not None

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return ["value"]

    def _target(self, example: Example, encoder: ExampleEncoder) -> float | None:
        return as_number(example.label)

    def decode(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        metrics = {"mse": float(np.mean((predictions - labels) ** 2))}
        if predictions.std() > 0 and labels.std() > 0:
            metrics["pearson"] = self.headline_score(self.statistics(predictions, labels, dataset, names))
            metrics["spearman"] = float(np.corrcoef(rank_quantile(predictions), rank_quantile(labels))[0, 1])
        return metrics, {}

    def statistics(
        self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
    ) -> np.ndarray:
        return np.column_stack([predictions, labels]).astype(np.float64)

    def headline_score(self, statistics: np.ndarray) -> float:
        """NaN where the predictions or the labels are constant."""
        return float(np.corrcoef(statistics.T)[0, 1]) if np.ptp(statistics, axis=0).all() else math.nan

    def why_no_better_than_constant(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
        error, variance = np.mean((predictions - labels) ** 2), labels.var()
        if error < variance or variance == 0:
            return None
        return (
            f"has a mean squared error of {error:.3g}, no better than the {variance:.3g} of always predicting the mean"
        )

    def describe_labels(self, examples: Sequence[Example]) -> LabelSummary:
        values = np.array([as_number(example.label) for example in examples])
        return {"label_range": {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}}

    def _prediction(self, logits: Tensor | None, names: list[str]) -> Prediction:
        return {"score": None if logits is None else float(logits[0])}
