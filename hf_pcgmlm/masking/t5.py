"""T5's span corruption: each span is replaced by a sentinel in the input, and goes to the target."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..errors import UsageError
from ..pcg32 import DEFAULT_SEQ, PCG32, RandomSource, below, reseed
from ..utils.jit import compiled, helper
from .engine import compiled_source


class SpanSettings(NamedTuple):
    density: float
    mean_span: float
    sentinels: ndarray
    eos_id: int


@helper
def _partition(rng: RandomSource, total: int, parts: int) -> ndarray:
    """Positive sizes that add up to `total`, each such split equally likely."""
    sizes = np.ones(parts, np.int64)
    part = 0
    for places in range(total - 1, 0, -1):
        cut = below(rng, places) < parts - 1 - part
        sizes[part] += 1 - cut
        part += cut
    return sizes


@helper
def _select(rng: RandomSource, special: ndarray, density: float, mean_span: float) -> ndarray:
    selected = np.zeros(len(special), np.bool_)
    eligible, count = np.empty(len(special), np.int64), 0
    for t in range(len(special)):
        eligible[count] = t
        count += 1 - special[t]
    if count < 2:
        return selected
    noise = min(max(int(np.rint(count * density)), 1), count - 1)
    spans = min(max(int(np.rint(noise / mean_span)), 1), count - noise)
    noisy = _partition(rng, noise, spans)
    clean = _partition(rng, count - noise, spans)
    at = 0
    for span in range(spans):
        at += clean[span]
        for _ in range(noisy[span]):
            selected[eligible[at]] = True
            at += 1
    return selected


@compiled
def _corrupt_rows(
    rng: ndarray, keys: ndarray, ids: ndarray, real: ndarray, special: ndarray, settings: SpanSettings
) -> tuple[ndarray, ndarray, ndarray]:
    density, mean_span, sentinels, eos_id = settings
    rows, width = ids.shape
    inputs = np.empty((rows, width), np.int64)
    targets = np.empty((rows, 2 * width + 1), np.int64)
    sizes = np.zeros((rows, 3), np.int64)  # input length, target length, spans
    for row in range(rows):
        if len(keys):
            reseed(rng, keys[row], np.uint64(DEFAULT_SEQ))
        selected = _select(rng, special[row], density, mean_span)
        input_end = target_end = spans = 0
        inside = False
        for t in range(width):
            if not real[row, t]:
                continue
            if selected[t]:
                if not inside:
                    inputs[row, input_end] = targets[row, target_end] = sentinels[min(spans, len(sentinels) - 1)]
                    input_end += 1
                    target_end += 1
                    spans += 1
                targets[row, target_end] = ids[row, t]
                target_end += 1
            else:
                inputs[row, input_end] = ids[row, t]
                input_end += 1
            inside = selected[t]
        targets[row, target_end] = eos_id
        sizes[row, 0], sizes[row, 1], sizes[row, 2] = input_end, target_end + 1, spans
    return inputs, targets, sizes


def corrupt_spans(
    ids: ndarray, real: ndarray, special: ndarray, settings: SpanSettings, source: PCG32 | ndarray
) -> tuple[ndarray, ndarray, list[int], list[int]]:
    """Corrupt (B, T) ids. Returns the inputs and the targets, left-aligned in wider arrays, and the lengths of both.

    `source` is a running generator, or one key per sequence.
    """
    inputs, targets, sizes = _corrupt_rows(*compiled_source(source), ids, real, special, settings)
    if (needed := sizes[:, 2].max()) > len(settings.sentinels):
        raise UsageError(
            f"a sequence needs {needed} sentinels and the tokenizer has {len(settings.sentinels)}; "
            "use shorter sequences, a lower noise_density or a longer mean_noise_span_length"
        )
    return inputs, targets, sizes[:, 0].tolist(), sizes[:, 1].tolist()
