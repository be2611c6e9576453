"""The intervals of `compare`, against textbook cases and against simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from hf_pcgmlm.tasks.scores import Scores


def scores_of(statistics, score):
    """Put each example's number in front of its row, as a task's outcomes have it."""
    return Scores.of([np.column_stack([range(len(x)), x]) for x in statistics], lambda rows: score(rows[:, 1:]))


def mean(statistics):
    return statistics.mean()


def f1(statistics):
    right, predicted, gold = statistics.sum(0)
    return 2 * right / (predicted + gold)


def test_one_seed_gives_students_interval_over_the_examples():
    values = np.random.default_rng(0).normal(size=40)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert scores_of([values], mean).interval(-9, 9) == pytest.approx(expected)


def test_examples_that_all_agree_give_students_interval_over_the_seeds():
    by_seed = [0.61, 0.64, 0.70]
    scores = scores_of([np.full(20, score) for score in by_seed], mean)
    assert scores.interval(0, 1) == pytest.approx(stats.ttest_1samp(by_seed, 0).confidence_interval())


def test_a_difference_is_paired_by_example():
    rng = np.random.default_rng(0)
    first = rng.normal(size=50)
    second = first + rng.normal(0.1, 0.05, 50)
    difference = scores_of([second], mean) - scores_of([first], mean)
    assert difference.interval(-9, 9) == pytest.approx(stats.ttest_rel(second, first).confidence_interval())


def test_a_large_set_is_left_out_in_groups_and_gives_nearly_the_same_interval():
    values = np.random.default_rng(0).normal(size=5003)
    assert scores_of([values], mean).margin() == pytest.approx(1.96 * stats.sem(values), rel=0.15)


def test_an_interval_stays_within_the_metrics_range_and_one_example_decides_nothing():
    assert scores_of([np.array([1.0] * 9 + [0.0])], mean).interval(0, 1)[1] == 1
    assert scores_of([np.ones(1)] * 3, mean).interval(0, 1) == [0, 1]


def simulated(rng, skill, difficulty, seed_deviation, seeds):
    """(seeds, examples) of right and wrong answers, from a probit model with an effect of the seed and the example."""
    noise = rng.normal(0, 0.5, (seeds, len(difficulty)))
    return (skill + rng.normal(0, seed_deviation, (seeds, 1)) - difficulty + noise > 0).astype(float)


def true_accuracy(skill, seed_deviation):
    return stats.norm.cdf(skill / np.sqrt(1 + 0.5**2 + seed_deviation**2))


def coverage(seed_deviation, seeds=3, examples=200, repeats=2000):
    """How often the intervals hold the truth: of an accuracy, and of a difference between two models."""
    rng, hits = np.random.default_rng(0), []
    truth = true_accuracy(0.6, seed_deviation)
    gap = true_accuracy(0.9, seed_deviation) - truth
    for _ in range(repeats):
        difficulty = rng.normal(size=examples)
        answers = [simulated(rng, skill, difficulty, seed_deviation, seeds) for skill in (0.6, 0.9)]
        first, second = (Scores(x.mean(1), (x.sum(1, keepdims=True) - x) / (examples - 1)) for x in answers)
        difference = second - first
        hits.append((abs(first.mean - truth) <= first.margin(), abs(difference.mean - gap) <= difference.margin()))
    return np.mean(hits, 0)


@pytest.mark.slow
def test_the_intervals_cover_a_known_accuracy_and_difference_about_95_times_in_100():
    """Three seeds cannot tell how much seeds matter, so coverage is high where they do not, and low where they do."""
    shares = np.array([coverage(seed_deviation) for seed_deviation in (0, 0.1, 0.3)])
    assert 0.94 < shares.mean() < 0.96 and shares.min() > 0.91 and shares.max() < 0.99


def f1_coverage(examples=40, repeats=300):
    """Sentences with several entities each, which are found together or missed together, and some false alarms."""
    rng, hits = np.random.default_rng(0), 0
    recall = true_accuracy(0.6, 0.1)
    truth = 2 * 2 * recall / (2 * recall + 0.4 + 2)
    for _ in range(repeats):
        gold = rng.poisson(2, examples)
        found = gold * simulated(rng, 0.6, rng.normal(size=examples), 0.1, 3)
        scores = scores_of([np.stack([x, x + rng.poisson(0.4, examples), gold], 1) for x in found], f1)
        hits += abs(scores.mean - truth) <= scores.margin()
    return hits / repeats


def test_the_interval_covers_a_known_entity_f1_about_95_times_in_100():
    assert 0.92 <= f1_coverage() <= 0.985
