"""The losses of classifiers. Each sums over a batch, and says how many terms that was."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from ..masking.recipe import IGNORE

# The targets in a batch. It has either labels or a teacher's soft targets, and with those perhaps its hidden states.
LABELS, SOFT_TARGETS, TEACHER_STATES = TARGETS = ("labels", "soft_targets", "teacher_states")
Targets = Mapping[str, Tensor]


@dataclass(frozen=True)
class Loss(ABC):
    smoothing: float = 0.0
    logit_offset: Tensor | float = 0.0  # is added to the logits, so that rare labels get a wider margin
    label_variance: float = 1.0  # divides a regression's loss
    states_weight: float = 2.0  # of the error in a teacher's hidden states, beside that in the labels

    @abstractmethod
    def summed(self, logits: Tensor, targets: Targets) -> Tensor: ...

    def count(self, targets: Targets) -> int:
        """Return the number that the sum is to be divided by."""
        return _values(targets).numel()

    def __call__(self, outputs: ModelOutput, targets: Targets, attention_mask: Tensor | None = None) -> Tensor:
        """Return the summed loss of a training batch."""
        total = self.summed(outputs.logits.float() + self.logit_offset, targets)
        if TEACHER_STATES not in targets:
            return total
        error = _states_error(outputs.hidden_states[0], targets[TEACHER_STATES][attention_mask != 0].float())
        return total + self.states_weight * error * self.count(targets)


def _states_error(predicted: Tensor, wanted: Tensor) -> Tensor:
    """Return the mean squared error over the tokens that the teacher has seen. The others have zeros as states."""
    is_seen = wanted.any(-1)
    return ((predicted.float() - wanted).square().mean(-1) * is_seen).sum() / is_seen.sum().clamp(min=1)


def _values(targets: Targets) -> Tensor:
    return targets[SOFT_TARGETS] if SOFT_TARGETS in targets else targets[LABELS]


class CrossEntropy(Loss):
    """For one label of a text, or of each token. A label of -100 has no loss, and nor has a soft target of zeros."""

    def summed(self, logits: Tensor, targets: Targets) -> Tensor:
        logits = logits.reshape(-1, logits.shape[-1])
        if SOFT_TARGETS not in targets:
            return F.cross_entropy(logits, targets[LABELS].view(-1), reduction="sum", label_smoothing=self.smoothing)
        wanted = targets[SOFT_TARGETS].float().view_as(logits)
        losses = F.cross_entropy(logits, wanted, reduction="none", label_smoothing=self.smoothing)
        return losses.masked_fill(~wanted.any(-1), 0).sum()

    def count(self, targets: Targets) -> int:
        has_target = targets[SOFT_TARGETS].any(-1) if SOFT_TARGETS in targets else targets[LABELS] != IGNORE
        return int(has_target.sum())


class BinaryCrossEntropy(Loss):
    def summed(self, logits: Tensor, targets: Targets) -> Tensor:
        smoothed = _values(targets) * (1 - self.smoothing) + self.smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="sum")


class SquaredError(Loss):
    def summed(self, logits: Tensor, targets: Targets) -> Tensor:
        return (logits.view(-1) - _values(targets).view(-1)).square().sum() / self.label_variance
