"""`pcgmlm compare`: check the options, run what is not finished, and sum the runs up."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np

from ...calls import ModelLike, as_options, open_models, restoring_process_state
from ...errors import UsageError
from ...finetuning.data import MIN_EXAMPLES_TO_CHOOSE
from ...finetuning.models import content_key, model_digest
from ...model.checkpoint import Checkpoint
from ...options.base import ReadOptions, Values, check_known, listed
from ...options.classifiers import CompareOptions, FinetuneOptions, check_run_options
from ...options.defaults import FEW_EXAMPLES
from ...options.record import is_object
from ...options.training import trainer_option_names
from ...readers.sources import file_parts, saved_validation_parts
from ...reports.comparison import (
    PLOT_FILE,
    BestModel,
    Comparison,
    Estimate,
    LearningRateTrial,
    ModelResult,
    SampleSizeResult,
    conclusion,
    markdown,
)
from ...reports.plots import comparison_plot
from ...tasks import task_named
from ...tasks.scores import Scores, lowest_score
from ...utils.atomic import replace_file
from ...utils.display import json_text
from .runs import BEST_FOLDER, RUNS_FOLDER, Candidate, Runner, RunRecord, RunStore, Trial, log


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
    yield from _warnings(runner, sizes)


def _warnings(runner: Runner, sizes: Sequence[SampleSizeResult]) -> Iterator[str]:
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
        baselines = [each.baseline_score for each in runner.finished[trials[0]] if each.baseline_score is not None]
        models, baseline = list(_model_results(runner, trials)), fmean(baselines) if baselines else None
        sizes.append(SampleSizeResult(train_samples=count, models=models, baseline=baseline))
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


CONTROL_NAME = "untrained control"
_DATA_OPTIONS = ("train_file", "validation_file", "test_file")
_TASK_OPTIONS = ("text_column", "text_pair_column", "label_column", "problem_type")
_WITHOUT_EFFECT = ("disable_tqdm", "log_level", "logging_steps", "logging_strategy", "report_to", "hub_token")


def _keys(options: Values, needs_validation: bool) -> tuple[str, str]:
    """Return a key for the task, and one for all that the runs share. Both take the data's content, not its paths."""
    if options.get("train_file") is None:
        raise UsageError("compare needs labelled data; give it with --train_file")
    read = ReadOptions(**{name: options[name] for name in ReadOptions.names() if name in options})
    parts = {
        name: file_parts(options[name], read, validation=name != "train_file", labelled=True)
        for name in _DATA_OPTIONS
        if options.get(name) is not None
    }
    parts.setdefault("validation_file", saved_validation_parts(options["train_file"]))
    has_validation = parts["validation_file"] or options.get("validation_split_percentage") != 0
    if not has_validation and (needs_validation or "test_file" not in parts):
        purpose = "choose a learning rate" if needs_validation else "score the models"
        raise UsageError(f"there is no validation set to {purpose} on; give a --validation_file")
    settings = {name: value for name, value in options.items() if name not in (*_DATA_OPTIONS, *_WITHOUT_EFFECT)}
    digests = {name: [part.digest() for part in found] for name, found in parts.items()}
    task = [digests["train_file"], *(options.get(name) for name in _TASK_OPTIONS)]
    return hashlib.sha256(repr(task).encode()).hexdigest()[:24], content_key([settings, digests])


def _candidates(sources: dict[str, Checkpoint], control: bool, runner: Runner) -> list[Candidate]:
    """The models that can be opened, then the control. The others are recorded as failures."""
    candidates = []
    for name, source in sources.items():
        try:
            config = source.config
            cost = getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) ** 2
            candidates.append(Candidate(name, source, model_digest(source), cost))
        except Exception as error:
            runner.note_failure(name, "before training", error)
    if control and candidates:
        candidates.append(replace(candidates[0], name=CONTROL_NAME, is_control=True))
    return candidates


