"""From finished runs to the result of a comparison: each model's best learning rate, its intervals, and the notes."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np

from ...config.defaults import FEW_EXAMPLES
from ...reports.comparison import (
    BestModel,
    Comparison,
    Estimate,
    LearningRateTrial,
    ModelResult,
    SampleSizeResult,
    conclusion,
)
from ...tasks import task_named
from ...tasks.intervals import Scores, lowest_score
from ..finetune.recipe import MIN_EXAMPLES_TO_CHOOSE
from .runs import Runner, Trial
from .store import RunRecord


def selection_mean(runner: Runner, trial: Trial) -> float:
    return fmean(record.selection_score for record in runner.finished[trial])


def _scores(runner: Runner, trial: Trial) -> Scores:
    task, metric = task_named(runner.finished[trial][0].task), runner.finished[trial][0].metric
    outcomes = [runner.store.outcomes(runner.key(trial, seed)) for seed in runner.seeds]
    return Scores.of(outcomes, lambda some: task.metrics(some)[metric])


def _at_best_rates(runner: Runner, trials: Sequence[Trial]) -> Iterator[Trial]:
    for candidate in dict.fromkeys(trial.candidate for trial in trials):
        yield max((trial for trial in trials if trial.candidate == candidate), key=partial(selection_mean, runner))


def _model_results(runner: Runner, trials: Sequence[Trial]) -> Iterator[ModelResult]:
    """Each model at its best learning rate, among the finished trials of one sample size."""
    first = None
    for best in _at_best_rates(runner, trials):
        candidate = best.candidate
        tried = [trial for trial in trials if trial.candidate == candidate]
        records, scores = runner.finished[best], _scores(runner, best)
        lowest, difference = lowest_score(records[0].metric), None
        if first is None:
            first = scores
        else:
            paired = scores - first
            difference = Estimate(mean=paired.mean, interval=paired.interval(lowest - 1, 1 - lowest))
        has_validation = records[0].validation_score is not None
        yield ModelResult(
            name=candidate.name,
            control=candidate.is_control,
            mean=scores.mean,
            interval=scores.interval(lowest, 1.0),
            scores=scores.by_seed.tolist(),
            difference=difference,
            learning_rate=records[0].learning_rate,
            learning_rates_tried=[
                LearningRateTrial(
                    learning_rate=runner.finished[trial][0].learning_rate,
                    validation_mean=selection_mean(runner, trial) if has_validation else None,
                )
                for trial in tried
            ],
            parameters=records[0].parameters,
            size_bytes=records[0].size_bytes,
            train_seconds=median(record.train_seconds for record in records),
            texts_per_second=median(record.texts_per_second for record in records),
        )


def _learning_warnings(runner: Runner, model: ModelResult, train_examples: int) -> list[str]:
    """One warning for each of the runs behind a line of the table that learnt nothing."""
    line = model["name"], model["learning_rate"], train_examples
    return [
        record.learning_warnings[0]
        for trial, records in runner.finished.items()
        for record in records
        if record.learning_warnings and (trial.candidate.name, record.learning_rate, record.train_examples) == line
    ]


def _notes(runner: Runner, sizes: Sequence[SampleSizeResult], examples: int, first_name: str) -> Iterator[str]:
    """What a reader must know to weigh the table."""
    records = [record for each in runner.finished.values() for record in each]
    models = [model for size in sizes for model in size["models"]]
    if records[0].test_score is None and (
        any(model["learning_rates_tried"][1:] for model in models) or examples >= MIN_EXAMPLES_TO_CHOOSE
    ):
        yield (
            "The validation set both chose the best steps or learning rates and gave the scores, so the scores are "
            "optimistic; give a --test_file to avoid that."
        )
    if len(runner.seeds) == 1:
        yield "With one seed, the intervals leave out the variation between runs, so they are too narrow."
    if examples < FEW_EXAMPLES:
        yield f"With only {examples} examples to score, the intervals are rough."
    for size in sizes:
        if (reference := size["models"][0]["name"]) != first_name:
            yield f"With {size['train_samples']:,} examples {first_name} failed, so differences are from {reference}."
    if len(machines := sorted({record.machine for record in records})) > 1:
        yield f"The runs were timed on different hardware ({'; '.join(machines)}), so their speeds do not compare."
    warned: dict[str, dict[str, None]] = {}
    for trial, trial_records in runner.finished.items():
        for warning in (warning for record in trial_records for warning in record.warnings):
            warned.setdefault(warning, {})[trial.candidate.name] = None
    for size in sizes:
        for model in size["models"]:
            if poor := _learning_warnings(runner, model, size["train_samples"]):
                count = f"{len(poor)} of {len(runner.seeds)} runs on {size['train_samples']:,} examples"
                yield f"Warning for {model['name']}, in {count}: {poor[0]}"
    yield from (f"Warning for {', '.join(names)}: {warning}" for warning, names in warned.items())


def best_trial(runner: Runner) -> Trial:
    """The trial behind the table's best line. A validation set of a few examples must not overrule the test set."""
    largest = next(iter(runner.finished)).train_samples
    trials = [trial for trial in runner.finished if trial.train_samples == largest]
    return max(_at_best_rates(runner, trials), key=lambda trial: fmean(each.score for each in runner.finished[trial]))


def summarize(runner: Runner, first_name: str, best_folder: Path) -> Comparison:
    sizes = []
    for train_samples in reversed(dict.fromkeys(trial.train_samples for trial in runner.finished)):
        trials = [trial for trial in runner.finished if trial.train_samples == train_samples]
        count = runner.finished[trials[0]][0].train_examples
        sizes.append(SampleSizeResult(train_samples=count, models=list(_model_results(runner, trials))))
    best, models = best_trial(runner), sizes[-1]["models"]
    record: RunRecord = runner.finished[best][0]
    examples = len(np.unique(runner.store.outcomes(runner.key(best, 0))[:, 0]))
    notes = list(_notes(runner, sizes, examples, first_name))
    return Comparison(
        problem_type=record.task,
        metric=record.metric,
        scored_on="validation" if record.test_score is None else "test",
        examples=examples,
        seeds=list(runner.seeds),
        models=models,
        by_train_samples=sizes,
        failures=runner.failures,
        notes=notes,
        conclusion=conclusion(models),
        best=BestModel(
            name=best.candidate.name,
            seed=runner.best_seed(best),
            learning_rate=record.learning_rate,
            directory=str(best_folder),
        ),
        output_dir=str(runner.store.output_dir),
    )
