"""The op order of every recipe, written once.

A row is cut into units, some units are picked, and each pick is corrupted. The same functions run compiled on a
`PCG32`, and as plain Python on any other generator. Their draws are a format: see docs/masking.md.
"""

from typing import Any, NamedTuple

import numpy as np

from ..pcg32 import DEFAULT_SEQ, PCG32, Generator, below, chance, reseed, state_words, uniform
from ..utils.jit import compiled, helper, leaf
from .recipe import IGNORE, Recipe

LONGEST_SPAN = 10
# Geometric with p = 0.2, cut at 10 words: length k weighs 0.8^(k-1), scaled to integers so that ports agree exactly.
SPAN_WEIGHTS = np.array([4**k * 5 ** (LONGEST_SPAN - 1 - k) for k in range(LONGEST_SPAN)])
SPAN_TOTAL = int(SPAN_WEIGHTS.sum())

SHOW_MASK, SHOW_RANDOM, SHOW_ITSELF = 0, 1, 2
NO_POOL = np.empty(0, np.int64)
NO_KEYS = np.empty(0, np.uint64)
NO_WORDS = np.empty((0, 0), np.bool_)


class Plan(NamedTuple):
    """A recipe and its vocabulary, in the plain numbers that compiled code takes."""

    rate: float
    mask_below: float
    random_below: float
    mask_id: int
    vocab: int
    spans: bool
    exact: bool
    cap: int  # 0 for none


@leaf
def _decide(rng: Any, plan: Plan) -> int:
    a = uniform(rng)
    return SHOW_MASK if a < plan.mask_below else SHOW_RANDOM if a < plan.random_below else SHOW_ITSELF


@leaf
def _corrupt(
    rng: Any, plan: Plan, pool: np.ndarray, show: int, shown: np.ndarray, labels: np.ndarray, unit: np.ndarray
) -> None:
    for t in range(unit[0], unit[1]):
        labels[t] = shown[t]
        if show == SHOW_MASK:
            shown[t] = plan.mask_id
        elif show == SHOW_RANDOM:
            shown[t] = pool[below(rng, len(pool))] if len(pool) else below(rng, plan.vocab)


@leaf
def _find_units(special: np.ndarray, continues: np.ndarray, row: int, units: np.ndarray) -> int:
    """Write the row's half-open units to `units`, and count them. A special position ends a word."""
    count, in_word = 0, False
    for t in range(special.shape[1]):
        if not special[row, t]:
            units[count, 0] = t  # stands only if the count goes up, which spares a branch that is hard to predict
            count += 1 - (in_word & continues[row, t]) if len(continues) else 1
            units[count - 1, 1] = t + 1
        in_word = not special[row, t]
    return count


@leaf
def _mask_each(
    rng: Any, plan: Plan, pool: np.ndarray, shown: np.ndarray, labels: np.ndarray, units: np.ndarray
) -> None:
    for u in range(len(units)):
        if chance(rng, plan.rate):
            _corrupt(rng, plan, pool, _decide(rng, plan), shown, labels, units[u])


@helper
def _pick_counted(rng: Any, plan: Plan, units: np.ndarray) -> np.ndarray:
    """Take candidates in random order while they fit a budget of tokens. Returns a flag for each unit."""
    candidates = np.empty(len(units), np.int64)
    count = tokens = 0
    for u in range(len(units)):
        if plan.exact or chance(rng, plan.rate):
            candidates[count] = u
            count += 1
            tokens += units[u, 1] - units[u, 0]
    budget = max(1, int(np.rint(plan.rate * tokens))) if plan.exact else tokens
    if plan.cap:
        budget = min(budget, plan.cap)
    picked = np.zeros(len(units), np.bool_)
    for i in range(count):
        if budget == 0:
            break
        j = i + below(rng, count - i)
        u = candidates[j]
        candidates[j] = candidates[i]
        if units[u, 1] - units[u, 0] <= budget:
            budget -= units[u, 1] - units[u, 0]
            picked[u] = True
    return picked


