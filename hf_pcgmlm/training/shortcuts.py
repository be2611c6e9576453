"""Cheaper steps for most of a new model's run on a CPU. The last steps and every evaluation are exact."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..model.ops.loss import Candidates
from ..objectives.base import Batch
from ..pcg32 import PCG32, hash_ints

# Each shortcut is taken while the learning rate is above this share of its peak. That is a function of the step alone,
# also in a run whose total changes, so a resume and the card's command take the same shortcuts.
_SAMPLED_ABOVE, _HALVED_ABOVE = 1 / 6, 2 / 3
_LEAST_CANDIDATES = 1999  # with the label, a quarter of 8,000
_HALVED_LENGTH = 128  # tokens. Shorter halves cost more in loss than they save in time


class Shortcuts(TrainerCallback):
    """A sampled softmax, and sequences that attend within their two halves. Neither changes a mask.

    A step's candidates follow from the seed and the step, so they are the same for any split of its batch.
    """

    def __init__(self, token_counts: ArrayLike, halves: bool) -> None:
        """A token's chance to be one of the candidates grows with the root of its count, up to 1."""
        weights, self.halves, self.share, self.key = np.sqrt(np.asarray(token_counts) + 1.0), halves, 0.0, 0
        self.size = max(_LEAST_CANDIDATES, len(weights) // 4 - 1)
        for _ in range(20):
            weights *= self.size / np.minimum(weights, 1).sum()
            self.chances = np.minimum(weights, 1)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, optimizer: torch.optim.Optimizer, **__: object
    ) -> None:
        self.share = optimizer.param_groups[0]["lr"] / (args.learning_rate or 1.0)
        self.key = hash_ints(args.seed, state.global_step)

    def candidates(self, device: torch.device) -> Candidates | None:
        """Draw by systematic sampling, which gives each token its chance and every step the same number of them."""
        if self.share <= _SAMPLED_ABOVE or 2 * self.size > len(self.chances):
            return None
        ends = self.chances.cumsum()
        ids = np.searchsorted(ends, (np.arange(self.size) + PCG32(self.key).uniform()) * (ends[-1] / self.size))
        return Candidates(
            torch.tensor(ids, device=device), torch.tensor(self.chances[ids], device=device).log().float()
        )

    def shortened(self, batch: Batch) -> Batch:
        length = batch["labels"].shape[1]
        if not self.halves or self.share <= _HALVED_ABOVE or length < _HALVED_LENGTH or length % 2:
            return batch
        return {name: values.reshape(-1, length // 2) for name, values in batch.items()}
