"""What a classifier predicts, and how well it scores."""

from typing import TypedDict

import numpy as np


class ScoredLabel(TypedDict):
    label: str
    score: float


class Entity(ScoredLabel):
    text: str
    start: int
    end: int


class Prediction(TypedDict, total=False):
    """The answer for one record. Which keys it has depends on the task."""

    label: str | None
    score: float | None
    labels: list[ScoredLabel]
    entities: list[Entity]


ScoresByLabel = dict[str, dict[str, float]]  # the precision, recall, F1 and support of each label
Scores = tuple[dict[str, float], ScoresByLabel]  # the overall metrics, and those of each label


def f1_scores(correct: float, predicted: float, gold: float) -> dict[str, float]:
    precision, recall = float(correct / max(predicted, 1)), float(correct / max(gold, 1))
    f1 = float(2 * correct / max(predicted + gold, 1))
    return {"precision": precision, "recall": recall, "f1": f1, "support": int(gold)}


def scores_by_label(predicted: np.ndarray, gold: np.ndarray, names: list[str]) -> ScoresByLabel:
    """Score each label that occurs in one of two boolean arrays of shape (examples, labels)."""
    counts = zip(names, (predicted & gold).sum(0), predicted.sum(0), gold.sum(0), strict=True)
    return {name: f1_scores(*count) for name, *count in counts if any(count)}


def class_scores(predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> Scores:
    """Accuracy and macro F1, from one predicted and one true label id for each item."""
    classes = np.arange(len(names))
    by_label = scores_by_label(predictions[:, None] == classes, labels[:, None] == classes, names)
    macro_f1 = float(np.mean([scores["f1"] for scores in by_label.values()]))
    return {"accuracy": float((predictions == labels).mean()), "macro_f1": macro_f1}, by_label
