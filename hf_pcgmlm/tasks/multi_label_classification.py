"""Any number of labels for each text."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..data.labelled import Example
from ..data.labelled.exports import FASTTEXT_PREFIX
from ..data.labelled.labels import has_joined_labels, split_labels
from .base import ExampleEncoder, Sequences, SequenceTask
from .results import Prediction, Scores, f1_scores, scores_by_label


class MultiLabelClassification(SequenceTask):
    name = "multi_label_classification"
    headline_metric = "micro_f1"
    min_labels = 1

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return any(isinstance(example.label, list) for example in examples) or has_joined_labels(examples)

    def prepare_examples(self, examples: Sequence[Example]) -> None:
        super().prepare_examples(examples)
        for example in examples:
            if isinstance(example.label, str):
                example.label = [name.removeprefix(FASTTEXT_PREFIX) for name in split_labels(example.label)]
        if all(set(e.label) <= {"0", "1"} and len(e.label) == len(examples[0].label) > 1 for e in examples):
            for example in examples:  # the labels are multi-hot vectors
                example.label = [str(place) for place, flag in enumerate(example.label) if flag == "1"]

    def _target(self, example: Example, encoder: ExampleEncoder) -> list[float]:
        given = encoder.label_ids(example)
        return [float(i in given) for i in range(len(encoder.names))]

    def decode(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        exact = float((predictions == labels).all(1).mean())
        f1 = f1_scores((predictions * labels).sum(), predictions.sum(), labels.sum())["f1"]
        by_label = scores_by_label(predictions > 0, labels > 0, names)
        return {"exact_match": exact, "accuracy": exact, "micro_f1": f1}, by_label

    def statistics(
        self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
    ) -> np.ndarray:
        return np.column_stack([(predictions * labels).sum(1), predictions.sum(1), labels.sum(1)])

    def why_no_better_than_constant(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
        if (predictions == labels).all():
            return None
        if (predictions == predictions[0]).all():
            return f"predicts {[names[i] for i in np.flatnonzero(predictions[0])] or 'no label'} for everything"
        f1 = f1_scores((predictions * labels).sum(), predictions.sum(), labels.sum())["f1"]
        majority = f1_scores(labels.sum(0).max(), len(labels), labels.sum())["f1"]
        if f1 > majority:
            return None
        return f"has a micro F1 of {f1:.3f}, no better than the {majority:.3f} of the most frequent label alone"

    def _prediction(self, logits: Tensor | None, names: list[str]) -> Prediction:
        scores = {} if logits is None else dict(zip(names, logits.sigmoid().tolist(), strict=True))
        return {"labels": [{"label": name, "score": score} for name, score in scores.items() if score > 0.5]}
