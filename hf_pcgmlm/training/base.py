"""The checks and counters that the pretraining and fine-tuning trainers share."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..config.defaults import LOWER_IS_BETTER
from ..errors import UsageError
from ..model.ops.linear import limit_onednn_caches
from ..objectives.base import Batch, real_tokens
from .arguments import Secret
from .callbacks.finite_check import FiniteCheck
from .callbacks.interrupts import SaveOnSignal
from .callbacks.loss_tracker import LossTracker
from .loader import FILLER

HALF_WEIGHTS = "float16 weights cannot be trained: Adam's sums underflow in them. Keep them float32, and pass --fp16"


class _BestMetricExists(TrainerCallback):
    def on_evaluate(self, args: TrainingArguments, *_: object, metrics: dict[str, float], **__: object) -> None:
        name = (args.metric_for_best_model or "loss").removeprefix("eval_")
        found = [key.removeprefix("eval_") for key in metrics]
        if "loss" in found and name not in found:
            raise UsageError(f"metric_for_best_model is {name!r}, but this run measures only {', '.join(found)}")


class BaseTrainer(Trainer):
    """Stops at a value that is not finite, counts its loss and tokens, and saves on Ctrl-C and SIGTERM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        limit_onednn_caches()
        super().__init__(*args, **kwargs)
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = Secret(self.args.hub_token)
        if (self.args.metric_for_best_model or "").endswith(LOWER_IS_BETTER[1:]):  # Trainer knows only of losses
            self.args.greater_is_better = False
        self.args.logging_nan_inf_filter = False  # the filter hides NaN, and waits for the device in each step
        self._signals = SaveOnSignal()
        self._finite_check = FiniteCheck(scaled=getattr(self.accelerator, "scaler", None) is not None)
        for callback in (self._signals, self._finite_check, _BestMetricExists):  # the check must follow a save request
            self.add_callback(callback)
        self._losses = LossTracker(lambda loss: self.accelerator.reduce(loss, "mean"))
        self._spent_before: dict[str, float] = {}
        self._tokens: Tensor | int = 0

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        is_half = any(p.requires_grad and p.dtype == torch.float16 for p in self.model.parameters())
        if is_half and not self.is_deepspeed_enabled:
            raise UsageError(HALF_WEIGHTS)
        self._started, self._tokens = time.monotonic(), 0
        with self._signals.listening():
            output = super().train(*args, **kwargs)
        self.spent = self._total_spent()
        return output._replace(training_loss=output.metrics["train_loss"])

    def training_step(self, model: nn.Module, inputs: Batch, *args: Tensor | None, **kwargs: Tensor | None) -> Tensor:
        if "input_ids" in inputs and FILLER not in inputs:
            self._tokens += real_tokens(inputs).sum()
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._finite_check.note(loss, self.state.global_step)
        self._losses.add(loss)
        return loss

    def log(self, logs: dict[str, float], *args: float | None, **kwargs: float | None) -> None:
        if "loss" in logs and "learning_rate" in logs:
            logs["loss"] = self._losses.mean_since_last_log(self.state.global_step)
        elif "train_loss" in logs and "train_runtime" in logs:
            logs["train_loss"] = self._losses.mean_of_run(self.state.global_step)
        super().log(logs, *args, **kwargs)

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
            return super().evaluation_loop(*args, **kwargs)
        finally:
            for parameter, values in parameters:
                parameter.data = values
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
