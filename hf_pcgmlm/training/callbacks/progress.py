"""Progress of a run, in time: a bar on a terminal, and a few plain lines in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ...utils.display import duration

_LINES, _LONGEST_SILENCE, _SHORTEST_SILENCE = 5, 600, 10  # the lines of a run in a log file, and their seconds apart


class _Progress(TrainerCallback):
    """Shows no step total, since a budget changes that as it goes."""

    def __init__(self, has_bar: bool) -> None:
        self.has_bar = has_bar
        self.bar: tqdm | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.began, self.first_step, self.printed = time.monotonic(), state.global_step, 0.0
        self.figures: dict[str, str] = {}
        hidden = not (self.has_bar and state.is_world_process_zero)
        self.bar = tqdm(total=1.0, bar_format="{bar:20} {desc}", disable=hidden, leave=False)

    def on_log(self, args: TrainingArguments, *_: object, logs: dict[str, float], **__: object) -> None:
        chosen = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        if self.bar is not None:
            if chosen in logs and chosen not in self.figures:  # the first evaluation is shown at once
                self.printed = 0.0
            self.figures |= {name: f"{name} {logs[name]:.3f}" for name in ("loss", chosen) if name in logs}

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self.bar is None or not state.is_world_process_zero or not self.figures:
            return
        spent, steps = time.monotonic() - self.began, max(1, state.global_step - self.first_step)
        left = spent * (state.max_steps - state.global_step) / steps
        line = f"{duration(spent)} done, about {duration(left)} left: {', '.join(self.figures.values())}"
        interval = min(_LONGEST_SILENCE, max(_SHORTEST_SILENCE, (spent + left) / _LINES))
        if self.has_bar:
            self.bar.set_description_str(line, refresh=False)
            self.bar.update(state.global_step / state.max_steps - self.bar.n)
        elif not self.printed or spent > self.printed + interval:
            self.printed = spent
            print(line, file=sys.stderr)

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


def shorten_logs(trainer: Trainer) -> None:
    """Replace Trainer's bars and its dicts of logs, in a notebook too."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "NotebookProgressCallback" or type(callback) in (
            ProgressCallback,
            PrinterCallback,
        ):
            trainer.remove_callback(callback)
            trainer.add_callback(_Progress(has_bar=type(callback) is not PrinterCallback))


@contextmanager
def closing_bars(trainer: Trainer) -> Iterator[None]:
    """Close the bars that are left open when a run ends early, so that no error is printed into one."""
    try:
        yield
    finally:
        for callback in trainer.callback_handler.callbacks:
            for name in ("prediction_bar", "training_bar", "bar") * isinstance(callback, ProgressCallback | _Progress):
                if (bar := getattr(callback, name, None)) is not None:
                    bar.close()
                    setattr(callback, name, None)
