"""The fine-tuning runs of a comparison: which there are, and running those that the store lacks."""

import math
import sys
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import AutoModel, set_seed

from ...errors import UsageError
from ...finetuning.models import content_key, load_classifier, predictor_of, sequence_logits
from ...finetuning.predictors import items_per_second
from ...model.architectures import architecture_named, fastest_class, init_neighbours
from ...model.checkpoint import Checkpoint
from ...options.base import Values
from ...options.defaults import FINETUNING
from ...options.record import discard_checkpoints
from ...reports.comparison import Failure
from ...reports.result import RunResult
from ...training.objectives import saved_objective
from ...utils.display import describe, duration, printable
from ..finetune import finetune
from .store import RunRecord, RunStore


@dataclass(frozen=True)
class Candidate:
    """A model to compare. The control has the source whose architecture it takes."""

    name: str
    source: Checkpoint = field(compare=False)
    digest: str
    relative_cost: int  # layers times the squared width, for the estimate of the time
    is_control: bool = False


@dataclass(frozen=True)
class Trial:
    """One model with one setting, which is run once for each seed."""

    candidate: Candidate
    train_samples: int | None
    learning_rate: float | None

    def options(self, seed: int) -> dict[str, object]:
        chosen = {"seed": seed, "max_train_samples": self.train_samples, "learning_rate": self.learning_rate}
        return {name: value for name, value in chosen.items() if value is not None}

    def describe(self, seed: int) -> str:
        rate = f", learning rate {self.learning_rate:g}" if self.learning_rate else ""
        return f"seed {seed}{rate}" + (f", {self.train_samples:,} examples" if self.train_samples else "")


