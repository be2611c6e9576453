"""How well a classifier scores, and 95% intervals for a score that varies with both the seed and the examples.

Seeds and examples are two crossed random effects. A bootstrap over both is far too narrow with three seeds, so the
intervals estimate the two variances apart, and take Student's t with Satterthwaite's degrees of freedom.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from scipy.special import stdtrit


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


_MAX_GROUPS = 200  # the jackknife leaves out one example at a time, or one of this many groups of a larger set


@dataclass(frozen=True)
class Scores:
    """One model's score with each seed, and how it moves when examples are left out."""

    by_seed: np.ndarray  # (seeds,)
    jackknife: np.ndarray  # (seeds, groups): the score without each group of examples

    @classmethod
    def of(cls, outcomes: Sequence[np.ndarray], score: Callable[[np.ndarray], float]) -> "Scores":
        """Estimate from each seed's `Task.outcomes`. `score` gives the metric of any of their rows."""
        groups = [each[:, 0] % _MAX_GROUPS for each in outcomes]
        left_out = found if len(found := np.unique(groups[0])) > 1 else ()
        jackknife = [
            [score(each[own != group]) for group in left_out] for each, own in zip(outcomes, groups, strict=True)
        ]
        return cls(np.array([score(each) for each in outcomes]), np.array(jackknife))

    def __sub__(self, other: "Scores") -> "Scores":
        """The paired difference: the same seed on the same examples."""
        return Scores(self.by_seed - other.by_seed, self.jackknife - other.jackknife)

    @property
    def mean(self) -> float:
        return float(self.by_seed.mean())

    def margin(self) -> float:
        """Return half the width of the 95% interval for the mean. With one seed, it covers the examples alone."""
        seeds, groups = self.jackknife.shape
        if groups < 2:
            return math.inf
        deviations = self.jackknife - self.jackknife.mean(1, keepdims=True)
        of_examples = (groups - 1) * np.mean(deviations.mean(0) ** 2)
        variance, uncertainty = of_examples, of_examples**2 / (groups - 1)
        if seeds > 1:
            of_seeds = self.by_seed.var(ddof=1) / seeds
            in_both = (groups - 1) * np.mean(deviations.var(0, ddof=1)) / seeds  # the interaction, not to count twice
            variance += max(0.0, of_seeds - in_both)
            uncertainty += of_seeds**2 / (seeds - 1)
        if not uncertainty:
            return 0.0
        degrees_of_freedom = max(variance**2 / uncertainty, min(seeds, groups) - 1, 1)
        return float(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance))

    def interval(self, lowest: float, highest: float) -> list[float]:
        """Return [low, high], within the range that the metric can take."""
        margin = self.margin()
        return [max(lowest, self.mean - margin), min(highest, self.mean + margin)]


def lowest_score(metric: str) -> float:
    return -1.0 if metric in ("pearson", "spearman") else 0.0
