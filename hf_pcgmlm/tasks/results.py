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
    """The answer for one record. Which of these keys it has depends on the task. `predict` adds the record's fields."""

    label: str | None
    score: float | None
    labels: list[ScoredLabel]
    entities: list[Entity]


class LabelSummary(TypedDict, total=False):
    label_counts: dict[str, int]  # of the examples with each label, or of a tagger's entities or words
    label_range: dict[str, float]  # of a regression: the minimum, the mean and the maximum
    tag_scheme: str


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


def why_no_better_than_majority(predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
    """How predicted label ids fail to beat always answering the most frequent label."""
    accuracy, majority = (predictions == labels).mean(), np.bincount(labels).max() / len(labels)
    if accuracy > majority or accuracy == 1:
        return None
    if len(np.unique(predictions)) == 1:
        return f"predicts {names[predictions[0]]!r} for everything"
    return (
        f"has an accuracy of {accuracy:.1%}, no better than the {majority:.1%} of always predicting the majority class"
    )
