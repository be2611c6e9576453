"""Any number of labels for each text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.labelled import Example
from .base import ExampleEncoder, Task


class MultiLabel(Task):
    name = "multi_label_classification"
    fewest_labels = 1

    def claims(self, examples: Sequence[Example]) -> bool:
        return any(isinstance(example.label, list) for example in examples)

    def _suits(self, label: str | list[str]) -> bool:
        return True

    def settle(self, examples: Sequence[Example]) -> None:
        super().settle(examples)
        for example in examples:
            if isinstance(example.label, str):
                example.label = [name.strip() for name in re.split("[,;|]", example.label) if name.strip()]
        if all(set(e.label) <= {"0", "1"} and len(e.label) == len(examples[0].label) > 1 for e in examples):
            for example in examples:  # one flag for each class
                example.label = [str(place) for place, flag in enumerate(example.label) if flag == "1"]

    def _target(self, example: Example, maker: ExampleEncoder) -> Any:
        given = maker.label_ids(example)
        return [float(i in given) for i in range(len(maker.ids))]

    def decide(self, logits: Any) -> Any:
        return (logits > 0).long()

    def measure(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        f1 = 2 * (predictions * labels).sum() / max(1, predictions.sum() + labels.sum())
        exact = float((predictions == labels).all(1).mean())
        return {"exact_match": exact, "accuracy": exact, "micro_f1": float(f1)}

    def _flags(self, values: np.ndarray, count: int) -> np.ndarray:
        return values > 0

    def _answer(self, logits: Any, names: list[str]) -> dict[str, Any]:
        scores = {} if logits is None else dict(zip(names, logits.sigmoid().tolist(), strict=True))
        return {"labels": [{"label": name, "score": score} for name, score in scores.items() if score > 0.5]}


TASK = MultiLabel()
