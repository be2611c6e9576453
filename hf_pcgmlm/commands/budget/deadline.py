"""Keeping to a budget when the machine's speed changes, by correcting the total number of steps during the run.

Until the learning rate begins to decay, the steps so far are those of a run planned for any total, so the total moves
freely. A later correction is recorded in `earlier_totals`. Either way, the final flags repeat the run without a clock.
"""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass

from datasets import Dataset
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ...config.resolve import RunConfig
from ...training.base import BaseTrainer
from ...training.callbacks.schedule import set_factor
from ...training.distributed import broadcast
from ..common.arguments import Schedule
from ..common.length import finishing_total, record_schedule, schedule_factor

_CHECK_SHARE, _TOLERATED_SHARE = 0.005, 0.01  # of the budget: the time between checks, and the miss that is left alone
_CHECKS_PER_ESTIMATE = 7  # their median ignores a checkpoint, an evaluation or a compilation
_TOLERATED_SHARE_OF_DECAY = 0.15  # of the steps that remain. A smaller miss may be noise, and can be corrected later
_LARGE_SPEED_CHANGE = 1.5  # a factor. Beyond it, evaluation cannot be assumed to follow the steps, and is timed again


@dataclass(frozen=True)
class Deadline:
    """What the budget has measured."""

    ends_at: float  # by `time.monotonic`
    budget: float
    seconds_per_step: float
    evaluation_seconds: float  # of all evaluations during training
    final_evaluation_seconds: float
    closing_seconds: float  # to save and exit. That runs on one thread, so a busy core hardly slows it
    most_steps: int
    evaluation_sample: Dataset | None = None  # None if evaluation cannot be timed cheaply during the run
    seconds_per_eval_example: float = 0.0


def can_correct_total(config: RunConfig, args: TrainingArguments) -> bool:
    """Return whether the step total may change mid-run. It may not if anything but our own schedule depends on it."""
    follows_total = config.values.get("final_mlm_probability") is not None or args.load_best_model_at_end
    has_own_schedule = config.run.decay_share is not None and not config.run.earlier_totals
    return has_own_schedule and not follows_total and not args.deepspeed_plugin


class KeepToBudget(TrainerCallback):
    """Changes the total of `schedule` and of the trainer. The first process's clock decides for all."""

    def __init__(self, deadline: Deadline, schedule: Schedule, trainer: BaseTrainer) -> None:
        self.deadline, self.schedule, self.trainer = deadline, schedule, trainer
        self.step_times: deque[float] = deque(maxlen=_CHECKS_PER_ESTIMATE)
        self.last_check: tuple[int, float] | None = None  # its step and its time
        self.next_check = 1
        self.evaluation_slowdown, self.step_time_at_evaluation = 1.0, deadline.seconds_per_step

    def attach(self) -> None:
        """Join the trainer, and tell it the most steps that the run may take, since it fixes its epochs early."""
        self.trainer.args.max_steps = self.deadline.most_steps
        self.trainer.callback_handler.callbacks.insert(0, self)  # the others then see the right total

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._apply()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        step = state.global_step
        if step != self.next_check or step >= self.schedule.steps:
            return
        seconds = self._time_steps(step)
        if self.deadline.evaluation_sample is not None and broadcast(self._speed_has_changed(seconds)):
            self._time_evaluation(self.deadline.evaluation_sample, step, seconds)
        total, self.next_check = broadcast(self._decide(step, seconds))
        if total != self.schedule.steps:
            history = self.schedule.config.run.earlier_totals or []
            if history or step > self._decay_start(min(total, self.schedule.steps)):
                history = [*history, self.schedule.steps, step]
            self.schedule.change_total(total, history)
            self._apply()

    def _apply(self) -> None:
        trainer = self.trainer
        trainer.args.max_steps = trainer.state.max_steps = self.schedule.steps
        record_schedule(self.schedule, trainer)
        set_factor(trainer.lr_scheduler, schedule_factor(self.schedule))

    def _decay_start(self, total: int) -> int:
        return total - int((self.schedule.config.run.decay_share or 0) * total)

    def _time_steps(self, step: int) -> float:
        """The seconds that a step has taken lately."""
        now = time.monotonic()
        if self.last_check:
            self.step_times.append((now - self.last_check[1]) / (step - self.last_check[0]))
        self.last_check = step, now
        return statistics.median(self.step_times or [0.0]) or self.deadline.seconds_per_step

    def _speed_has_changed(self, seconds: float) -> bool:
        change = seconds / self.step_time_at_evaluation
        return len(self.step_times) == _CHECKS_PER_ESTIMATE and max(change, 1 / change) > _LARGE_SPEED_CHANGE

    def _time_evaluation(self, sample: Dataset, step: int, seconds_per_step: float) -> None:
        start = time.monotonic()
        with self.trainer.accelerator.autocast():
            self.trainer.measure(sample)
        now = time.monotonic()
        self.evaluation_slowdown = (now - start) / len(sample) / self.deadline.seconds_per_eval_example
        self.step_time_at_evaluation, self.last_check = seconds_per_step, (step, now)

    def _decide(self, step: int, seconds: float) -> tuple[int, int]:
        """The total from here on, and the step of the next check, if a step takes this many seconds."""
        deadline, total = self.deadline, self.schedule.steps
        next_check = step + math.ceil(_CHECK_SHARE * deadline.budget / seconds)
        if len(self.step_times) < _CHECKS_PER_ESTIMATE or not any(self.step_times):
            return total, next_check

        evaluating = deadline.final_evaluation_seconds + deadline.evaluation_seconds * (1 - step / total)
        seconds_left = deadline.ends_at - deadline.closing_seconds - time.monotonic()
        remaining = seconds_left / seconds - evaluating * self.evaluation_slowdown / self.step_time_at_evaluation
        is_decaying = bool(self.schedule.config.run.earlier_totals) or step > self._decay_start(total)
        fewest = step + 1 if is_decaying else min(total, finishing_total(step))  # a run never ends without a decay
        wanted = max(fewest, min(step + int(remaining), deadline.most_steps))
        tolerated = _TOLERATED_SHARE * deadline.budget / seconds
        if is_decaying or step > self._decay_start(wanted):
            tolerated = max(tolerated, _TOLERATED_SHARE_OF_DECAY * (total - step))
        return wanted if abs(wanted - total) > tolerated else total, next_check
