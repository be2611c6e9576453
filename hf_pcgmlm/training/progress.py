"""Trainer's progress bar, with one short line for each log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def closing_bars(trainer: Any) -> Iterator[None]:
    """Trainer leaves its bars open when a run ends early, and the message that says why would land in one."""
    try:
        yield
    finally:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback):
                for bar in (callback.prediction_bar, callback.training_bar):
                    if bar is not None:
                        bar.close()
                callback.prediction_bar = callback.training_bar = None
