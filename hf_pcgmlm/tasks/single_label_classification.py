"""One label for each text."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..data.labelled import Example
from .base import ExampleEncoder, Sequences, SequenceTask
from .results import Prediction, Scores, class_scores, why_no_better_than_majority


class SingleLabelClassification(SequenceTask):
    name = "single_label_classification"
    headline_metric = "accuracy"

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return True

    def _accepts(self, label: str | list[str]) -> bool:
        return isinstance(label, str)

    def _target(self, example: Example, encoder: ExampleEncoder) -> int:
        return encoder.label_ids(example)[0]

    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        return class_scores(predictions, labels, names)

    def statistics(
        self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
    ) -> np.ndarray:
        return np.column_stack([predictions == labels, np.ones(len(labels))])

    def why_no_better_than_constant(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
        return why_no_better_than_majority(predictions, labels, names)

    def _prediction(self, logits: Tensor | None, names: list[str]) -> Prediction:
        if logits is None:
            return {"label": None, "score": None}
        return {"label": names[int(logits.argmax())], "score": float(logits.softmax(-1).max())}
