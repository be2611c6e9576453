"""A number for each text."""

from collections.abc import Sequence

import numpy as np
from pyarrow.compute import rank_quantile
from torch import Tensor

from ..data.labelled import Example, as_number
from .base import ExampleEncoder, Sequences, SequenceTask
from .results import Prediction, Scores


class Regression(SequenceTask):
    name = "regression"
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
            metrics["pearson"] = float(np.corrcoef(predictions, labels)[0, 1])
            metrics["spearman"] = float(np.corrcoef(rank_quantile(predictions), rank_quantile(labels))[0, 1])
        return metrics, {}

    def _prediction(self, logits: Tensor | None, names: list[str]) -> Prediction:
        return {"score": None if logits is None else float(logits[0])}
