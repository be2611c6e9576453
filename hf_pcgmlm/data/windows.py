"""The one way to read a sequence that is longer than a model reads well: in windows that overlap."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

WINDOWS = "windows"  # in a long sequence: where its long text starts and ends, a window's room for it, and the stride
_MAX_OVERLAP = 64  # tokens
Sequence = Mapping[str, Any]


def in_windows(sequence: Sequence, first: int, last: int, length: int, overlap: float = 0.5) -> dict[str, Any]:
    """Mark a sequence for windows of `length`. Each repeats the tokens before `first` and those from `last` on."""
    room = last - first - (excess := len(sequence["input_ids"]) - length)
    stride = room - min(int(overlap * room), _MAX_OVERLAP)
    return {**sequence, WINDOWS: (first, last, room, stride)} if excess > 0 else dict(sequence)


def windows_of(sequence: Sequence) -> list[tuple[Sequence, slice]]:
    """Return each window, without labels, and its tokens that lie deeper in it than in any other.

    Those tokens, joined, are the whole sequence.
    """
    inputs = {name: value for name, value in sequence.items() if name not in (WINDOWS, "labels")}
    if WINDOWS not in sequence:
        return [(inputs, slice(None))]
    first, last, room, stride = sequence[WINDOWS]
    starts = [*range(first, last - room, stride), last - room]
    turns = [0, *((left + room + right) // 2 for left, right in pairwise(starts)), len(sequence["input_ids"])]
    return [
        (
            {name: [*x[:first], *x[start : start + room], *x[last:]] for name, x in inputs.items()},
            slice(low + first - start, high + first - start),
        )
        for start, (low, high) in zip(starts, pairwise(turns), strict=True)
    ]


def pooled(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Pool a classifier's (windows, labels) logits.

    A regression takes the mean. Labels take the log of the mean odds, so that one sure window decides, and many that
    lean the same way count too.
    """
    if config.problem_type == "regression" or (config.num_labels == 1 and not config.problem_type):
        return logits.mean(0)
    return logits.logsumexp(0) - math.log(len(logits))
