"""What the pretraining and the fine-tuning trainer share: the checks of a run, atomic checkpoints and exact resumes.

Every private method of `Trainer` that this package uses is named in this file. tests/training/test_resume.py fails if
one of them moves.
"""

import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import PushInProgress

from pcgmlm_runtime.files import read_json

from ..errors import UsageError
from ..model.base import complete_state_dict
from ..model.untrained import UntrainedParts
from ..options.record import STATE, ResumeRecord, check_same_run, find_checkpoint, refuse_changes
from ..utils.atomic import STAGING_PREFIX, publish, writing
from ..utils.process import ONEDNN_CACHES, environment_defaults, replaced, reusing_memory
from .arguments import HALF_WEIGHTS, Secret, set_direction_of_best_metric
from .callbacks import LossTracker, SaveOnSignal, closing_bars
from .checkpoints import (
    TRAINING_ARGUMENTS,
    OnResume,
    check_weights,
    copy_files,
    delete_old_checkpoints,
    files_in,
    optimizer_settings,
    push_checkpoint,
)
from .devices import keep_tied_tensors_together
from .loader import is_filler
from .objectives import Batch, real_tokens

_MPS_GENERATOR = "rng_state_mps.pth"

# Subclasses often override these to change the data loaders. Trainer's own loaders are then used.
_LOADER_HOOKS = (
    "_get_dataloader",
    "_remove_unused_columns",
    "_set_signature_columns_if_needed",
    "_get_collator_with_removed_columns",
)
TRAIN_LOADER_HOOKS = ("_get_train_sampler", *_LOADER_HOOKS)
EVAL_LOADER_HOOKS = ("_get_eval_sampler", *_LOADER_HOOKS)


