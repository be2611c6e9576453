"""The cross-entropy of logits, together with its gradient."""

import numpy as np

from .compiling import LANES, Indices, Matrix, Rows, kernel, task
from .threads import WORK_PER_ELEMENT, Threads, in_parallel
from .vectors import LOG2_E, exp2, filled, if_less, largest, load, store, total


@task
def _loss_task(i: int, _: int, losses: Matrix, logits: Matrix, labels: Indices, weight: float) -> None:
    label, width, peaks, sums = labels[i], logits.shape[1], filled(-np.inf), filled(0.0)
    if label < 0:
        losses[i, 0], logits[i] = 0, 0
        return
    for j in range(0, width, LANES):
        values = load(logits, i, j, -np.inf)
        peaks = if_less(peaks, values, values, peaks)
    peak, target = largest(peaks), logits[i, label]
    for j in range(0, width, LANES):
        odds = exp2((load(logits, i, j, -np.inf) - peak) * LOG2_E)
        store(logits, i, j, odds)
        sums += odds
    losses[i, 0], scale = (peak - target + np.log(total(sums))) * weight, weight / total(sums)
    for j in range(0, width, LANES):
        store(logits, i, j, load(logits, i, j) * scale)
    logits[i, label] -= weight


@kernel
def cross_entropy(threads: Threads, losses: Rows, logits: Rows, labels: Indices, weight: float) -> None:
    """Write each row's loss times `weight`, and replace the logits by its gradient. A negative label has no loss."""
    if losses.shape != (len(logits), 1) or len(labels) != len(logits):
        raise ValueError("the shapes of a loss do not fit")
    for label in labels:
        if label >= logits.shape[1]:
            raise ValueError("a label is outside the vocabulary")
    in_parallel(threads, logits.size * WORK_PER_ELEMENT, _loss_task, len(logits), (losses, logits, labels, weight))
