"""The checks and counters that the pretraining and fine-tuning trainers share."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..config.defaults import LOWER_IS_BETTER
from ..errors import UsageError
from ..model.ops.linear import limited_onednn_caches
from ..objectives.base import Batch, real_tokens
from ..utils.attributes import replaced
from .arguments import Secret
from .callbacks.finite_check import FiniteCheck
from .callbacks.interrupts import SaveOnSignal
from .callbacks.loss_tracker import LossTracker
from .loader import is_filler

HALF_WEIGHTS = "float16 weights cannot be trained: Adam's sums underflow in them. Keep them float32, and pass --fp16"
logger = logging.getLogger(__name__)


class BaseTrainer(Trainer):
    """Stops at a value that is not finite, counts its loss and tokens, and saves on Ctrl-C and SIGTERM."""

    def __init__(
        self, model: nn.Module | None = None, args: TrainingArguments | None = None, *more: Any, **kwargs: Any
    ) -> None:
        # Every run saves on SIGTERM already, and Trainer's own handler would stay installed after the run.
        with replaced(args, enable_jit_checkpoint=False) if args else nullcontext():
            super().__init__(model, args, *more, **kwargs)
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = Secret(self.args.hub_token)
        self._set_direction_of_best_metric()
        self._signals = SaveOnSignal()
        self._finite_check = FiniteCheck(scaled=getattr(self.accelerator, "scaler", None) is not None)
        self._losses = LossTracker(lambda loss: self.accelerator.reduce(loss, "mean"))
        for callback in (self._losses, self._signals, self._finite_check):  # the check must follow a save request
            self.add_callback(callback)
        self._spent_before: dict[str, float] = {}
        self._tokens: Tensor | int = 0
        self._eval_filters_nan = False

    def _set_direction_of_best_metric(self) -> None:
        """`TrainingArguments` sets `greater_is_better` for every name but a loss, even for the metrics added here."""
        name = (self.args.metric_for_best_model or "").removeprefix("eval_")
        prefixes = ["", *(f"{key}_" for key in self.eval_dataset)] if isinstance(self.eval_dataset, dict) else [""]
        if any(name.removeprefix(prefix) in LOWER_IS_BETTER[1:] for prefix in prefixes):
            self.args.greater_is_better = False
        elif self.args.greater_is_better and name.endswith(LOWER_IS_BETTER[1:]) and "neg" not in name:
            logger.warning("A higher %s counts as better; if it is not, set greater_is_better=False.", name)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        parameters = () if self.model is None else self.model.parameters()  # None between the trials of a search
        if any(p.requires_grad and p.dtype == torch.float16 for p in parameters) and not self.is_deepspeed_enabled:
            raise UsageError(HALF_WEIGHTS)
        self._started, self._tokens = time.monotonic(), 0
        step = partial(self._tracked_step, self.training_step)  # around any override, which need not call super()
        with (
            self._signals.listening(),
            limited_onednn_caches(),
            replaced(self, training_step=step, _eval_filters_nan=self.args.logging_nan_inf_filter),
            replaced(self.args, logging_nan_inf_filter=False),  # it hides NaN, and waits for the device in each step
        ):
            output = super().train(*args, **kwargs)
        self.spent = self._total_spent()
        return output._replace(training_loss=output.metrics["train_loss"])

    def _run_step(self, step: Callable[[], Tensor], inputs: Batch) -> Tensor:
        return step()

    def _tracked_step(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Batch, *args: object
    ) -> Tensor:
        step = partial(training_step, model, inputs, *args)
        if is_filler(inputs):
            backward = self.accelerator.backward
            with replaced(self.accelerator, backward=lambda loss, **options: backward(loss * 0, **options)):
                loss = torch.zeros_like(self._run_step(step, inputs))
        else:
            if "input_ids" in inputs:
                self._tokens += real_tokens(inputs).sum()
            loss = self._run_step(step, inputs)
        self._finite_check.note(loss, self.state.global_step)
        self._losses.add(loss)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None, *args: object, **kwargs: object) -> None:
        if "loss" in logs and "learning_rate" in logs and start_time is not None:  # Trainer's call, not the user's
            logs["loss"] = self._losses.mean_since_last_log(self.state.global_step)
        elif "train_loss" in logs and "train_runtime" in logs:
            logs["train_loss"] = self._losses.mean_of_run(self.state.global_step)
        super().log(logs, start_time, *args, **kwargs)

    def _total_spent(self) -> dict[str, float]:
        """The tokens and seconds of the whole run, including those before a resume. Every rank must call this."""
        self.tokens_read = int(self.accelerator.reduce(torch.as_tensor(self._tokens, device=self.args.device), "sum"))
        now = {"tokens": self.tokens_read, "seconds": time.monotonic() - self._started}
        return {name: self._spent_before.get(name, 0) + amount for name, amount in now.items()}

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """For a full evaluation in 16 bits `Trainer` casts the model in place, so its tensors are restored after."""
        casts = self.args.bf16_full_eval or self.args.fp16_full_eval
        parameters = [(parameter, parameter.data) for parameter in self.model.parameters() if casts]
        buffers = [(m, *named) for m in self.model.modules() for named in m.named_buffers(recurse=False) if casts]
        try:
            filters_nan = self._eval_filters_nan or self.args.logging_nan_inf_filter
            with limited_onednn_caches(), replaced(self.args, logging_nan_inf_filter=filters_nan):
                return super().evaluation_loop(*args, **kwargs)
        finally:
            for parameter, values in parameters:
                parameter.data = values
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
