"""Atomic checkpoints, and resumes that check their settings.

Every use of a private API of transformers is in this file; tests/training/test_resume.py fails if one of them moves.
"""

import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..config.record import STATE, Record, check_same_run, find_checkpoint, list_checkpoints, refuse_changes
from ..errors import UsageError
from ..model.io.loading import weight_shapes
from ..model.io.tensor_names import complete_state_dict
from ..objectives.base import Batch
from ..utils.atomic import STAGING_PREFIX, discard, publish, writing
from ..utils.stored_json import read_json
from .base import BaseTrainer
from .callbacks.progress import closing_bars
from .distributed import keep_tied_tensors_together

_MPS_GENERATOR = "rng_state_mps.pth"
_NAMES = {"initial_lr": "learning_rate", "weight_decay": "weight_decay", "betas": "adam_betas", "eps": "adam_epsilon"}

# Subclasses often override these to change the data loaders. Trainer's own loaders are then used.
_LOADER_HOOKS = (
    "_get_dataloader",
    "_remove_unused_columns",
    "_set_signature_columns_if_needed",
    "_get_collator_with_removed_columns",
)
TRAIN_LOADER_HOOKS = ("_get_train_sampler", *_LOADER_HOOKS)
EVAL_LOADER_HOOKS = ("_get_eval_sampler", *_LOADER_HOOKS)


def uses_flash_attention(model: PreTrainedModel) -> bool:
    return "flash" in str(getattr(model.config, "_attn_implementation", ""))


class _OnResume(TrainerCallback):
    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # Trainer would keep the checkpoint's logging and saving intervals
        if state.global_step >= state.max_steps:
            control.should_training_stop = True


