"""The training loss that a run reports. `Trainer`'s own restarts from zero on a resume."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import TrainerCallback


class LossTracker(TrainerCallback):
    """Sums the steps' losses on the device until they are needed. Every rank must call the methods that read."""

    def __init__(self, mean_over_ranks: Callable[[Tensor], Tensor]) -> None:
        self.mean_over_ranks = mean_over_ranks
        self.restore(0, {}, [])

    def restore(self, step: int, stored: Mapping[str, float], history: Sequence[dict[str, float]]) -> None:
        """Continue at `step` from a checkpoint's sums. If it has none, rebuild them from its logged losses."""
        logs = [(0, 0.0), *((entry["step"], entry["loss"]) for entry in history if "loss" in entry)]
        known = sum((now - then) * loss for (then, _), (now, loss) in zip(logs, logs[1:], strict=False))
        self._initial = dict(stored or {"logged": known, "logged_steps": logs[-1][0], "since": 0.0, "since_step": step})
        self.on_train_begin()

    def on_train_begin(self, *_: object, **__: object) -> None:
        """`auto_find_batch_size` begins a run again after each failed attempt."""
        self.sums = dict(self._initial)
        self._on_device: Tensor | None = None

    def add(self, loss: Tensor) -> None:
        loss = loss.detach().to(torch.float32 if loss.is_mps else torch.float64)
        self._on_device = loss if self._on_device is None else self._on_device + loss

    def totals(self) -> dict[str, float]:
        if self._on_device is not None:
            self.sums["since"] += float(self.mean_over_ranks(self._on_device))
            self._on_device = None
        return self.sums

    def mean_since_last_log(self, step: int) -> float:
        sums = self.totals()
        loss, steps = sums["since"], step - sums["since_step"]
        sums |= {"logged": sums["logged"] + loss, "logged_steps": sums["logged_steps"] + steps}
        sums |= {"since": 0.0, "since_step": step}
        return loss / max(1, steps)

    def mean_of_run(self, step: int) -> float:
        self.mean_since_last_log(step)
        return self.sums["logged"] / max(1, self.sums["logged_steps"])
