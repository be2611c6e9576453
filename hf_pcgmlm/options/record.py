"""A run's checkpoints on disk, and the record in each of what a resume needs."""

import json
import logging
import os
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from pcgmlm_runtime.files import check_format, read_json

from ..errors import UsageError
from ..migrations import implied_options, migrated_plan
from ..utils.atomic import discard, replace_file
from ..utils.paths import as_list
from .base import Values, listed

RECORD, STATE = "pcgmlm_run.json", "trainer_state.json"
RECORD_FORMAT = 4
SECRETS = ("token", "hub_token")
PER_CALL = (
    *("resume_from_checkpoint", "overwrite_output_dir", "overwrite_cache", "dry_run"),
    *("started", "whole_budget", "how_to_continue", "show_data"),
)
_NOT_RECORDED = (*SECRETS, *PER_CALL, "output_dir", "do_train", "use_cpu", "disable_tqdm")
_FILES = ("train_file", "validation_file", "test_file")
PATH_OPTIONS = (*_FILES, "dataset_name", "model_name_or_path", "tokenizer_name", "config_name", "add_tokens")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumeRecord:
    """The file pcgmlm_run.json of a checkpoint. docs/reproducibility.md describes each field."""

    pcgmlm_format: int = RECORD_FORMAT
    settings: Values = field(default_factory=dict)  # what the trainer checks: the masking, the data and the seeds
    plan: Values | None = None  # of a command's run; a script's has none
    losses: dict[str, float] = field(default_factory=dict)  # the sums behind the reported training loss
    spent: dict[str, float] = field(default_factory=dict)  # tokens and seconds, for the card

    def write(self, checkpoint: Path) -> None:
        replace_file(checkpoint / RECORD, json.dumps(asdict(self), indent=1).encode())

    @classmethod
    def read(cls, checkpoint: Path) -> "ResumeRecord | None":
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
    if (record := ResumeRecord.read(checkpoint)) is None:
        logger.warning("%s has no %s, so its masking settings cannot be checked", checkpoint, RECORD)
    else:
        refuse_changes(checkpoint, record.settings, settings)


@dataclass(frozen=True)
class Resume:
    """The run that a call continues."""

    checkpoint: Path
    has_record: bool = False  # a checkpoint that a plain Trainer wrote has none
    has_all_options: bool = False  # if not, the user must repeat the run's flags, and its recipe fills the rest
    flags: Values = field(default_factory=dict)  # what the user gave, and what the run chose
    options: Values = field(default_factory=dict)  # those and the defaults
    state: Values = field(default_factory=dict)  # `warmup_share` and `budget_overhead`, which are no options
    step: int = 0
    total: int = 0  # the steps that the run was planned for, or 0 if that is not recorded
    seconds: float = 0.0  # that its steps have taken


def is_object(value: object) -> bool:
    """Return whether an option stands for a Python object, which has a name such as `<train_dataset>`."""
    return bool(re.fullmatch(r"<\w+>", str(listed(value)[0]))) if listed(value) else False


def _json_value(value: Any) -> object:
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "item"):  # a NumPy number
        return value.item()
    if hasattr(value, "to_dict"):
        return value.to_dict()
    has_name = type(value).__str__ is not object.__str__  # a path, data in memory or a model
    return str(value) if has_name else vars(value)


def recordable(options: Values) -> Values:
    """Return the options that belong in a record, as JSON values."""
    kept = {name: value for name, value in options.items() if name not in _NOT_RECORDED}
    return json.loads(json.dumps(kept, default=_json_value))


def _rebase_paths(options: Values, started_in: Path) -> Values:
    """Make recorded paths, which are as they were typed, valid in the folder that the resume is started in."""

    def rebased(name: str) -> str:
        exists = not os.path.isabs(name) and (os.path.lexists(started_in / name) or any(started_in.glob(name)))
        return os.path.relpath(started_in / name) if exists else name

    if started_in.resolve() == Path.cwd():
        return options
    paths = {name: options[name] for name in PATH_OPTIONS if options.get(name)}
    moved = {n: [rebased(each) for each in as_list(v)] if n in _FILES else rebased(str(v)) for n, v in paths.items()}
    return {**options, **moved}


def read_resume(command: str, given: Values, output_dir: Path, fixed: Collection[str]) -> Resume | None:
    """Read the run that `resume_from_checkpoint` names, if any, and refuse another value for a `fixed` option."""
    wanted = given.get("resume_from_checkpoint")
    wanted = {"true": True, "false": None, "auto": last_checkpoint(output_dir)}.get(str(wanted).lower(), wanted)
    if not wanted:
        return None
    checkpoint = find_checkpoint(output_dir, wanted)
    if (record := ResumeRecord.read(checkpoint)) is None:
        return Resume(checkpoint)
    if record.plan is None:
        implied = implied_options(record.pcgmlm_format, command, given, checkpoint)
        return Resume(checkpoint) if implied is None else Resume(checkpoint, has_record=True, options=implied)
    if record.plan["command"] != command:
        raise UsageError(f"{checkpoint} belongs to a run of `pcgmlm {record.plan['command']}`")
    plan = migrated_plan(record.pcgmlm_format, record.plan, checkpoint)
    started_in = checkpoint.resolve().parent / plan["started_in"]
    flags, options = (dict(_rebase_paths(plan[part], started_in)) for part in ("flags", "options"))
    for name in PATH_OPTIONS:
        if name not in given and is_object(options.get(name)):
            what = listed(options[name])[0]
            raise UsageError(
                f"the run in {checkpoint} was given its {str(what)[1:-1]} as a Python object; pass it again"
            )
    restored = recordable({name: value for name, value in given.items() if name in fixed})
    refuse_changes(checkpoint, dict.fromkeys(restored) | options, restored)
    if "num_train_epochs" in given:  # a recorded max_steps would overrule it
        flags.pop("max_steps", None)
        options.pop("max_steps", None)
    state = read_json(checkpoint / STATE)
    return Resume(
        checkpoint,
        has_record=True,
        has_all_options=True,
        flags=flags,
        options=options,
        state=plan["state"],
        step=state["global_step"],
        total=plan.get("steps", state["max_steps"]),
        seconds=record.spent.get("seconds", 0.0),
    )
