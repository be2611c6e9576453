"""What an unfinished distillation has done, so that the same command continues it."""

import json
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from pcgmlm_runtime.files import check_format, read_json

from ...errors import UsageError
from ...finetuning.models import model_digest
from ...migrations import migrated_progress
from ...model.checkpoint import Checkpoint
from ...options.base import ReadOptions, Values, seconds_in
from ...options.classifiers import DistillOptions
from ...options.record import list_checkpoints, recordable
from ...training.devices import broadcast
from ...training.run import Run
from ...utils.atomic import replace_file
from .data import Files

TEACHER_FOLDER = "teacher"  # in the output folder
PROGRESS_FILE, _FORMAT = ".pcgmlm_distill.json", 2
# The options that decide the student and the taught texts. A checkpoint checks those of the learning itself.
_DECIDING_OPTIONS = (
    *("unlabelled_column", "unlabelled_encoding", "size", "num_layers", "vocab_size", "seed", "truncate"),
    *("text_pair_column", "label_column", "labels", "merge_labels", *ReadOptions.names()),
)


def _contents(teacher: Checkpoint, options: DistillOptions, files: Files) -> dict[str, object]:
    """Return a hash of each input, by its name in a message. How its path was written does not matter."""
    student = options.student
    contents: dict[str, object] = {
        "the teacher": model_digest(teacher),
        "--student": student and model_digest(Checkpoint.open(student)),
    }
    return contents | {f"--{option}": [part.digest() for part in parts] for option, parts in files.items()}


def _differences(done: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if done.get("is_another_command"):
        return ["the teacher, the data, an option or the version of torch or transformers is another"]
    found = [f"{name} is another" for name, value in now["contents"].items() if done["contents"].get(name) != value]
    for name, value in now["options"].items():
        if (earlier := done["options"].get(name)) != value:
            found.append(f"--{name} was {'not given' if earlier is None else repr(earlier)}")
    return found


def _has_trained(output: Path, done: dict[str, Any]) -> bool:
    """Return whether starting over would lose work. The teacher's labels are in the cache either way."""
    return bool(done.get("student") or done.get("has_begun_teacher") or list_checkpoints(output))


class Progress(TrainerCallback):
    """Keeps each stage's results in `done`, with the time that all attempts together have spent of the budget.

    A command with the same inputs continues the run in its folder, with any budget and any cache. One with other inputs
    starts over, but needs `overwrite_output_dir` for that once something has been trained.

    Attributes:
        continues: whether an earlier attempt's results are used.
        done: those results. Its `budget` is the first attempt's, which chose how much text the run reads.
    """

    def __init__(self, teacher: Checkpoint, run: Run[DistillOptions], files: Files, given: Values) -> None:
        options, saves, started = run.options, run.args.should_save, run.ends_at - run.budget_seconds
        output, budget = Path(options.output_dir), options.budget
        self.path, self.saves = output / PROGRESS_FILE, saves
        new: dict[str, Any] = {
            "pcgmlm_format": _FORMAT,
            "contents": _contents(teacher, options, files),
            "options": recordable({name: options.as_dict().get(name) for name in _DECIDING_OPTIONS}),
            "budget": budget,
            "overwrites": options.overwrite_output_dir,
        }
        done = broadcast(read_json(self.path) if saves and self.path.is_file() else {})
        if done and check_format(done, self.path, _FORMAT) < _FORMAT:
            contents = [part.digest() for parts in files.values() for part in parts]
            done = migrated_progress(done, new, teacher, recordable(given), contents, output)
        differences, has_trained = _differences(done, new) if done else [], broadcast(_has_trained(output, done))
        if differences and has_trained and not options.overwrite_output_dir:
            raise UsageError(
                f"{output} holds an unfinished run in which {'; '.join(differences)}. Repeat its command to continue "
                "it, or start over with --overwrite_output_dir"
            )
        self.continues = bool(done) and not differences and (has_trained or done["budget"] == budget)
        self.done: dict[str, Any] = done if self.continues else new
        if self.done.get("latest_budget", self.done["budget"]) != budget and not broadcast(list_checkpoints(output)):
            self.done.pop("taught_texts", None)  # nothing has been learnt from them, so the new budget chooses again
        self.done["latest_budget"] = budget
        self.started = started - self.done.get("seconds", 0.0)
        self.ends_at = self.started + seconds_in(budget)

    def seconds_left(self) -> float:
        return broadcast(self.ends_at - time.monotonic())

    def save(self, **results: object) -> None:
        self.done |= {**results, "seconds": time.monotonic() - self.started}
        if self.saves:
            replace_file(self.path, json.dumps(self.done).encode())

    def on_save(self, *_: object, **__: object) -> None:
        self.save()
