"""95% intervals for a mean score, or a difference of two, that varies with both the seed and the examples.

Seeds and examples are two crossed random effects. A bootstrap over both is far too narrow with three seeds, so this
module estimates the two variances apart, and takes Student's t with Satterthwaite's degrees of freedom.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from .base import Task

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


def headline_interval(task: Task, outcomes: np.ndarray) -> list[float]:
    """Return the 95% interval of one model's headline metric.

    The jackknife sees no variance in a small set without a mistake, so the rule of three bounds the margin from below.
    """
    scores = Scores.of([outcomes], lambda some: task.metrics(some)[task.headline_metric])
    margin = max(scores.margin(), 3 / len(np.unique(outcomes[:, 0])))
    return [max(lowest_score(task.headline_metric), scores.mean - margin), min(1.0, scores.mean + margin)]
