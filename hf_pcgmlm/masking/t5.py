"""T5's span corruption: spans leave the input for a sentinel each, and make up the target."""

from typing import Any

import numpy as np

from ..errors import UsageError
from ..pcg32 import DEFAULT_SEQ, PCG32, below, reseed
from ..utils.jit import compiled, helper
from .engine import compiled_source


@helper
def _partition(rng: Any, total: int, parts: int) -> np.ndarray:
    """Positive sizes that add up to `total`, each such split equally likely."""
    sizes = np.ones(parts, np.int64)
    part = 0
    for places in range(total - 1, 0, -1):
        cut = below(rng, places) < parts - 1 - part
        sizes[part] += 1 - cut
        part += cut
    return sizes


@helper
def _pick(rng: Any, special: np.ndarray, density: float, mean_span: float) -> np.ndarray:
    picked = np.zeros(len(special), np.bool_)
    eligible, count = np.empty(len(special), np.int64), 0
    for t in range(len(special)):
        eligible[count] = t
        count += 1 - special[t]
    if count < 2:
        return picked
    noise = min(max(int(np.rint(count * density)), 1), count - 1)
    spans = min(max(int(np.rint(noise / mean_span)), 1), count - noise)
    noisy = _partition(rng, noise, spans)
    clean = _partition(rng, count - noise, spans)
    at = 0
    for span in range(spans):
        at += clean[span]
        for _ in range(noisy[span]):
            picked[eligible[at]] = True
            at += 1
    return picked


@compiled
def _corrupt_rows(
    rng: np.ndarray,
    keys: np.ndarray,
    ids: np.ndarray,
    real: np.ndarray,
    special: np.ndarray,
    density: float,
    mean_span: float,
    sentinels: np.ndarray,
    eos_id: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, width = ids.shape
    inputs = np.empty((rows, width), np.int64)
    targets = np.empty((rows, 2 * width + 1), np.int64)
    sizes = np.zeros((rows, 3), np.int64)  # input length, target length, spans
    for row in range(rows):
        if len(keys):
            reseed(rng, keys[row], np.uint64(DEFAULT_SEQ))
        picked = _pick(rng, special[row], density, mean_span)
        shown = told = spans = 0
        inside = False
        for t in range(width):
            if not real[row, t]:
                continue
            if picked[t]:
                if not inside:
                    inputs[row, shown] = targets[row, told] = sentinels[min(spans, len(sentinels) - 1)]
                    shown, told, spans = shown + 1, told + 1, spans + 1
                targets[row, told] = ids[row, t]
                told += 1
            else:
                inputs[row, shown] = ids[row, t]
                shown += 1
            inside = picked[t]
        targets[row, told] = eos_id
        sizes[row, 0], sizes[row, 1], sizes[row, 2] = shown, told + 1, spans
    return inputs, targets, sizes


def corrupt_spans(
    ids: np.ndarray,
    real: np.ndarray,
    special: np.ndarray,
    density: float,
    mean_span: float,
    sentinels: np.ndarray,
    eos_id: int,
    source: PCG32 | np.ndarray,
) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
    """The inputs and targets of (B, T) ids, at the start of wider rows, and the lengths of both.

    `source` is a running generator, or one key a row.
    """
    inputs, targets, sizes = _corrupt_rows(
        *compiled_source(source), ids, real, special, float(density), float(mean_span), sentinels, int(eos_id)
    )
    if (needed := sizes[:, 2].max()) > len(sentinels):
        raise UsageError(
            f"a row needs {needed} sentinels and the tokenizer has {len(sentinels)}; "
            "use shorter rows, a lower noise_density or a longer mean_noise_span_length"
        )
    return inputs, targets, sizes[:, 0].tolist(), sizes[:, 1].tolist()
