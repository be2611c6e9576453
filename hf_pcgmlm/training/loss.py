"""The training loss: what a step divides it by, and the means that a run reports."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments

from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..objectives.base import Batch, real_tokens
from .distributed import max_over_ranks
from .loader import is_filler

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
