"""A run's length and its learning rate, which follow a list of breakpoints where the length has changed.

A budget's clock, finishing early and extending all change the total through `Schedule.replanned`. The flags
`--max_steps` and `--earlier_totals` store the result, and so repeat the run exactly.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers import get_scheduler

from ..errors import as_usage_error
from ..options.base import Values
from ..options.training import TrainingOptions

Factor = Callable[[int], float]  # from a step to its share of the peak learning rate


class Breakpoint(NamedTuple):
    earlier_total: int
    step: int  # the last at which that total held


def finishing_total(step: int) -> int:
    """Return a total that leaves a short decay: a tenth as many steps as have been trained."""
    return step + math.ceil(step / 10)


@dataclass(frozen=True)
class Schedule:
    options: TrainingOptions  # which give the warm-up and the shape
    total: int  # 0 for a stream without `max_steps`
    breakpoints: tuple[Breakpoint, ...] = ()
    total_with_last_batches: int | None = None  # the decay is a share of this, where `dataloader_drop_last` cuts it

    @classmethod
    def of(cls, options: TrainingOptions, examples: int | None, processes: int) -> "Schedule":
        """Return the schedule that the options describe. `examples` is None for a stream."""
        pairs = options.earlier_totals or []
        breakpoints = tuple(map(Breakpoint, pairs[::2], pairs[1::2]))
        if options.max_steps or examples is None:
            return cls(options, options.max_steps or 0, breakpoints)
        epochs = options.num_train_epochs or 0
        total = math.ceil(epochs * math.ceil(examples / options.global_batch_size(processes)))
        if not options.dataloader_drop_last:
            return cls(options, total, breakpoints)
        batches = examples // (options.per_device_train_batch_size * processes)
        return cls(
            options, math.ceil(epochs * math.ceil(batches / options.gradient_accumulation_steps)), breakpoints, total
        )

    @property
    def earlier_totals(self) -> list[int] | None:
        return [number for each in self.breakpoints for number in each] or None

    @property
    def warmup_steps(self) -> int:
        warmup = self.options.warmup_steps or 0
        return int(warmup) or math.ceil(warmup * self.total)

    def decay_start(self, total: int) -> int:
        """Return the step up to which a run of this total has the learning rate that any longer run has."""
        share = self.options.decay_share
        return self.warmup_steps if share is None else total - int(share * total)

    @property
    def kept_step(self) -> int | None:
        """The step whose checkpoint a longer run would continue from: the last before the first decay."""
        if not self.options.decay_share or self.options.save_strategy == "no":
            return None
        if not self.breakpoints:
            return self.total - self._decay_steps(self.total_with_last_batches or self.total)
        first = self.breakpoints[0]
        return min(self.decay_start(first.earlier_total), first.step)

    def _decay_steps(self, total: int) -> int:
        return int((self.options.decay_share or 0) * total)

    def _scheduler(self, total: int) -> tuple[str, Any]:
        if self.options.decay_share is None:
            return self.options.lr_scheduler_type or "linear", self.options.lr_scheduler_kwargs
        return "warmup_stable_decay", {"num_decay_steps": self._decay_steps(total)}

    def planned_for(self, total: int) -> Factor | None:
        """Return what Trainer gives a run of this total, or None for a scheduler that reacts to metrics."""
        kind, keywords = self._scheduler(total)
        optimizer = torch.optim.SGD([torch.zeros(())], self.options.learning_rate or 1.0)
        warmup = replace(self, total=total).warmup_steps
        with as_usage_error("lr_scheduler_type and lr_scheduler_kwargs", ValueError, TypeError):
            keywords = json.loads(keywords) if isinstance(keywords, str) else keywords
            scheduler = get_scheduler(kind, optimizer, warmup, total, keywords)
        return scheduler.lr_lambdas[0] if hasattr(scheduler, "lr_lambdas") else None

    def factor(self) -> Factor:
        """Return the learning rate of each step.

        Where the total grew, the run moves to the schedule of the new total. Where it shrank, the learning rate falls
        in a straight line from where it was to zero.
        """
        planned = self.planned_for(self.total) or (lambda step: 1.0)
        if not self.breakpoints:
            return planned
        earlier_total, changed_at = self.breakpoints[-1]
        before = Schedule(self.options, earlier_total, self.breakpoints[:-1]).factor()

        def factor(step: int) -> float:
            if step <= changed_at:
                return before(step)
            if self.total > earlier_total:
                return planned(step)
            return before(changed_at) * max(0, self.total - step) / max(1, self.total - changed_at)

        return factor

    def last_common_step(self, total: int, up_to: int) -> int:
        """Return the last step until which this schedule is that of a run planned for another total."""
        own, other = self.factor(), Schedule(self.options, total).factor()
        return next((step for step in range(up_to + 1) if own(step) != other(step)), up_to + 1) - 1

    def replanned(self, step: int, total: int) -> "Schedule":
        """Return the schedule with another total from this step on.

        No breakpoint is needed if the steps so far are those of a run that was planned for the new total.
        """
        planned = Schedule(self.options, total)
        has_room_to_decay = self.warmup_steps < total and planned.factor()(total) < 1
        if self.last_common_step(total, step) == step and (total > self.total or has_room_to_decay):
            return planned
        return Schedule(self.options, total, (*self.breakpoints, Breakpoint(self.total, step)))

    def trainer_arguments(self) -> Values:
        """Return the fields of `TrainingArguments` that follow from the total."""
        values: dict[str, object] = {}
        if self.options.decay_share is not None:
            kind, keywords = self._scheduler(self.total_with_last_batches or self.total)
            values |= {"lr_scheduler_type": kind, "lr_scheduler_kwargs": keywords}
        # Trainer stores these intervals in steps, and on a resume would take a share of the run for a changed value.
        names = (
            ["logging_steps"] if self.options.load_best_model_at_end else ["logging_steps", "eval_steps", "save_steps"]
        )
        for name in names:
            interval = self.options.as_dict().get(name) or 0
            if self.total and 0 < interval < 1:
                values[name] = math.ceil(interval * self.total)
        return values
