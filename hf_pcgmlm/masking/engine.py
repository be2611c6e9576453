"""The order of operations of every masking recipe, written once.

A sequence is cut into units (tokens or words), some units are selected, and each selected unit is corrupted. The same
functions run compiled on the state array of a `PCG32`, and as plain Python on any other generator. Their random draws
are a stable format: see docs/masking.md.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..pcg32 import DEFAULT_SEQ, PCG32, RandomSource, below, chance, reseed, state_words, uniform
from ..utils.jit import compiled, helper, leaf
from .recipe import IGNORE, Recipe

LONGEST_SPAN = 10
# Geometric with p = 0.2, cut at 10 words: length k weighs 0.8^(k-1), scaled to integers so that ports agree exactly.
SPAN_WEIGHTS = np.array([4**k * 5 ** (LONGEST_SPAN - 1 - k) for k in range(LONGEST_SPAN)])
SPAN_TOTAL = int(SPAN_WEIGHTS.sum())

USE_MASK, USE_RANDOM, KEEP = 0, 1, 2  # the ways to corrupt a unit
NO_POOL = np.empty(0, np.int64)
NO_KEYS = np.empty(0, np.uint64)
NO_WORDS = np.empty((0, 0), np.bool_)


class Params(NamedTuple):
    """A recipe and its vocabulary, in the plain numbers that compiled code takes."""

    mask_rate: float
    mask_below: float
    random_below: float
    mask_id: int
    vocab: int
    spans: bool
    exact: bool
    cap: int  # 0 for none


@leaf
def _draw_action(rng: RandomSource, params: Params) -> int:
    a = uniform(rng)
    return USE_MASK if a < params.mask_below else USE_RANDOM if a < params.random_below else KEEP


@leaf
def _corrupt(
    rng: RandomSource, params: Params, pool: ndarray, action: int, inputs: ndarray, labels: ndarray, unit: ndarray
) -> None:
    for t in range(unit[0], unit[1]):
        labels[t] = inputs[t]
        if action == USE_MASK:
            inputs[t] = params.mask_id
        elif action == USE_RANDOM:
            inputs[t] = pool[below(rng, len(pool))] if len(pool) else below(rng, params.vocab)


@leaf
def _find_units(special: ndarray, continues: ndarray, row: int, units: ndarray) -> int:
    """Write the row's half-open units to `units`, and count them. A special position ends a word."""
    count, in_word = 0, False
    for t in range(special.shape[1]):
        if not special[row, t]:
            units[count, 0] = t  # kept only if the count goes up, which avoids a branch that is hard to predict
            count += 1 - (in_word & continues[row, t]) if len(continues) else 1
            units[count - 1, 1] = t + 1
        in_word = not special[row, t]
    return count


@leaf
def _mask_each(
    rng: RandomSource, params: Params, pool: ndarray, inputs: ndarray, labels: ndarray, units: ndarray
) -> None:
    for u in range(len(units)):
        if chance(rng, params.mask_rate):
            _corrupt(rng, params, pool, _draw_action(rng, params), inputs, labels, units[u])


@helper
def _select_counted(rng: RandomSource, params: Params, units: ndarray) -> ndarray:
    """Take candidates in random order while they fit a budget of tokens. Returns a flag for each unit."""
    candidates = np.empty(len(units), np.int64)
    count = tokens = 0
    for u in range(len(units)):
        if params.exact or chance(rng, params.mask_rate):
            candidates[count] = u
            count += 1
            tokens += units[u, 1] - units[u, 0]
    budget = max(1, int(np.rint(params.mask_rate * tokens))) if params.exact else tokens
    if params.cap:
        budget = min(budget, params.cap)
    selected = np.zeros(len(units), np.bool_)
    for i in range(count):
        if budget == 0:
            break
        j = i + below(rng, count - i)
        u = candidates[j]
        candidates[j] = candidates[i]
        if units[u, 1] - units[u, 0] <= budget:
            budget -= units[u, 1] - units[u, 0]
            selected[u] = True
    return selected