class CheckpointingTrainer(BaseTrainer):
    """Saves atomically, and refuses to resume another run."""

    plan_record: dict[str, Any] | None = None  # a command puts its plan here, to be stored in each checkpoint
    kept_step: int | None = None  # this step's checkpoint is kept, and does not count against save_total_limit

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._staging: Path | None = None
        super().__init__(*args, **kwargs)
        self._let_each_node_save(self.model)
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            keep_tied_tensors_together(self.accelerator)
        self.add_callback(_OnResume)

    def _let_each_node_save(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.args.save_on_each_node:  # newer models write on the first rank alone, whatever Trainer asks
            model.should_save_on_this_rank = bool
        return model

    def call_model_init(self, trial: object = None) -> PreTrainedModel:
        return self._let_each_node_save(super().call_model_init(trial))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint:
            checkpoint = find_checkpoint(self.args.output_dir, resume_from_checkpoint)
            check_same_run(checkpoint, self._run_settings())
            state, record = read_json(checkpoint / STATE), Record.read(checkpoint) or Record()
            self._losses.restore(state["global_step"], record.losses, state["log_history"])
            resume_from_checkpoint, self._spent_before = str(checkpoint), record.spent
        else:
            self._losses.restore(0, {}, [])
            self._spent_before = {}
        try:
            with closing_bars(self):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.callback_handler.train_dataloader = None  # ends persistent workers now; later it takes seconds each

    def _unless_finished(self, num_batches: int) -> int:
        """`Trainer` looks for the end only after a step, so it would train one more on resuming a finished run."""
        return 0 if self.control.should_training_stop else num_batches

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(epoch_iterator, self._unless_finished(num_batches), device)

    def save_whole(self, output_dir: str | None) -> None:
        """Save the full model without pushing it. With sharded checkpoints, `save_model` would write nothing."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        self.save_model(output_dir, _internal_call=True)

    def _run_settings(self) -> dict[str, object]:
        """The settings that a resume must not change. Their names are stored in checkpoints."""
        raise NotImplementedError

    def _batch_size(self) -> int:
        return self._train_batch_size  # `auto_find_batch_size` lowers this one, not the argument

    def rows_per_step(self) -> int:
        return self._batch_size() * self.args.gradient_accumulation_steps * self.args.world_size

    def _get_output_dir(self, trial: object) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        name = (self.args.metric_for_best_model or "").removeprefix("eval_")
        if name and f"eval_{name}" not in metrics:
            found = ", ".join(key.removeprefix("eval_") for key in metrics)
            raise UsageError(f"metric_for_best_model is {name!r}, but this run measures only {found}")
        return super()._determine_best_metric(metrics, trial)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Let Trainer write into a hidden folder, and rename that once every rank is done."""
        args, state = self.args, self.state
        run_dir, name = Path(self._get_output_dir(trial)), f"checkpoint-{state.global_step}"
        staging = run_dir / f"{STAGING_PREFIX}checkpoint"
        if args.should_save:
            for leftover in run_dir.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        push, args.push_to_hub, self._staging = args.push_to_hub, False, staging
        losses, spent = self._losses.totals(), self._total_spent()
        record = Record(settings=self._run_settings(), plan=self.plan_record, losses=losses, spent=spent)
        try:
            with writing(run_dir / name, staging, "; earlier checkpoints are untouched"):
                super()._save_checkpoint(model, trial)
                self.accelerator.wait_for_everyone()
                if state.best_model_checkpoint == str(staging / name):
                    state.best_model_checkpoint = str(run_dir / name)
                if args.should_save:
                    state.save_to_json(str(staging / name / STATE))
                    record.write(staging / name)
                    publish(staging / name, run_dir / name)
        finally:
            args.push_to_hub, self._staging = push, None
            if args.should_save:
                shutil.rmtree(staging, ignore_errors=True)
        if args.should_save and (args.save_total_limit or 0) > 0:
            best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
            counted = [path for path in list_checkpoints(run_dir) if path.name != f"checkpoint-{self.kept_step}"]
            others = [path for path in counted if path.name not in (name, best)]
            for path in others[: max(0, len(counted) - args.save_total_limit)]:
                discard(path)
        self.accelerator.wait_for_everyone()
        if args.local_process_index == 0 and not args.should_save:  # on a node with a disk of its own
            shutil.rmtree(staging, ignore_errors=True)
        if push:
            for loader in (run_dir / name).glob("*.py") if args.should_save else ():  # Trainer's push leaves it out
                shutil.copy(loader, args.output_dir)
            self._push_from_checkpoint(str(run_dir / name))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Trainer skips tensors whose names it does not know. Here they are renamed, or the resume is refused."""
        folder = Path(resume_from_checkpoint)
        if not self.is_fsdp_enabled and not any(folder.rglob("adapter_config.json")):
            stored = weight_shapes(folder)
            complete_state_dict(self.model, stored)
            for name, parameter in self.model.named_parameters():
                if tuple(stored.get(name, [-1])) != parameter.shape:
                    found = f"has shape {tuple(stored[name])}" if name in stored else "is missing"
                    raise UsageError(
                        f"{folder / 'model.safetensors'}: {name} {found}; the model needs {tuple(parameter.shape)}"
                    )
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.device.type == "mps":  # Trainer leaves out this generator, which draws the dropout there
            torch.save(torch.mps.get_rng_state(), Path(output_dir, _MPS_GENERATOR))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if checkpoint and self.args.device.type == "mps" and (path := Path(checkpoint, _MPS_GENERATOR)).is_file():
            torch.mps.set_rng_state(torch.load(path, weights_only=True))

    def _load_best_model(self) -> None:
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.args.device.type == "cpu":  # older Trainers ask torch to load onto "cpu:0", which it cannot
            self.args._setup_devices = torch.device("cpu")
        requested = self._optimizer_settings()
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except torch.OutOfMemoryError:
            raise
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise UsageError(f"optimizer.pt or scheduler.pt in {checkpoint} is damaged or unsafe to load") from error
        if checkpoint:
            refuse_changes(checkpoint, self._optimizer_settings(), requested)

    def _optimizer_settings(self) -> dict[str, object]:
        """The settings that loading an optimizer's state replaces, whatever the arguments say."""
        groups = [group for group in getattr(self.optimizer, "param_groups", []) if group["params"]]
        found = {name: groups[0][key] for key, name in _NAMES.items() if groups and key in groups[0]}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in found.items() if not torch.is_tensor(x)}
