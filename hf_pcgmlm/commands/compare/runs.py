"""The runs of a comparison. A finished one is stored, and found again by the content of all that decides its result."""

import json
import math
import shutil
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from filelock import FileLock, Timeout
from transformers import AutoModel, set_seed

from ...errors import FileError, UsageError, as_usage_error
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
from ...utils.atomic import STAGING_PREFIX, discard, keep_aside, model_directory, publish, writing
from ...utils.display import describe, duration, printable
from ..finetune import finetune

RUNS_FOLDER, BEST_FOLDER = "finished-runs", "best"
_REPORTS = ("comparison.json", "comparison.md", "comparison.svg")
_RECORD, _OUTCOMES, _MODEL = "run.json", "outcomes.npy", "model"


@dataclass(frozen=True)
class RunRecord:
    """What one fine-tuning run gave."""

    task: str
    metric: str
    validation_score: float | None
    test_score: float | None
    learning_rate: float
    train_examples: int
    steps: int
    parameters: int
    size_bytes: int
    train_seconds: float
    total_seconds: float
    texts_per_second: float
    machine: str
    warnings: list[str]  # about the data
    learning_warnings: list[str]  # about a model that does no better than a constant answer
    baseline_score: float | None = None  # of TF-IDF with logistic regression, on the set of `score`

    @property
    def score(self) -> float:
        """The score that is reported: on the test set, where there is one."""
        score = self.validation_score if self.test_score is None else self.test_score
        assert score is not None
        return score

    @property
    def selection_score(self) -> float:
        """The score that choices are made by: on the validation set, where there is one."""
        return self.score if self.validation_score is None else self.validation_score


class RunStore:
    """A folder for each finished run. A run's folder appears whole or not at all, whenever the process is killed."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir, self.folder = output_dir, output_dir / RUNS_FOLDER

    @contextmanager
    def claimed(self, task: str, start_again: bool) -> Iterator[None]:
        """Keep other comparisons out of the folder, and clear away what a killed one left half done.

        `task` stands for the data. Results on other data, or that no comparison wrote, are not replaced unasked.
        """
        results = [path for name in (BEST_FOLDER, *_REPORTS) if (path := self.output_dir / name).exists()]
        if results and not (start_again or (self.folder / f"{task}.task").exists()):
            raise UsageError(
                f"{results[0]} is not from a comparison on this data; choose another --output_dir, "
                "or pass --overwrite_output_dir"
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another comparison is writing to {self.output_dir}; wait for it to end") from None
        except OSError as error:
            raise FileError(f"cannot write to {self.output_dir}: {error.strerror}") from error
        with lock:
            if not any(self.folder.glob("*.task")):  # no comparison has written here
                for path in filter(Path.is_file, results):
                    keep_aside(path)
            for path in self.folder.iterdir():
                if path.name.startswith(STAGING_PREFIX) or (start_again and (path / _RECORD).exists()):
                    discard(path)
                elif path.suffix == ".task":
                    path.unlink()
            (self.folder / f"{task}.task").touch()
            yield

    def record(self, key: str) -> RunRecord | None:
        path = self.folder / key / _RECORD
        if not path.exists():
            return None
        with as_usage_error(f"{path} is damaged; delete its folder to repeat that run", ValueError, TypeError):
            return RunRecord(**json.loads(path.read_bytes()))

    def outcomes(self, key: str) -> np.ndarray:
        path = self.folder / key / _OUTCOMES
        with as_usage_error(f"{path} is damaged; delete its folder to repeat that run", ValueError, OSError, EOFError):
            return np.load(path)

    def model(self, key: str) -> Path:
        return self.folder / key / _MODEL

    def drop_model(self, key: str) -> None:
        discard(self.model(key))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=self.folder) as folder:
            yield Path(folder)

    def add(self, key: str, record: RunRecord, outcomes: np.ndarray, model: Path) -> None:
        """Store a run. Its model's folder is moved into the store."""
        with self.scratch() as scratch, writing(self.folder / key):
            (staged := scratch / key).mkdir()
            (staged / _RECORD).write_text(json.dumps(asdict(record), indent=2))
            np.save(staged / _OUTCOMES, outcomes)
            model.rename(staged / _MODEL)
            publish(staged, self.folder / key)

    def publish_best(self, key: str) -> Path:
        """Copy a run's model to the folder that the user takes it from."""
        best = self.output_dir / BEST_FOLDER
        with model_directory(best) as staged:
            shutil.copytree(self.model(key), staged, dirs_exist_ok=True)
        return best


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
