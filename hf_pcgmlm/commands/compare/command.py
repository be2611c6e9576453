"""`hf_pcgmlm.compare`: check the options, run what is not finished, and write the reports."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ...config.comparison import CompareOptions, check_run_options
from ...config.options import FINETUNE_OPTIONS, Values, build, check_known, field_names, listed
from ...config.reading import ReadOptions
from ...config.trainer_options import trainer_option_names
from ...data.reading.sources import file_parts, saved_validation_parts
from ...errors import UsageError
from ...model.io.loading import ModelSource, load_config
from ...reports.comparison import PLOT_FILE, Comparison, markdown
from ...reports.plots import comparison_plot
from ...utils.atomic import replace_file
from ...utils.display import json_text
from ...utils.paths import InMemory
from ..common.digest import model_digest
from ..common.objects import Model, as_models, as_options, restoring_process_state
from .runs import Candidate, Runner, Trial, log
from .store import BEST_FOLDER, RUNS_FOLDER, RunStore, content_key
from .summary import best_trial, summarize

CONTROL_NAME = "untrained control"
_DATA_OPTIONS = ("train_file", "validation_file", "test_file")
_TASK_OPTIONS = ("text_column", "text_pair_column", "label_column", "problem_type")
_WITHOUT_EFFECT = ("disable_tqdm", "log_level", "logging_steps", "logging_strategy", "report_to", "hub_token")


def _keys(options: Values, needs_validation: bool) -> tuple[str, str]:
    """Return a key for the task, and one for all that the runs share. Both take the data's content, not its paths."""
    if options.get("train_file") is None:
        raise UsageError("compare needs labelled data; give it with --train_file")
    read = build(options, ReadOptions)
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


def _candidates(sources: dict[str, ModelSource], control: bool, runner: Runner) -> list[Candidate]:
    """The models that can be opened, then the control. The others are recorded as failures."""
    candidates = []
    for name, source in sources.items():
        try:
            config = load_config(source)
            cost = getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) ** 2
            candidates.append(Candidate(name, source, model_digest(source), cost))
        except Exception as error:
            runner.note_failure(name, "before training", error)
    if control and candidates:
        candidates.append(replace(candidates[0], name=CONTROL_NAME, is_control=True))
    return candidates


def _named(sources: Sequence[ModelSource]) -> dict[str, ModelSource]:
    """The models by their names in the table. A model object has its class and its place in the list."""
    named: dict[str, ModelSource] = {}
    for place, source in enumerate(sources, 1):
        name = f"{source.label} {place}" if isinstance(source, InMemory) else str(source)
        if name in named:
            raise UsageError(f"{name} is given twice")
        named[name] = source
    if not named:
        raise UsageError("compare needs at least one model")
    return named


def _check_outside(sources: Iterable[ModelSource], output_dir: Path) -> None:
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
def compare(models: Model | Sequence[Model], **options: object) -> Comparison:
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
    sources = _named(as_models(listed(models), options))
    options = as_options(options)
    check_known(options, CompareOptions, *FINETUNE_OPTIONS, also=trainer_option_names())
    settings = build(options, CompareOptions)
    shared = {name: value for name, value in options.items() if name not in field_names(CompareOptions)}
    check_run_options(shared)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("compare runs in one process; start it without a launcher")
    shared.setdefault("save_only_model", True)  # an unfinished run starts again, so only its best weights are read
    store, rates = RunStore(Path(settings.output_dir).expanduser()), settings.learning_rates()
    _check_outside(sources.values(), store.output_dir)
    task, settings_key = _keys(shared, needs_validation=len(rates) > 1)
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