@helper
def _span_lengths(rng: Any, rate: float, words: int) -> np.ndarray:
    """Lengths whose expected sum is exactly `rate * words`.

    Whether to go on is settled before a length is drawn, so the lengths stay geometric. Going on with probability
    budget / E[max(budget, length)] makes the stops short of the budget cancel the spans that pass it.
    """
    lengths = np.empty(words, np.int64)
    count, free, budget = 0, words, rate * words
    while budget > 0:
        if budget < LONGEST_SPAN:
            reach = 0.0
            for k in range(LONGEST_SPAN):
                reach += SPAN_WEIGHTS[k] * max(budget, float(min(k + 1, free)))
            if uniform(rng) * reach >= budget * SPAN_TOTAL:
                break
        ticket, length = below(rng, SPAN_TOTAL), 0
        while ticket >= 0:
            ticket -= SPAN_WEIGHTS[length]
            length += 1
        lengths[count] = min(length, free)
        budget -= lengths[count]
        free -= lengths[count]
        count += 1
    return lengths[:count]


@leaf
def _mask_spans(
    rng: Any,
    plan: Plan,
    pool: np.ndarray,
    shown: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Lay the spans round the row as a ring, from a random word, so that every word is as likely as any other."""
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
        show = _decide(rng, plan)
        for k in range(lengths[span]):
            _corrupt(rng, plan, pool, show, shown, labels, units[(word + k) % len(units)])
        word += lengths[span] + gap


def _mask_rows(
    rng: Any,
    keys: np.ndarray,
    plan: Plan,
    pool: np.ndarray,
    shown: np.ndarray,
    labels: np.ndarray,
    special: np.ndarray,
    continues: np.ndarray,
) -> None:
    units = np.empty((shown.shape[1], 2), np.int64)
    for row in range(len(shown)):
        if len(keys):
            reseed(rng, keys[row], np.uint64(DEFAULT_SEQ))
        count = _find_units(special, continues, row, units)
        row_shown, row_labels = shown[row], labels[row]
        row_labels[:] = IGNORE
        if plan.spans:
            _mask_spans(rng, plan, pool, row_shown, row_labels, units[:count], _span_lengths(rng, plan.rate, count))
        elif plan.exact or plan.cap:
            for u in np.flatnonzero(_pick_counted(rng, plan, units[:count])):
                _corrupt(rng, plan, pool, _decide(rng, plan), row_shown, row_labels, units[u])
        else:
            _mask_each(rng, plan, pool, row_shown, row_labels, units[:count])


_mask_rows_compiled = compiled(_mask_rows)


def compiled_source(source: PCG32 | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state and the row keys that a kernel takes, for one running generator or for a key a row."""
    if isinstance(source, np.ndarray):
        return np.zeros(2, np.uint64), source
    return state_words(source), NO_KEYS


def mask_rows(
    ids: np.ndarray,
    special: np.ndarray,
    recipe: Recipe,
    mask_id: int,
    vocab: int,
    source: Generator | np.ndarray,
    continues: np.ndarray = NO_WORDS,
    pool: np.ndarray = NO_POOL,
) -> tuple[np.ndarray, np.ndarray]:
    """Mask (B, T) int64 ids in place; returns them and the labels.

    `source` is a generator that runs on from row to row, or one key a row. `continues` marks the positions that
    belong to the word before them. `pool` holds the ids that a random pick may show, where not all may.
    """
    plan = Plan(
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
    arrays = pool, ids, labels, special, continues
    if type(source) is PCG32 or isinstance(source, np.ndarray):  # a subclass may override the draws
        _mask_rows_compiled(*compiled_source(source), plan, *arrays)
    else:
        _mask_rows(source, NO_KEYS, plan, *arrays)
    return ids, labels
