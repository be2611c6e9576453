"""Progress of a run: a bar on a terminal, plain lines in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ...utils.display import duration

_SHOWN = ("eval_loss", "eval_accuracy", "eval_discriminator_auc")


def _evaluation_line(args: TrainingArguments, step: int, logs: dict[str, float]) -> str:
    chosen = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
    names = _SHOWN if chosen == "eval_loss" else ("eval_loss", chosen)
    return f"step {step}: " + ", ".join(f"{name} {logs[name]:.3f}" for name in names if name in logs)


class _Bar(ProgressCallback):
    def on_prediction_step(self, *args: object, **kwargs: object) -> None:
        if self.training_bar is None:  # no bar within a bar
            super().on_prediction_step(*args, **kwargs)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: object, logs: dict[str, float], **_: object
    ) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix_str(f"loss {logs['loss']:.3f}")
        elif self.training_bar is not None and "eval_loss" in logs:
            tqdm.write(_evaluation_line(args, state.global_step, logs), file=sys.stderr)


class _Lines(TrainerCallback):
    began: tuple[float, int] | None = None  # the time and the step, while it trains

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.began = time.monotonic(), state.global_step

    def on_train_end(self, *_: object, **__: object) -> None:
        self.began = None

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: object, logs: dict[str, float], **_: object
    ) -> None:
        if self.began is None or not state.is_world_process_zero:
            return
        step = state.global_step
        if "loss" in logs:
            left = (time.monotonic() - self.began[0]) * (state.max_steps - step) / max(1, step - self.began[1])
            print(f"step {step} of {state.max_steps}: loss {logs['loss']:.3f}, {duration(left)} left", file=sys.stderr)
        elif "eval_loss" in logs:
            print(_evaluation_line(args, step, logs), file=sys.stderr)


def end_notebook_bar(trainer: Trainer) -> None:
    """Remove the notebook's bar and table after training, or a later evaluation would draw them again."""
    for callback in trainer.callback_handler.callbacks:
        if type(callback).__name__ == "NotebookProgressCallback":  # importing it needs IPython
            trainer.remove_callback(callback)


def set_bar_total(trainer: Trainer, total: int) -> None:
    """Change the total of the progress bar, in a terminal or a notebook."""
    for callback in trainer.callback_handler.callbacks:
        for name in ("training_bar", "training_tracker"):
            if (bar := getattr(callback, name, None)) is not None:
                bar.total = total


def shorten_logs(trainer: Trainer) -> None:
    for upstream, shorter in ((ProgressCallback, _Bar), (PrinterCallback, _Lines)):
        if trainer.pop_callback(upstream):
            trainer.add_callback(shorter)


@contextmanager
def closing_bars(trainer: Trainer) -> Iterator[None]:
    """Close the bars that Trainer leaves open when a run ends early, so that no error is printed into one."""
    try:
        yield
    finally:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback):
                for bar in (callback.prediction_bar, callback.training_bar):
                    if bar is not None:
                        bar.close()
                callback.prediction_bar = callback.training_bar = None
