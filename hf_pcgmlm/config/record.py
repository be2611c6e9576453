"""A run's checkpoints on disk, and the record in each of what a resume needs."""

import json
import logging
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pcgmlm_runtime.files import check_format, read_json

from ..errors import UsageError
from ..utils.atomic import discard, replace_file
from .options import Values

RECORD, STATE = "pcgmlm_run.json", "trainer_state.json"
RECORD_FORMAT = 3
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """The file pcgmlm_run.json of a checkpoint. docs/reproducibility.md describes each field."""

    pcgmlm_format: int = RECORD_FORMAT
    settings: Values = field(default_factory=dict)  # what the trainer checks: the masking, the data and the seeds
    plan: Values | None = None  # of a command's run; a script's and format 1 have none
    losses: dict[str, float] = field(default_factory=dict)  # the sums behind the reported training loss
    spent: dict[str, float] = field(default_factory=dict)  # tokens and seconds, for the card

    def write(self, checkpoint: Path) -> None:
        replace_file(checkpoint / RECORD, json.dumps(asdict(self), indent=1).encode())

    @classmethod
    def read(cls, checkpoint: Path) -> "Record | None":
        if not (checkpoint / RECORD).is_file():
            return None
        stored = read_json(checkpoint / RECORD)
        version = check_format(stored, checkpoint / RECORD, RECORD_FORMAT)
        return cls(
            version, stored.get("settings", {}), stored.get("plan"), stored.get("losses", {}), stored.get("spent", {})
        )


def list_checkpoints(output_dir: str | Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def discard_checkpoints(output_dir: str | Path) -> None:
    for checkpoint in list_checkpoints(output_dir):
        discard(checkpoint)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def last_checkpoint(output_dir: str | Path) -> Path | None:
    return next((path for path in reversed(list_checkpoints(output_dir)) if (path / STATE).is_file()), None)


def find_checkpoint(output_dir: str | Path, wanted: str | Path | bool) -> Path:
    """Return the checkpoint that `wanted` names, or with True the last whole one."""
    if wanted is True:
        if (last := last_checkpoint(output_dir)) is None:
            raise UsageError(f"{output_dir} holds no checkpoint to resume from")
        return last
    if not Path(str(wanted), STATE).is_file():
        raise UsageError(f"{wanted} is not a checkpoint: it has no {STATE}")
    return Path(str(wanted))


def refuse_changes(checkpoint: Path | str, stored: Values, settings: Values) -> None:
    changes = [
        f"{name} was {stored[name]!r} and is now {value!r}"
        for name, value in json.loads(json.dumps(dict(settings))).items()
        if stored.get(name, value) != value
    ]
    if changes:
        raise UsageError(f"cannot resume {checkpoint} with other settings: {'; '.join(changes)}")


def check_same_run(checkpoint: Path, settings: Values) -> None:
    """Refuse a resume that would not continue with the same masks, data and optimizer."""
    read_json(checkpoint / STATE)
    if not any(checkpoint.glob("optimizer*")) and not any(checkpoint.glob("global_step*")):
        raise UsageError(f"{checkpoint} has no optimizer.pt, so it cannot be resumed; start a new run from its weights")
    if (record := Record.read(checkpoint)) is None:
        logger.warning("%s has no %s, so its masking settings cannot be checked", checkpoint, RECORD)
    else:
        refuse_changes(checkpoint, record.settings, settings)