def log(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class Runner:
    """Runs trials through the store. A run that fails ends its own trial and no other."""

    def __init__(self, store: RunStore, options: Mapping[str, object], settings_key: str, seeds: int) -> None:
        """`options` go to every run, and `settings_key` stands for their content, that of the data included."""
        self.store, self.options, self.settings_key, self.seeds = store, options, settings_key, range(seeds)
        self.finished: dict[Trial, list[RunRecord]] = {}
        self.failures: list[Failure] = []
        self.errors: list[Exception] = []
        self._timed: list[tuple[Trial, RunRecord]] = []

    def key(self, trial: Trial, seed: int) -> str:
        candidate = trial.candidate
        return content_key([self.settings_key, candidate.digest, candidate.is_control, trial.options(seed)])

    def note_failure(self, name: str, run: str, error: Exception) -> None:
        if not isinstance(error, UsageError):
            traceback.print_exception(error)
        message = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        self.errors.append(error)
        self.failures.append(Failure(name=name, run=run, error=" ".join(message.split())))
        log(f"{name} failed ({run}): {self.failures[-1]['error']}")

    def best_seed(self, trial: Trial) -> int:
        return max(self.seeds, key=lambda seed: self.finished[trial][seed].selection_score)

    def run_all(self, trials: Sequence[Trial]) -> None:
        """Run the trials in order, which must be from the most training examples to the fewest."""
        if kept := len(trials) * len(self.seeds) - len(self._pending(trials)):
            log(f"Reusing {kept} of {len(trials) * len(self.seeds)} runs, which are finished in {self.store.folder}")
        for index, trial in enumerate(trials):
            if self._repeats_all_examples(trial):
                log(f"Skipping {trial.train_samples:,} examples for {trial.candidate.name}: the data has no more")
                continue
            if not self._run_trial(trial, trials[index:]):
                continue
            may_win = trial.train_samples == next(iter(self.finished)).train_samples
            for seed in self.seeds:
                if not (may_win and seed == self.best_seed(trial)):
                    self.store.drop_model(self.key(trial, seed))

    def run(self, trial: Trial, seed: int) -> RunRecord:
        """Fine-tune once, and store the run with its model."""
        with self.store.scratch() as scratch:
            source, output_dir = trial.candidate.source, scratch / "best"  # the card's title is the folder's name
            if trial.candidate.is_control:
                source = untrained_control(source, seed)
            options = {**self.options, **trial.options(seed), "output_dir": str(output_dir)}
            record, outcomes = fine_tune_and_measure(source, options, shows_data=not self._timed)
            self.store.add(self.key(trial, seed), record, outcomes, output_dir)
        self._timed.append((trial, record))
        return record

    def _run_trial(self, trial: Trial, remaining: Sequence[Trial]) -> bool:
        name, records = trial.candidate.name, []
        for seed in self.seeds:
            if (record := self.store.record(self.key(trial, seed))) is None:
                log(f"== Fine-tuning {name} ({trial.describe(seed)})")
                try:
                    record = self.run(trial, seed)
                except Exception as error:
                    self.note_failure(name, trial.describe(seed), error)
                    return False
                except (KeyboardInterrupt, SystemExit):
                    log("The finished runs are kept. Run the same command again to continue; it repeats this run.")
                    raise
                log(f"== {name} scored {100 * record.score:.1f}. {self._time_left(remaining)}")
            records.append(record)
        self.finished[trial] = records
        return True

    def _repeats_all_examples(self, trial: Trial) -> bool:
        """Whether a larger sample has shown that the data has no more examples than this trial asks for."""
        return any(
            other.train_samples != trial.train_samples and records[0].train_examples <= (trial.train_samples or 0)
            for other, records in self.finished.items()
        )

    def _pending(self, trials: Sequence[Trial]) -> list[Trial]:
        """A trial once for each of its runs that is not finished."""
        return [trial for trial in trials for seed in self.seeds if self.store.record(self.key(trial, seed)) is None]

    def _time_left(self, trials: Sequence[Trial]) -> str:
        if not (pending := self._pending(trials)):
            return "That was the last run."
        fixed_steps = self.options.get("max_steps") not in (None, -1)
        seconds = sum(estimate_seconds(trial, self._timed, fixed_steps) for trial in pending)
        return f"Runs left: {len(pending)}, in about {duration(seconds)}."


def estimate_seconds(trial: Trial, timed: Sequence[tuple[Trial, RunRecord]], fixed_steps: bool) -> float:
    """The time of one run, from the timed runs of the models nearest in size, scaled by size and examples."""
    cost = trial.candidate.relative_cost
    nearest = min(
        (other.candidate.relative_cost for other, _ in timed), key=lambda other: max(other / cost, cost / other)
    )
    estimates = []
    for other, record in timed:
        if other.candidate.relative_cost == nearest:
            share = (
                1.0 if fixed_steps else min(1.0, (trial.train_samples or record.train_examples) / record.train_examples)
            )
            estimates.append(record.total_seconds + record.train_seconds * (share * cost / nearest - 1))
    return fmean(estimates)


def untrained_control(source: Checkpoint, seed: int) -> Checkpoint:
    """Build the model that `pcgmlm train --config_name SOURCE --seed SEED` starts from, without any corpus's counts.

    That is `--init neighbours` where the architecture allows it, and `--init normal` elsewhere. The token frequencies
    and the embeddings of `--init vectors` are learnt from a corpus, so they are part of what pretraining earns.
    """
    config = source.copy_config()
    if hasattr(config, "init_seed"):
        config.init_seed = None  # a stored one would give every seed the same weights
    objective = saved_objective(config)
    model_class = fastest_class(objective.model_class if objective.fits(config) else AutoModel, config)
    config.dtype = torch.float32
    set_seed(seed)
    model = getattr(model_class, "from_config", model_class)(config)
    architecture = architecture_named(config.model_type)
    if architecture and not architecture.missing_for_init(config):
        init_neighbours(model)
    return Checkpoint("untrained-control", held=model, tokenizer=source.tokenizer)


def _score(result: RunResult, prefix: str, metric: str) -> float | None:
    """Return the metric on the validation set or the test set, or None if the run had no such set."""
    if not math.isfinite(result.get(f"{prefix}_loss", 0.0)):
        raise UsageError("the fine-tuned model's loss is not finite; lower the learning rate")
    return result.get(f"{prefix}_{metric}")


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu with {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def fine_tune_and_measure(source: Checkpoint, options: Values, shows_data: bool) -> tuple[RunRecord, np.ndarray]:
    """Return the run's record, and its outcomes on the test set or else the validation set."""
    start = time.perf_counter()
    result = finetune(source, **options, show_data=shows_data)
    sequences, examples = result.scored_sequences, result["test_examples"] or result["validation_examples"]
    if result.outcomes is None:
        raise UsageError("there are too few examples to hold any out; give a --validation_file")
    folder, batch_size = (
        Path(result["output_dir"]),
        options.get("per_device_eval_batch_size", FINETUNING["per_device_eval_batch_size"]),
    )
    discard_checkpoints(folder)
    model, tokenizer, task = load_classifier(Checkpoint(str(folder)))
    if options.get("use_cpu"):
        model.cpu()
    metric = options.get("metric_for_best_model", task.headline_metric).removeprefix("eval_")
    if metric not in task.metric_names:
        raise UsageError(f"compare ranks by one of {', '.join(task.metric_names)}, and not by {metric}")
    predictor = predictor_of(model, tokenizer, task, batch_size=batch_size)
    speed = items_per_second(lambda some: deque(sequence_logits(predictor, some), maxlen=0), sequences)
    skipped = [f"skipped {describe(result['skipped'])}"] if any(result["skipped"].values()) else []
    record = RunRecord(
        task=task.name,
        metric=metric,
        validation_score=_score(result, "eval", metric),
        test_score=_score(result, "test", metric),
        learning_rate=result["plan"]["learning_rate"],
        train_examples=result["train_examples"],
        steps=result["plan"]["steps"],
        parameters=result["plan"]["parameters"],
        size_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        train_seconds=result["train_runtime"],
        total_seconds=time.perf_counter() - start,
        texts_per_second=speed * examples / len(sequences),
        machine=_hardware(model.device),
        warnings=[*result["warnings"], *skipped],
        learning_warnings=result["learning_warnings"],
        baseline_score=result["baseline"].get(f"{'test' if result['test_examples'] else 'eval'}_{metric}"),
    )
    return record, result.outcomes
