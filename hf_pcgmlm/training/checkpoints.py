"""Checkpoints that appear whole or not at all, and resumes that check what they resume.

Every use of Trainer's private methods is in this file; tests/test_resume.py fails if one of them moves.
"""

import json
import logging
import pickle
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import Trainer

from ..atomic import STAGING_PREFIX, discard, publish
from ..model.config import FORMAT_VERSION, check_format
from ..model.loading import read_json, weight_shapes
from ..model.names import complete_state_dict
from .interrupts import SaveOnSignal
from .progress import closing_bars
from .secret import Secret

RECORD = "pcgmlm_run.json"
_STATE = "trainer_state.json"
logger = logging.getLogger(__name__)


def list_checkpoints(output_dir: str | Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def find_checkpoint(output_dir: str | Path, wanted: str | Path | bool) -> Path:
    """The checkpoint that `wanted` names, or with True the last whole one."""
    if wanted is True:
        whole = [path for path in list_checkpoints(output_dir) if (path / _STATE).is_file()]
        if not whole:
            raise ValueError(f"{output_dir} holds no checkpoint to resume from")
        return whole[-1]
    if not Path(str(wanted), _STATE).is_file():
        raise ValueError(f"{wanted} is not a checkpoint: it has no {_STATE}")
    return Path(str(wanted))


def check_same_run(checkpoint: Path, settings: dict[str, Any]) -> None:
    """Refuse a resume that would not go on with the same masks, rows and optimizer."""
    read_json(checkpoint / _STATE)
    if not any(checkpoint.glob("optimizer*")) and not any(checkpoint.glob("global_step*")):
        raise ValueError(f"{checkpoint} has no optimizer.pt, so it cannot be resumed; start a new run from its weights")
    if not (checkpoint / RECORD).is_file():
        logger.warning("%s has no %s, so its masking settings cannot be checked", checkpoint, RECORD)
        return
    record = read_json(checkpoint / RECORD)
    check_format(record, checkpoint / RECORD)
    stored = record.get("settings", {})
    changes = [
        f"{name} was {stored[name]!r} and is now {value!r}"
        for name, value in json.loads(json.dumps(settings)).items()
        if stored.get(name, value) != value
    ]
    if changes:
        raise ValueError(f"cannot resume {checkpoint} with other settings: {'; '.join(changes)}")


def adopt_intervals(args: Any, checkpoint: Path) -> None:
    """Trainer goes on with the stored intervals, and would take a share of the run for a change in them."""
    state = read_json(checkpoint / _STATE)
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if 0 < (getattr(args, name) or 0) < 1 and state.get(name):
            setattr(args, name, state[name])


class CheckpointingTrainer(Trainer):
    """Saves atomically, saves on Ctrl-C and SIGTERM, and refuses to resume another run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._staging: Path | None = None
        super().__init__(*args, **kwargs)
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = Secret(self.args.hub_token)
        self._signals = SaveOnSignal()
        self.add_callback(self._signals)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            checkpoint = find_checkpoint(self.args.output_dir, resume_from_checkpoint)
            check_same_run(checkpoint, self._run_settings())
            resume_from_checkpoint = str(checkpoint)
        try:
            with self._signals.listening(), closing_bars(self):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.callback_handler.train_dataloader = None  # ends persistent workers now; later it takes seconds each

    def _run_settings(self) -> dict[str, Any]:
        """What a resume must not change."""
        raise NotImplementedError

    def _rows_per_batch(self) -> int:
        return self._train_batch_size  # `auto_find_batch_size` lowers this one, not the argument

    def _rows_per_step(self) -> int:
        return self._rows_per_batch() * self.args.gradient_accumulation_steps * self.args.world_size

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Let Trainer write into a hidden folder, and rename that once every rank is done."""
        args, state = self.args, self.state
        run_dir, name = Path(self._get_output_dir(trial)), f"checkpoint-{state.global_step}"
        staging = run_dir / f"{STAGING_PREFIX}checkpoint"
        if args.should_save:
            for leftover in run_dir.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        push, args.push_to_hub, self._staging = args.push_to_hub, False, staging
        try:
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if state.best_model_checkpoint == str(staging / name):
                state.best_model_checkpoint = str(run_dir / name)
            if args.should_save:
                state.save_to_json(str(staging / name / _STATE))
                record = {"pcgmlm_format": FORMAT_VERSION, "settings": self._run_settings()}
                (staging / name / RECORD).write_text(json.dumps(record, indent=1))
                publish(staging / name, run_dir / name)
        except (OSError, RuntimeError, SafetensorError) as error:  # torch reports a full disk as a RuntimeError
            raise OSError(f"could not write {run_dir / name}; earlier checkpoints are untouched. {error}") from error
        finally:
            args.push_to_hub, self._staging = push, None
            if args.should_save:
                shutil.rmtree(staging, ignore_errors=True)
        if args.should_save and (args.save_total_limit or 0) > 0:
            best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
            others = [path for path in list_checkpoints(run_dir) if path.name not in (name, best)]
            for path in others[: max(0, len(list_checkpoints(run_dir)) - args.save_total_limit)]:
                discard(path)
        self.accelerator.wait_for_everyone()
        if push:
            for loader in (run_dir / name).glob("*.py") if args.should_save else ():  # Trainer's push leaves it out
                shutil.copy(loader, args.output_dir)
            self._push_from_checkpoint(str(run_dir / name))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Trainer skips tensors whose names it does not know. Here they are renamed, or the resume is refused."""
        folder = Path(resume_from_checkpoint)
        if not self.is_fsdp_enabled and not any(folder.rglob("adapter_config.json")):
            stored = weight_shapes(folder)
            complete_state_dict(self.model, stored)
            for name, parameter in self.model.named_parameters():
                if tuple(stored.get(name, [-1])) != parameter.shape:
                    found = f"has shape {tuple(stored[name])}" if name in stored else "is missing"
                    raise ValueError(
                        f"{folder / 'model.safetensors'}: {name} {found}; the model needs {tuple(parameter.shape)}"
                    )
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.args.device.type == "cpu":  # older Trainers ask torch to load onto "cpu:0", which it cannot
            self.args._setup_devices = torch.device("cpu")
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(
                f"optimizer.pt or scheduler.pt in {checkpoint} is damaged, or holds more than data"
            ) from error