def _named(sources: Sequence[Checkpoint]) -> dict[str, Checkpoint]:
    """The models by their names in the table. A model object has its class and its place in the list."""
    named: dict[str, Checkpoint] = {}
    for place, source in enumerate(sources, 1):
        name = f"{source} {place}" if is_object(source) else source.name
        if name in named:
            raise UsageError(f"{name} is given twice")
        named[name] = source
    if not named:
        raise UsageError("compare needs at least one model")
    return named


def _check_outside(sources: Iterable[Checkpoint], output_dir: Path) -> None:
    for source in sources:
        if any(
            Path(str(source)).resolve().is_relative_to(output_dir.resolve() / own) for own in (BEST_FOLDER, RUNS_FOLDER)
        ):
            raise UsageError(f"this comparison would replace the model {source}; choose another --output_dir")


def _publish_best(runner: Runner) -> Path:
    trial = best_trial(runner)
    seed = runner.best_seed(trial)
    if not runner.store.model(runner.key(trial, seed)).exists():  # other seeds or sample sizes were asked for earlier
        log(f"== Fine-tuning {trial.candidate.name} ({trial.describe(seed)}) again, since its weights were not kept")
        runner.run(trial, seed)
    return runner.store.publish_best(runner.key(trial, seed))


@restoring_process_state()
def compare(models: ModelLike | Sequence[ModelLike], **options: object) -> Comparison:
    """Fine-tune several models on one task with several seeds, and report how they differ. This is `pcgmlm compare`.

    Finished runs are kept in `output_dir`, so a second call trains only what is new.

    Args:
        models: folders, names on the Hub, models, or results of `pretrain`. Differences are measured from the first.
        options: `seeds` (3), `control` (True), `learning_rate` (one or a list), `train_samples` (a list of numbers
            and "all") and `output_dir` ("comparison"). Any other option goes to each `finetune` run, such as
            `train_file`, or `train_dataset` for data in memory.

    Returns:
        A dict whose `models` lists each model's `name`, `mean`, `interval` and `scores`, its `difference` from the
        first, and its costs. `conclusion` is a sentence, and `best` says where the best fine-tuned model is.

    Examples:
        >>> result = compare(["ckpt", "google/bert_uncased_L-2_H-128_A-2"], train_file="reviews.csv")
        >>> print(result["conclusion"])
    """
    sources = _named(open_models(listed(models), options))
    options = as_options(options)
    check_known(options, [*CompareOptions.names(), *FinetuneOptions.names(), *trainer_option_names()])
    settings = CompareOptions.of({name: options[name] for name in CompareOptions.names() if name in options})
    shared = {name: value for name, value in options.items() if name not in CompareOptions.names()}
    check_run_options(shared)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("compare runs in one process; start it without a launcher")
    shared.setdefault("save_only_model", True)  # an unfinished run starts again, so only its best weights are read
    store, rates = RunStore(Path(settings.output_dir).expanduser()), settings.learning_rates()
    _check_outside(sources.values(), store.output_dir)
    task, settings_key = _keys(shared, needs_validation=len(rates) > 1)
    if len(rates) > 1 or "test_file" not in shared:
        shared.setdefault("validation_split_percentage", 5.0)  # however few examples that is
    runner = Runner(store, shared, settings_key, settings.seeds)
    candidates = _candidates(sources, settings.control, runner)
    if not candidates:
        raise runner.errors[0]
    with store.claimed(task, settings.overwrite_output_dir):
        runner.run_all(
            [Trial(each, size, rate) for size in settings.sample_sizes() for each in candidates for rate in rates]
        )
        if not runner.finished:
            raise runner.errors[-1]
        result = summarize(runner, next(iter(sources)), _publish_best(runner))
        replace_file(store.output_dir / "comparison.json", json_text(result).encode())
        replace_file(store.output_dir / "comparison.md", markdown(result).encode())
        replace_file(store.output_dir / PLOT_FILE, comparison_plot(result).encode())
    return result
