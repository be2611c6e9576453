"""How well a classifier scores."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np


class LabelSummary(TypedDict, total=False):
    label_counts: dict[str, int]  # of the examples with each label, or of a tagger's entities or words
    label_range: dict[str, float]  # of a regression: the minimum, the mean and the maximum
    tag_scheme: str


ScoresByLabel = dict[str, dict[str, float]]  # the precision, recall, F1 and support of each label
NO_LABEL = -1
_LEAST_KAPPA = 0.05  # Cohen's: 0 for a constant or a random answer, and 1 for a perfect one


def matched(predicted: Mapping[Any, int], gold: Mapping[Any, int]) -> list[tuple[int, int]]:
    """Pair the label ids of the items that were predicted with those of the true ones. `NO_LABEL` fills a gap."""
    return [(predicted.get(item, NO_LABEL), gold.get(item, NO_LABEL)) for item in {**predicted, **gold}]


def label_counts(pairs: np.ndarray) -> np.ndarray:
    """Count each label's correct, predicted and gold items, from (N, 2) predicted and true ids. Returns (3, labels)."""
    predicted, gold = pairs.astype(int).T
    size, sides = int(pairs.max(initial=0)) + 1, (gold[predicted == gold], predicted, gold)
    return np.stack([np.bincount(ids[ids != NO_LABEL], minlength=size) for ids in sides])


def f1_scores(correct: float, predicted: float, gold: float) -> dict[str, float]:
    precision, recall = float(correct / max(predicted, 1)), float(correct / max(gold, 1))
    f1 = float(2 * correct / max(predicted + gold, 1))
    return {"precision": precision, "recall": recall, "f1": f1, "support": int(gold)}


def macro_f1(pairs: np.ndarray) -> float:
    """Return the mean F1 of the labels that were predicted or true at least once."""
    correct, predicted, gold = label_counts(pairs)
    return float((2 * correct / np.maximum(predicted + gold, 1)).sum() / max(1, np.count_nonzero(predicted + gold)))


def scores_by_label(pairs: np.ndarray, names: Sequence[str]) -> ScoresByLabel:
    return {
        name: f1_scores(*counts) for name, counts in zip(names, label_counts(pairs).T, strict=False) if counts.any()
    }


def why_no_better_than_chance(pairs: np.ndarray, names: Sequence[str]) -> str | None:
    """Say how predicted ids fail to beat guesses in the same proportions, or return None if they do beat them."""
    correct, predicted, gold = label_counts(pairs) / len(pairs)
    accuracy, chance = correct.sum(), predicted @ gold
    if accuracy == 1 or accuracy - chance > _LEAST_KAPPA * (1 - chance):
        return None
    if predicted.max() == 1:
        return f"predicts {names[predicted.argmax()]!r} for everything"
    return f"has an accuracy of {accuracy:.1%}, hardly better than the {chance:.1%} of guessing"
