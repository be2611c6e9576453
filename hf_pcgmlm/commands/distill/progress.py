"""What an unfinished distillation has done, so that the same command continues it."""

import json
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ...training.distributed import broadcast
from ...utils.atomic import replace_file
from ...utils.stored_json import read_json

PROGRESS_FILE = ".pcgmlm_distill.json"


class Progress(TrainerCallback):
    """Keeps each stage's results in `done`, with the time that all attempts together have spent of the budget."""

    def __init__(self, output_dir: Path, continues: bool, started: float, budget: float, saves: bool) -> None:
        self.path, self.saves = output_dir / PROGRESS_FILE, saves
        self.done: dict[str, Any] = broadcast(read_json(self.path) if continues and saves else {})
        self.started = started - self.done.get("seconds", 0.0)
        self.ends_at = self.started + budget

    def seconds_left(self) -> float:
        return broadcast(self.ends_at - time.monotonic())

    def save(self, **results: object) -> None:
        self.done |= {**results, "seconds": time.monotonic() - self.started}
        if self.saves:
            replace_file(self.path, json.dumps(self.done).encode())

    def on_save(self, *_: object, **__: object) -> None:
        self.save()