class BaseTrainer(Trainer):
    """Stops at a value that is not finite, saves atomically, also on Ctrl-C and SIGTERM, and checks each resume."""

    plan_record: dict[str, Any] | None = None  # a command puts its plan here, to be stored in each checkpoint
    kept_step: int | None = None  # this step's checkpoint is kept, and does not count against save_total_limit
    untrained = UntrainedParts()  # of the model that a command started from; each checkpoint gets them too
    write_model: Callable[[Path], None] | None = None  # writes the model to push, where a checkpoint's would not open
    _saved_files: frozenset[str] = frozenset()  # the model's own files in the latest checkpoint
    _staging: Path | None = None  # the folder that a checkpoint is being written to
    _filters_nan = False  # the user's `logging_nan_inf_filter`, while training has turned it off

    def __init__(
        self, model: nn.Module | None = None, args: TrainingArguments | None = None, *more: Any, **kwargs: Any
    ) -> None:
        # Every run saves on SIGTERM already, and Trainer's own handler would stay installed after the run.
        with replaced(args, enable_jit_checkpoint=False) if args else nullcontext():
            super().__init__(model, args, *more, **kwargs)
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = Secret(self.args.hub_token)
        set_direction_of_best_metric(self.args, self.eval_dataset)
        self._let_each_node_save(self.model)
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            keep_tied_tensors_together(self.accelerator)
        self.signals, self._losses = SaveOnSignal(), LossTracker(self.accelerator)
        for callback in (self._losses, self.signals, OnResume):
            self.add_callback(callback)
        self._tokens: Tensor | int = 0

    def _let_each_node_save(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.args.save_on_each_node:  # newer models write on the first rank alone, whatever Trainer asks
            model.should_save_on_this_rank = bool
        return model

    def call_model_init(self, trial: object = None) -> PreTrainedModel:
        return self._let_each_node_save(super().call_model_init(trial))

    def _overrides(self, *methods: str) -> bool:
        """Return whether the user has replaced one of these methods, in a subclass or by assignment."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(f"{__package__}."))
        return any(
            name in vars(self) or getattr(type(self), name, None) is not getattr(ours, name, None) for name in methods
        )

    def _batch_size(self) -> int:
        return self._train_batch_size  # `auto_find_batch_size` lowers this one, not the argument

    def global_batch_size(self) -> int:
        return self._batch_size() * self.args.gradient_accumulation_steps * self.args.world_size

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        parameters = () if self.model is None else self.model.parameters()  # None between the trials of a search
        if any(p.requires_grad and p.dtype == torch.float16 for p in parameters) and not self.is_deepspeed_enabled:
            raise UsageError(HALF_WEIGHTS)
        record, state = ResumeRecord(), dict[str, Any](global_step=0, log_history=[])
        if resume_from_checkpoint:
            checkpoint = find_checkpoint(self.args.output_dir, resume_from_checkpoint)
            state, record = read_json(checkpoint / STATE), ResumeRecord.read(checkpoint) or record
            if self.args.auto_find_batch_size:  # Trainer restores the batch size that was found, but after this check
                self._train_batch_size = state.get("train_batch_size") or self._batch_size()
            check_same_run(checkpoint, self._run_settings())
            resume_from_checkpoint = str(checkpoint)
        self._losses.restore(state["global_step"], record.losses, state["log_history"])
        self._spent_before, self._started, self._tokens = record.spent, time.monotonic(), 0
        # Trainer's filter waits for the device in each step. Only a user's `training_step` may rely on it.
        self._filters_nan = self.args.logging_nan_inf_filter
        unfiltered = replaced(self.args, logging_nan_inf_filter=self._filters_nan and self._overrides("training_step"))
        try:
            with (
                closing_bars(self),
                self.signals.listening(),
                environment_defaults(ONEDNN_CACHES),
                reusing_memory(self.args.device.type == "cpu"),
                unfiltered,
            ):
                output = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.callback_handler.train_dataloader = None  # ends persistent workers now; later it takes seconds each
        self.spent = self._total_spent()
        return output._replace(training_loss=output.metrics["train_loss"])

    def _next_batches(self, epoch_iterator: Iterator[Batch], count: int) -> list[Batch]:
        """Take a step's batches, and count their tokens. A resume of a finished run gets none, and so adds no step."""
        batches = list(islice(epoch_iterator, 0 if self.control.should_training_stop else count))
        self._tokens += sum(real_tokens(each).sum() for each in batches if "input_ids" in each and not is_filler(each))
        return batches

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(iter(self._next_batches(epoch_iterator, num_batches)), num_batches, device)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Tensor | float | None, *args: Any, **kwargs: Any
    ) -> None:
        """Take over the step's loss, and stop a run that is no longer finite before anything of it is saved."""
        self._losses.add(tr_loss, grad_norm, self.state.global_step)
        tr_loss.zero_()
        control = self.control
        is_due = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        if is_due and not self.state.is_hyper_param_search:  # a trial that diverges must fail alone, by its objective
            self._losses.check_finite(self.args)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None, *args: object, **kwargs: object) -> None:
        if self._losses.step == self.state.global_step:  # not so where a subclass keeps the steps' losses to itself
            if "loss" in logs and "learning_rate" in logs and start_time is not None:  # Trainer's call, not the user's
                logs["loss"] = self._losses.mean_since_last_log()
            elif "train_loss" in logs and "train_runtime" in logs:
                logs["train_loss"] = self._losses.mean_of_run()
        super().log(logs, start_time, *args, **kwargs)

    def _total_spent(self) -> dict[str, float]:
        """Return the tokens and seconds of the run, including those before a resume. Every rank must call this."""
        self.tokens_read = int(self.accelerator.reduce(torch.as_tensor(self._tokens, device=self.args.device), "sum"))
        now = {"tokens": self.tokens_read, "seconds": time.monotonic() - self._started}
        return {name: self._spent_before.get(name, 0) + amount for name, amount in now.items()}

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Run `Trainer`'s loop, and undo its cast of the model to 16 bits for `bf16_full_eval` or `fp16_full_eval`."""
        casts = self.args.bf16_full_eval or self.args.fp16_full_eval
        parameters = [(parameter, parameter.data) for parameter in self.model.parameters() if casts]
        buffers = [(m, *named) for m in self.model.modules() for named in m.named_buffers(recurse=False) if casts]
        filters_nan = self._filters_nan if self.is_in_train else self.args.logging_nan_inf_filter
        try:
            with environment_defaults(ONEDNN_CACHES), replaced(self.args, logging_nan_inf_filter=filters_nan):
                return super().evaluation_loop(*args, **kwargs)
        finally:
            for parameter, values in parameters:
                parameter.data = values
            for module, name, buffer in buffers:
                setattr(module, name, buffer)

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        name = (self.args.metric_for_best_model or "").removeprefix("eval_")
        if name and f"eval_{name}" not in metrics:
            found = ", ".join(key.removeprefix("eval_") for key in metrics)
            raise UsageError(f"metric_for_best_model is {name!r}, but this run measures only {found}")
        return super()._determine_best_metric(metrics, trial)

    # Saving

    def measure(self, dataset: Any) -> dict[str, float]:
        """Evaluate without affecting the run."""
        raise NotImplementedError

    def _run_settings(self) -> dict[str, object]:
        """Return the settings that a resume must not change. Their names are stored in checkpoints."""
        raise NotImplementedError

    def save_whole(self, output_dir: str | None) -> None:
        """Save the full model without pushing it. With sharded checkpoints, `save_model` would write nothing."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        self.save_model(output_dir, _internal_call=True)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """In a checkpoint, also note which files are the model, before the optimizer's state is saved beside them."""
        super().save_model(output_dir, _internal_call)
        if self._staging and output_dir and self.args.should_save:
            self._saved_files = frozenset(files_in(Path(output_dir))) - {TRAINING_ARGUMENTS}

    def _get_output_dir(self, trial: object) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Let Trainer write into a hidden folder, and rename that once every rank is done."""
        args, state, run_dir = self.args, self.state, Path(self._get_output_dir(trial))
        checkpoint, staging = run_dir / f"checkpoint-{state.global_step}", run_dir / f"{STAGING_PREFIX}checkpoint"
        for leftover in run_dir.glob(f"{STAGING_PREFIX}*") if args.should_save else ():
            shutil.rmtree(leftover, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        record = ResumeRecord(
            settings=self._run_settings(),
            plan=self.plan_record,
            losses=self._losses.totals(),
            spent=self._total_spent(),
        )
        self._staging, staged = staging, staging / checkpoint.name
        try:
            with writing(checkpoint, "; earlier checkpoints are untouched"):
                super()._save_checkpoint(model, trial)
                self.accelerator.wait_for_everyone()
                if state.best_model_checkpoint == str(staged):
                    state.best_model_checkpoint = str(checkpoint)
                if args.should_save:
                    state.save_to_json(str(staged / STATE))
                    record.write(staged)
                    if (staged / "config.json").exists() and any(staged.glob("model*.safetensors")):
                        self.untrained.write(staged)
                        self._saved_files = self._saved_files.union(self.untrained.files)
                    publish(staged, checkpoint)
                    delete_old_checkpoints(
                        checkpoint, args.save_total_limit, state.best_model_checkpoint, self.kept_step
                    )
            self.accelerator.wait_for_everyone()
        finally:
            self._staging = None
            if args.local_process_index == 0:  # each node may have a disk of its own
                shutil.rmtree(staging, ignore_errors=True)
        if args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.device.type == "mps":  # Trainer leaves out this generator, which draws the dropout there
            torch.save(torch.mps.get_rng_state(), Path(output_dir, _MPS_GENERATOR))

    # Pushing. Trainer uploads whatever lies in `output_dir`, which may be the user's data

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Push a finished checkpoint's model in the background, unless the last push is still under way."""
        if self._staging or not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        self.push_in_progress: PushInProgress = self.push_in_progress or PushInProgress()
        if self.args.hub_always_push or self.push_in_progress.is_done():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            checkpoint = Path(checkpoint_folder)
            write_model = self.write_model or partial(copy_files, checkpoint, self._saved_files)
            self.push_in_progress.jobs.append(push_checkpoint(checkpoint, write_model, self.hub_model_id, self.args))

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Let Trainer save and upload an empty folder of its own, and then copy what it saved to `output_dir`."""
        output, scratch = Path(self.args.output_dir).absolute(), tempfile.TemporaryDirectory(prefix="pcgmlm-push-")
        (folder := Path(scratch.name, output.name)).mkdir()  # the repository and the card are named after it
        try:
            with replaced(self.args, output_dir=str(folder)):
                pushed = super().push_to_hub(*args, **kwargs)
        finally:  # a failed upload must not cost the saved model
            shutil.copytree(folder, output, dirs_exist_ok=True)
        if isinstance(pushed, Future):
            pushed.add_done_callback(lambda _: scratch.cleanup())
        else:
            scratch.cleanup()
        return pushed

    # Resuming

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if checkpoint and self.args.device.type == "mps" and (path := Path(checkpoint, _MPS_GENERATOR)).is_file():
            torch.mps.set_rng_state(torch.load(path, weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Rename old tensors, and refuse missing ones. Trainer would skip both."""
        if not self.is_fsdp_enabled:
            check_weights(Path(resume_from_checkpoint), self.model)
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with self.model.register_load_state_dict_pre_hook(complete_state_dict):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.args.device.type == "cpu":  # older Trainers ask torch to load onto "cpu:0", which it cannot
            self.args._setup_devices = torch.device("cpu")
        requested = optimizer_settings(self.optimizer)
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except torch.OutOfMemoryError:
            raise
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise UsageError(f"optimizer.pt or scheduler.pt in {checkpoint} is damaged or unsafe to load") from error
        if checkpoint:
            refuse_changes(checkpoint, optimizer_settings(self.optimizer), requested)
