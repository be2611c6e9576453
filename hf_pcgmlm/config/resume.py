"""The options that a run records in its checkpoints, and how a resume reads them back."""

import json
import os
import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from pcgmlm_runtime.files import read_json

from ..errors import UsageError
from ..utils.paths import InMemory, as_list
from .legacy import migrated_plan
from .options import ModelOptions, Values, field_names
from .record import STATE, Record, find_checkpoint, last_checkpoint, refuse_changes

SECRETS = ("token", "hub_token")
PER_CALL = ("resume_from_checkpoint", "overwrite_output_dir", "overwrite_cache", "dry_run")
_NOT_RECORDED = (*SECRETS, *PER_CALL, "output_dir", "do_train", "use_cpu", "disable_tqdm")
_FILES = ("train_file", "validation_file", "test_file")
_PATHS = (*_FILES, "dataset_name", "model_name_or_path", "tokenizer_name", "config_name", "add_tokens")
# A checkpoint restores these, so another value would be ignored. The trainer checks the masking and the data.
_RESTORED = {
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args"),
    *("train_weights", "class_balance", "standardize_labels", *field_names(ModelOptions)),
} - {*_PATHS, *SECRETS, "use_fast_tokenizer", "model_revision"}


@dataclass(frozen=True)
class ResumeState:
    checkpoint: Path
    record_format: int | None = None  # None for a checkpoint that a plain Trainer wrote
    flags: Values = field(default_factory=dict)  # what the user gave, and what a budget chose
    options: Values = field(default_factory=dict)  # those and the defaults
    state: Values = field(default_factory=dict)  # see `Sources.state`
    step: int = 0
    total: int = 0  # the steps that the run was planned for
    seconds: float = 0.0  # that its steps have taken


def _json_value(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike | InMemory):
        return str(value)
    return value.item() if hasattr(value, "item") else value.to_dict() if hasattr(value, "to_dict") else vars(value)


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
    paths = {name: options[name] for name in _PATHS if options.get(name)}
    moved = {n: [rebased(each) for each in as_list(v)] if n in _FILES else rebased(str(v)) for n, v in paths.items()}
    return {**options, **moved}


def read_resume_state(command: str, given: Values, output_dir: Path) -> ResumeState | None:
    """Read the run that `resume_from_checkpoint` names, if any. An option that cannot change on a resume is refused."""
    wanted = given.get("resume_from_checkpoint")
    wanted = {"true": True, "false": None, "auto": last_checkpoint(output_dir)}.get(str(wanted).lower(), wanted)
    if not wanted:
        return None
    checkpoint = find_checkpoint(output_dir, wanted)
    record = Record.read(checkpoint)
    if record is None or record.plan is None:
        return ResumeState(checkpoint, record.pcgmlm_format if record else None)
    if record.plan["command"] != command:
        raise UsageError(f"{checkpoint} belongs to a run of `pcgmlm {record.plan['command']}`")
    started_in = checkpoint.resolve().parent / record.plan["started_in"]
    plan = migrated_plan(record.plan)
    flags, options = (dict(_rebase_paths(plan[part], started_in)) for part in ("flags", "options"))
    for name in options.keys() & set(_PATHS) - given.keys():
        if match := re.fullmatch(r"(\[')?<(\w+)>('\])?", str(options[name])):
            raise UsageError(f"the run in {checkpoint} was given its {match[2]} as a Python object; pass it again")
    restored = recordable({name: value for name, value in given.items() if name in _RESTORED})
    refuse_changes(checkpoint, dict.fromkeys(restored) | options, dict(restored))
    if "num_train_epochs" in given:  # a recorded max_steps would overrule it
        flags.pop("max_steps", None)
        options["max_steps"] = -1
    state = read_json(checkpoint / STATE)
    progress = state["global_step"], record.plan.get("steps", state["max_steps"]), record.spent.get("seconds", 0.0)
    return ResumeState(checkpoint, record.pcgmlm_format, flags, options, plan["state"], *progress)
