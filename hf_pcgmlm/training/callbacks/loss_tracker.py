"""The training loss that a run reports. Trainer's own starts from nothing at a resume."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class LossTracker:
    """MetricSums of the steps' losses: those since the last log on the device, and the others as numbers."""

    def __init__(self, mean_over_ranks: Callable[[Tensor], Tensor]) -> None:
        self.mean_over_ranks = mean_over_ranks
        self.open(0, {}, [])

    def open(self, step: int, stored: Mapping[str, float], history: Sequence[dict[str, Any]]) -> None:
        """At `step`, from a checkpoint's record. Where that has no sums, the steps that were logged must do."""
        logs = [(0, 0.0), *((entry["step"], entry["loss"]) for entry in history if "loss" in entry)]
        known = sum((now - then) * loss for (then, _), (now, loss) in zip(logs, logs[1:], strict=False))
        self.sums = dict(stored or {"logged": known, "logged_steps": logs[-1][0], "since": 0.0, "since_step": step})
        self._fresh: Any = None

    def add(self, loss: Tensor) -> None:
        loss = loss.detach().to(torch.float32 if loss.is_mps else torch.float64)
        self._fresh = loss if self._fresh is None else self._fresh + loss

    def settled(self) -> dict[str, float]:
        """For a checkpoint. Like the two below, every rank calls it."""
        if self._fresh is not None:
            self.sums["since"] += float(self.mean_over_ranks(self._fresh))
            self._fresh = None
        return self.sums

    def since_the_last_log(self, step: int) -> float:
        sums = self.settled()
        loss, steps = sums["since"], step - sums["since_step"]
        sums |= {"logged": sums["logged"] + loss, "logged_steps": sums["logged_steps"] + steps}
        sums |= {"since": 0.0, "since_step": step}
        return loss / max(1, steps)

    def of_the_run(self, step: int) -> float:
        self.since_the_last_log(step)
        return self.sums["logged"] / max(1, self.sums["logged_steps"])
