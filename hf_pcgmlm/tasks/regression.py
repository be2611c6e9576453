"""A number for each text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.labelled import Example, as_number
from .base import ExampleEncoder, Table, Task


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[group]


class Regression(Task):
    name = "regression"
    fewest_labels = 1

    def claims(self, examples: Sequence[Example]) -> bool:
        """Whole numbers are more often classes."""
        numbers = [value for example in examples if (value := as_number(example.label)) is not None]
        return 2 * len(numbers) > len(examples) and not all(value.is_integer() for value in numbers)

    def _suits(self, label: str | list[str]) -> bool:
        return as_number(label) is not None

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return ["value"]

    def keeps_head(self, names: list[str], stored: list[str]) -> bool:
        return True

    def _target(self, example: Example, maker: ExampleEncoder) -> Any:
        return as_number(example.label)

    def decide(self, logits: Any) -> Any:
        return logits[:, 0]

    def measure(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        error = {"mse": float(np.mean((predictions - labels) ** 2))}
        if predictions.std() > 0 and labels.std() > 0:
            error["pearson"] = float(np.corrcoef(predictions, labels)[0, 1])
            error["spearman"] = float(np.corrcoef(_ranks(predictions), _ranks(labels))[0, 1])
        return error

    def report(
        self, predictions: np.ndarray, labels: np.ndarray, rows: Any, names: list[str]
    ) -> tuple[dict[str, float], Table]:
        return self.measure(predictions, labels), {}

    def _answer(self, logits: Any, names: list[str]) -> dict[str, Any]:
        return {"score": None if logits is None else float(logits[0])}


TASK = Regression()
