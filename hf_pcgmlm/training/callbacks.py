"""What runs beside the training loop: signal handling, progress, the reported loss, and freezing an encoder."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm.auto import tqdm
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..utils.display import duration
from .devices import max_over_ranks
from .loader import is_filler
from .objectives import Batch, real_tokens

logger = logging.getLogger(__name__)


class SaveOnSignal(TrainerCallback):
    def __init__(self) -> None:
        self.enabled = True
        self.how_to_continue: Callable[[int], str] = lambda step: "Continue with resume_from_checkpoint."
        self.received = 0
        self.agreed = 0  # the signal that all ranks know of
        self.saved = 0  # the step whose checkpoint this rank is to announce

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.received = self.agreed = self.saved = 0
        listens = self.enabled and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if listens else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if self.saved:
                logger.warning("Stopped, and saved checkpoint-%d. %s", self.saved, self.how_to_continue(self.saved))
        if self.received:  # it came after the last step
            _exit_for(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.agreed = max_over_ranks(int(self.received))
        if self.agreed:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.agreed:
            if state.is_world_process_zero:
                self.saved = state.global_step
            _exit_for(self.agreed)


def _exit_for(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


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
            for name in (
                ("prediction_bar", "training_bar", "bar") if isinstance(callback, ProgressCallback | _Progress) else ()
            ):
                if (bar := getattr(callback, name, None)) is not None:
                    bar.close()
                    setattr(callback, name, None)


class FreezeEncoder(TrainerCallback):
    """For the first `steps` steps only the head is updated, and with `trains_embeddings` the token embeddings too.

    Over as many steps again, the encoder's updates grow to their full size. At full size from the start, they would
    undo much of what it knows, as training without a warm-up does.

    The updates are made and then scaled back. Changing `requires_grad` on the way would break DDP and compilation.
    """

    def __init__(self, model: PreTrainedModel, steps: int, trains_embeddings: bool) -> None:
        self.model, self.steps, self.trains_embeddings = model, steps, trains_embeddings
        self._before: list[tuple[Tensor, Tensor]] = []

    def on_pre_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step < 2 * self.steps:
            trained = self.model.get_input_embeddings().weight if self.trains_embeddings else None
            frozen = (parameter for parameter in self.model.base_model.parameters() if parameter is not trained)
            self._before = [(parameter, parameter.detach().clone()) for parameter in frozen]

    @torch.no_grad()
    def on_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        share = max(0, state.global_step + 1 - self.steps) / self.steps
        while self._before:
            parameter, before = self._before.pop()
            parameter.copy_(before.lerp_(parameter, share))


_NEVER = 2**62


def count_labels_and_tokens(batches: Sequence[Batch]) -> Tensor:
    """Return both counts for a step's batches, as one tensor on the CPU."""
    counts = torch.zeros(2, dtype=torch.long)
    for batch in batches:
        if not is_filler(batch):
            labelled = batch["labels"] != IGNORE
            real = real_tokens(batch) if "input_ids" in batch else labelled
            counts += torch.stack([labelled.sum(), real.sum()]).to("cpu")
    return counts


def share_of_step(mean: Tensor, labels: Tensor, total: Tensor | int) -> Tensor:
    """Turn a batch's mean loss, which is NaN without labels, into its share of the mean over `total` labels."""
    own = (labels != IGNORE).sum()
    return torch.where(own > 0, mean, 0.0) * own / torch.as_tensor(total).clamp(min=1)


class LossTracker(TrainerCallback):
    """Sums the steps' losses across resumes, which `Trainer` does not, and notes the first that is not finite.

    Both stay on the device until they are read. Every rank must call the methods that read.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.restore(0, {}, [])

    def restore(self, step: int, stored: Mapping[str, float], history: Sequence[dict[str, float]]) -> None:
        """Continue at `step` from a checkpoint's sums. If it has none, rebuild them from its logged losses."""
        logs = [(0, 0.0), *((entry["step"], entry["loss"]) for entry in history if "loss" in entry)]
        known = sum((now - then) * loss for (then, _), (now, loss) in pairwise(logs))
        self._initial = step, stored or {"logged": known, "logged_steps": logs[-1][0], "since": 0.0, "since_step": step}
        self.on_train_begin()

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Reset the sums, since `auto_find_batch_size` begins a run again after each failed attempt."""
        self.step, self.sums = self._initial[0], dict(self._initial[1])
        self._on_device: Tensor | float = 0.0
        self._first_not_finite: Tensor | int = _NEVER

    def add(self, loss: Tensor, grad_norm: Tensor | float | None, step: int) -> None:
        self.step = step
        self._on_device = self._on_device + loss.to(torch.float32 if loss.is_mps else torch.float64)
        if (
            grad_norm is not None and self.accelerator.scaler is None
        ):  # a scaler overflows on purpose, and skips the step
            loss = loss + 0 * (grad_norm.to_local() if hasattr(grad_norm, "to_local") else grad_norm)
        self._first_not_finite = torch.where(loss.isfinite(), _NEVER, step).clamp(max=self._first_not_finite)

    def check_finite(self, args: TrainingArguments) -> None:
        if (step := -max_over_ranks(-int(self._first_not_finite))) != _NEVER:
            raise UsageError(
                f"the loss or its gradient was not finite at step {step}, so the run stopped. Nothing was saved "
                f"since then, and earlier checkpoints are untouched. Try a learning rate below {args.learning_rate:g}"
                + (", or --bf16 for --fp16" if args.fp16 else "")
            )

    def totals(self) -> dict[str, float]:
        if torch.is_tensor(self._on_device):
            self.sums["since"] += float(self.accelerator.reduce(self._on_device, "mean"))
            self._on_device = 0.0
        return self.sums

    def mean_since_last_log(self) -> float:
        sums = self.totals()
        loss, steps = sums["since"], self.step - sums["since_step"]
        sums |= {"logged": sums["logged"] + loss, "logged_steps": sums["logged_steps"] + steps}
        sums |= {"since": 0.0, "since_step": self.step}
        return loss / max(1, steps)

    def mean_of_run(self) -> float:
        self.mean_since_last_log()
        return self.sums["logged"] / max(1, self.sums["logged_steps"])
