"""Trainer's progress bar, with one short line for each log."""

import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback

_SHOWN = ("eval_loss", "eval_accuracy", "eval_discriminator_auc")


class _Progress(ProgressCallback):
    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.training_bar is None:  # a bar within a bar garbles a log file
            super().on_prediction_step(*args, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix_str(f"loss {logs['loss']:.3f}")
        elif self.training_bar is not None and "eval_loss" in logs:
            figures = ", ".join(f"{name} {logs[name]:.3f}" for name in _SHOWN if name in logs)
            tqdm.write(f"step {state.global_step}: {figures}", file=sys.stderr)


def shorten_logs(trainer: Any) -> None:
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_Progress)
