"""What a command knows before its defaults: its flags, and the plan of the run that it resumes."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..utils.paths import as_list
from .options import ModelOptions, field_names
from .record import Record, find_checkpoint, last_checkpoint, list_checkpoints, refuse_changes

SECRETS = ("token", "hub_token")
OF_ONE_CALL = ("resume_from_checkpoint", "overwrite_output_dir", "overwrite_cache")
_NOT_RECORDED = (*SECRETS, *OF_ONE_CALL, "output_dir", "dry_run", "do_train", "use_cpu", "disable_tqdm")
_PATHS = (
    "test_file",
    "train_file",
    "validation_file",
    "dataset_name",
    "model_name_or_path",
    "tokenizer_name",
    "config_name",
    "add_tokens",
)
# A checkpoint restores these, so another value would be ignored. The trainer checks the masks and the rows.
_RESTORED = {
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args"),
    "budget",
    "train_weights",
    *field_names(ModelOptions),
} - {*_PATHS, *SECRETS, "use_fast_tokenizer", "model_revision"}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum | os.PathLike):
        return value.value if isinstance(value, Enum) else os.fspath(value)
    return value.item() if hasattr(value, "item") else value.to_dict() if hasattr(value, "to_dict") else vars(value)


def _storable(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if name not in _NOT_RECORDED}
    return json.loads(json.dumps(kept, default=_plain))


def _found_from_here(options: dict[str, Any], start: Path) -> dict[str, Any]:
    """Paths are stored as they were typed, and the resume may be started in another folder."""

    def find(name: str) -> str:
        there = not os.path.isabs(name) and (os.path.lexists(start / name) or any(start.glob(name)))
        return os.path.relpath(start / name) if there else name

    if start.resolve() == Path.cwd():
        return options
    moved = {
        name: list(map(find, as_list(str(v) if isinstance(v := options[name], int) else v)))
        for name in _PATHS
        if options.get(name)
    }
    return options | {name: paths if name.endswith("_file") else paths[0] for name, paths in moved.items()}


@dataclass(frozen=True)
class ResumeState:
    command: str
    output_dir: str | os.PathLike[str]
    flags: Mapping[str, Any]  # as the user gave them, in this call and in those that it goes on from
    checkpoint: Path | None = None
    recorded: Mapping[str, Any] = field(default_factory=dict)  # the resumed run's options, defaults included
    first_format: bool = False  # the checkpoint records no options, and its run had the defaults of that format

    @property
    def chosen(self) -> dict[str, Any]:
        return {**self.recorded, **self.flags}

    def record(self, options: Mapping[str, Any]) -> dict[str, Any]:
        start = os.path.relpath(Path.cwd(), Path(self.output_dir).expanduser().resolve())
        return {
            "command": self.command,
            "started_in": start,
            "flags": _storable(self.flags),
            "options": _storable(options),
        }

    def goes_on_in(self, output: Path) -> bool:
        return self.checkpoint is not None and self.checkpoint.resolve().parent == output.resolve()

    def refuse_to_replace(self, output: Path) -> None:
        if self.goes_on_in(output):
            return
        if list_checkpoints(output) and not (output / "README.md").exists():
            raise UsageError(
                f"{output} holds the checkpoints of an unfinished run; "
                "go on with --resume_from_checkpoint true, or start over with --overwrite_output_dir"
            )
        if (output / "config.json").exists():
            raise UsageError(
                f"{output} already holds a model; choose another --output_dir, or pass --overwrite_output_dir"
            )
        if (output / "README.md").exists():
            raise UsageError(f"the model card would replace {output / 'README.md'}; choose another --output_dir")


def recall(command: str, given: Mapping[str, Any], default_dir: str) -> ResumeState:
    given = {name: value for name, value in given.items() if value is not None or name == "save_total_limit"}
    output_dir, wanted = given.get("output_dir", default_dir), given.get("resume_from_checkpoint")
    output = Path(output_dir).expanduser()
    if output.exists() and not output.is_dir():
        raise UsageError(f"output_dir {output} is a file")
    wanted = {"true": True, "false": None, "auto": last_checkpoint(output)}.get(str(wanted).lower(), wanted)
    if not wanted:
        return ResumeState(command, output_dir, given)
    checkpoint = find_checkpoint(output, wanted)
    record = Record.read(checkpoint)
    if record is None or record.plan is None:
        return ResumeState(
            command, output_dir, given, checkpoint, first_format=record is not None and record.pcgmlm_format == 1
        )
    if record.plan["command"] != command:
        raise UsageError(f"{checkpoint} belongs to a run of `pcgmlm {record.plan['command']}`")
    start = checkpoint.resolve().parent / record.plan["started_in"]
    flags, options = (_found_from_here(record.plan[part], start) for part in ("flags", "options"))
    restored = _storable({name: value for name, value in given.items() if name in _RESTORED})
    refuse_changes(checkpoint, dict.fromkeys(restored) | options, restored)
    if "num_train_epochs" in given:  # which a stored max_steps would overrule
        flags.pop("max_steps", None)
        options["max_steps"] = -1
    return ResumeState(command, output_dir, {**flags, **given}, checkpoint, options)
