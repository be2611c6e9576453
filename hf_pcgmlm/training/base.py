"""What both of our trainers watch over in a step and in an evaluation."""

import time
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..errors import UsageError
from ..objectives.base import real_tokens
from .callbacks.finite_check import FiniteCheck
from .callbacks.interrupts import SaveOnSignal
from .callbacks.loss_tracker import LossTracker
from .loader import FILLER
from .secret import Secret

LOWER_IS_BETTER = ("loss", "perplexity", "mse")  # the ends of our metrics' names; the others are to be raised
HALF_WEIGHTS = "float16 weights cannot be trained: Adam's sums underflow in them. Keep them float32, and pass --fp16"


class _BestMetricExists(TrainerCallback):
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        name = (args.metric_for_best_model or "loss").removeprefix("eval_")
        found = [key.removeprefix("eval_") for key in metrics]
        if args.metric_for_best_model and "loss" in found and name not in found:
            raise UsageError(f"metric_for_best_model is {name!r}, but this run measures only {', '.join(found)}")


class BaseTrainer(Trainer):
    """Stops at a value that is not finite, counts its loss and tokens, and saves on Ctrl-C and SIGTERM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.args
        if isinstance(given.hub_token, str):
            given.hub_token = Secret(given.hub_token)
        if (given.metric_for_best_model or "").endswith(LOWER_IS_BETTER[1:]):  # Trainer knows that of losses alone
            given.greater_is_better = False
        given.logging_nan_inf_filter = False  # it hides what the guard stops, and reads from the device in each step
        self._signals, self._guard = SaveOnSignal(), FiniteCheck(getattr(self.accelerator, "scaler", None) is not None)
        for callback in (self._signals, self._guard, _BestMetricExists):  # the guard follows all that ask for a save
            self.add_callback(callback)
        self._losses = LossTracker(lambda loss: self.accelerator.reduce(loss, "mean"))
        self._spent_before: dict[str, float] = {}
        self._tokens: Any = 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        halves = (p.requires_grad and p.dtype == torch.float16 for p in self.model.parameters())
        if not self.is_deepspeed_enabled and any(halves):
            raise UsageError(HALF_WEIGHTS)
        self._started, self._tokens = time.monotonic(), 0
        with self._signals.listening():
            output = super().train(*args, **kwargs)
        self.spent = self._tally()
        return output._replace(training_loss=output.metrics["train_loss"])

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "input_ids" in inputs and FILLER not in inputs:
            self._tokens += real_tokens(inputs).sum()
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._guard.note(loss, self.state.global_step)
        self._losses.add(loss)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs:
            logs["loss"] = self._losses.since_the_last_log(self.state.global_step)
        elif "train_loss" in logs and "train_runtime" in logs:
            logs["train_loss"] = self._losses.of_the_run(self.state.global_step)
        super().log(logs, *args, **kwargs)

    def _tally(self) -> dict[str, float]:
        """What the run has cost since its first start. Every rank calls this."""
        self.tokens_read = int(self.accelerator.reduce(torch.as_tensor(self._tokens, device=self.args.device), "sum"))
        now = {"tokens": self.tokens_read, "seconds": time.monotonic() - self._started}
        return {name: self._spent_before.get(name, 0) + amount for name, amount in now.items()}

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """For a full evaluation in 16 bits Trainer rounds the model itself, so its tensors are put back after."""
        rounds = self.args.bf16_full_eval or self.args.fp16_full_eval
        parameters = [(parameter, parameter.data) for parameter in self.model.parameters()] if rounds else []
        buffers = [(m, *named) for m in self.model.modules() for named in m.named_buffers(recurse=False) if rounds]
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            for parameter, values in parameters:
                parameter.data = values
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