@helper
def _span_lengths(rng: RandomSource, mask_rate: float, words: int) -> ndarray:
    """Lengths whose expected sum is exactly `mask_rate * words`.

    Whether to go on is settled before a length is drawn, so the lengths stay geometric. Going on with probability
    budget / E[max(budget, length)] makes the stops short of the budget cancel the spans that pass it.
    """
    lengths = np.empty(words, np.int64)
    count, free, budget = 0, words, mask_rate * words
    while budget > 0:
        if budget < LONGEST_SPAN:
            reach = 0.0
            for k in range(LONGEST_SPAN):
                reach += SPAN_WEIGHTS[k] * max(budget, float(min(k + 1, free)))
            if uniform(rng) * reach >= budget * SPAN_TOTAL:
                break
        draw, length = below(rng, SPAN_TOTAL), 0
        while draw >= 0:
            draw -= SPAN_WEIGHTS[length]
            length += 1
        lengths[count] = min(length, free)
        budget -= lengths[count]
        free -= lengths[count]
        count += 1
    return lengths[:count]


@leaf
def _mask_spans(
    rng: RandomSource, params: Params, pool: ndarray, inputs: ndarray, labels: ndarray, units: ndarray, lengths: ndarray
) -> None:
    """Place the spans from a random word, wrapping around the end, so that every word is equally likely."""
    if len(lengths) == 0:
        return
    free = len(units) - lengths.sum()
    gap = 1 if free >= len(lengths) else 0  # keeps spans from merging, where there is room
    slots = len(lengths) + free - gap * len(lengths)
    word = below(rng, len(units))
    for span in range(len(lengths)):
        while below(rng, slots) >= len(lengths) - span:
            slots -= 1
            word += 1
        slots -= 1
        action = _draw_action(rng, params)
        for k in range(lengths[span]):
            _corrupt(rng, params, pool, action, inputs, labels, units[(word + k) % len(units)])
        word += lengths[span] + gap


def _mask_rows(rng: RandomSource, keys: ndarray, params: Params, pool: ndarray, batch: tuple[ndarray, ...]) -> None:
    inputs, labels, special, continues = batch
    units = np.empty((inputs.shape[1], 2), np.int64)
    for row in range(len(inputs)):
        if len(keys):
            reseed(rng, keys[row], np.uint64(DEFAULT_SEQ))
        count = _find_units(special, continues, row, units)
        row_inputs, row_labels = inputs[row], labels[row]
        row_labels[:] = IGNORE
        if params.spans:
            lengths = _span_lengths(rng, params.mask_rate, count)
            _mask_spans(rng, params, pool, row_inputs, row_labels, units[:count], lengths)
        elif params.exact or params.cap:
            for u in np.flatnonzero(_select_counted(rng, params, units[:count])):
                _corrupt(rng, params, pool, _draw_action(rng, params), row_inputs, row_labels, units[u])
        else:
            _mask_each(rng, params, pool, row_inputs, row_labels, units[:count])


_mask_rows_compiled = compiled(_mask_rows)


def compiled_source(source: PCG32 | ndarray) -> tuple[ndarray, ndarray]:
    """The state array and the keys that a kernel takes, for one running generator or for one key per sequence."""
    return (np.zeros(2, np.uint64), source) if isinstance(source, ndarray) else (state_words(source), NO_KEYS)


def mask_rows(
    ids: ndarray,
    special: ndarray,
    recipe: Recipe,
    mask_id: int,
    vocab: int,
    source: RandomSource | ndarray,
    continues: ndarray = NO_WORDS,
    pool: ndarray = NO_POOL,
) -> tuple[ndarray, ndarray]:
    """Mask (B, T) int64 ids in place; returns them and the labels.

    `source` is a generator that continues from sequence to sequence, or one key per sequence. `continues` marks the
    positions that belong to the word before them. `pool` holds the ids for random replacement; empty means all.
    """
    params = Params(
        float(recipe.mlm_probability),
        float(recipe.mask_replace_prob),
        float(recipe.mask_replace_prob + recipe.random_replace_prob),
        int(mask_id),
        int(vocab),
        bool(recipe.span_mask),
        bool(recipe.exact_count),
        int(recipe.max_predictions or 0),
    )
    labels = np.empty_like(ids)
    batch = ids, labels, special, continues
    if type(source) is PCG32 or isinstance(source, ndarray):  # a subclass may override the draws
        _mask_rows_compiled(*compiled_source(source), params, pool, batch)
    else:
        _mask_rows(source, NO_KEYS, params, pool, batch)
    return ids, labels
