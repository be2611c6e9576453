"""The finished runs of a comparison. Each is found by the content of all that decides its result."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ...errors import FileError, UsageError, as_usage_error
from ...utils.atomic import STAGING_PREFIX, discard, keep_aside, model_directory, publish, writing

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
