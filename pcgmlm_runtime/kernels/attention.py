"""Self-attention on sequences that lie end to end, with rotary positions, a window and dropout.

A task is one head of one sequence. It takes a few queries at a time, so its memory is linear in the length, and the
backward pass computes the weights again. Scores have a row for each key and a column for each query: a softmax then
runs down the columns, with a query in each lane of a vector.
"""

from typing import Annotated

import numpy as np
from numba import types
from numba.extending import register_jitable

from .buffers import AHEAD, clear, copy, parts_of, scratch
from .compiling import LANES, Indices, Matrix, Rows, helper, inlined, kernel, task
from .dropout import drop_block
from .products import multiply
from .threads import Threads, in_parallel
from .vectors import LOG2_E, absolute, counting_from, exp2, filled, if_less, load, prefetch, store

NO_WINDOW = 1 << 30
_QUERIES, _KEYS = 32, 128  # at a time

# The queries, the keys and the values, each (tokens, width). They may be the thirds of one matrix.
Triple = Annotated[tuple[np.ndarray, ...], types.UniTuple(types.float32[:, :], 3)]
# The number of heads, how far to each side a token attends, and dropout's probability and seed.
Settings = Annotated[tuple[int, int, float, int], types.Tuple([types.int64, types.int64, types.float64, types.int64])]


@helper
def _rotate(out: Matrix, x: Matrix, cos: Matrix, sin: Matrix, direction: float) -> None:
    """Copy `x`, rotating channel j with channel j + size / 2 where there are angles."""
    half = cos.shape[1]
    if not half:
        copy(out, x)
        return
    first_half = out[:, :half]
    for i in range(len(x)):
        for j in range(0, half, LANES):
            prefetch(x, i + AHEAD, 2 * j)
            c, s, a, b = load(cos, i, j), load(sin, i, j) * direction, load(x, i, j), load(x, i, half + j)
            store(first_half, i, j, a * c - b * s)
            store(out, i, half + j, b * c + a * s)


@inlined
def _place(number: int, offsets: Indices, heads: int, size: int) -> tuple[slice, slice]:
    """Return a task's tokens and channels."""
    sequence, head = divmod(number, heads)
    return slice(offsets[sequence], offsets[sequence + 1]), slice(head * size, (head + 1) * size)


@inlined
def _block(first: int, length: int, window: int) -> tuple[slice, slice, tuple[slice, slice]]:
    """Return the queries from `first` on, the keys that they see, and the room for their scores in whole vectors."""
    end = min(length, first + _QUERIES)
    low, high = max(0, first - window), min(length, end + window)
    return slice(first, end), slice(low, high), (slice(0, high - low), slice(0, parts_of(end - first, LANES) * LANES))


@helper
def _dot_products(out: Matrix, rows: Matrix, columns: Matrix, transposed: Matrix) -> None:
    """Write `rows @ columns.T`, and zeros into any further columns."""
    if out.shape[1] > len(columns):
        clear(transposed)
    copy(transposed, columns.T)
    multiply(out, rows, transposed, False)


@helper
def _softmax(scores: Matrix, size: int, lead: int, window: int) -> None:
    """Turn each column of dot products into weights. The first query stands `lead` places after the first key."""
    scale = np.float32(LOG2_E / np.sqrt(size))
    for j in range(0, scores.shape[1], LANES):
        peaks, sums, first = filled(-np.inf), filled(0.0), lead + j
        for i in range(len(scores)):
            values = load(scores, i, j)
            if not first + LANES - 1 - window <= i <= first + window:  # some of these queries are too far from the key
                values += if_less(window, absolute(counting_from(first - i)), -np.inf, 0.0)
                store(scores, i, j, values)
            peaks = if_less(peaks, values, values, peaks)
        for i in range(len(scores)):
            odds = exp2((load(scores, i, j) - peaks) * scale)
            store(scores, i, j, odds)
            sums += odds
        shares = 1.0 / sums
        for i in range(len(scores)):
            store(scores, i, j, load(scores, i, j) * shares)


@helper
def _softmax_backward(d_weights: Matrix, weights: Matrix, size: int) -> None:
    """Replace the weights' gradient by that of the dot products."""
    scale = np.float32(1 / np.sqrt(size))
    for j in range(0, weights.shape[1], LANES):
        means = filled(0.0)
        for i in range(len(weights)):
            means += load(weights, i, j) * load(d_weights, i, j)
        for i in range(len(weights)):
            store(d_weights, i, j, load(weights, i, j) * (load(d_weights, i, j) - means) * scale)


@helper
def _sum_over_keys(out: Matrix, weights: Matrix, rows: Matrix) -> None:
    for key in range(0, len(rows), _KEYS):
        multiply(out, weights[key : key + _KEYS, : len(out)].T, rows[key : key + _KEYS], key > 0)


@helper
def _gather_head(rooms: np.ndarray, qkv: Triple, cos: Matrix, sin: Matrix, place: tuple[slice, slice]) -> None:
    """Copy a head's queries, keys and values to the first three `rooms`, where they are contiguous and rotated."""
    for part in range(3):
        _rotate(rooms[part], qkv[part][place], cos[place[0], : cos.shape[1] * (part < 2)], sin[place[0]], 1.0)


@task
def _attention_task(
    number: int,
    thread: int,
    out: Matrix,
    qkv: Triple,
    offsets: Indices,
    cos: Matrix,
    sin: Matrix,
    settings: Settings,
    by_token: np.ndarray,
    by_query: np.ndarray,
) -> None:
    (heads, window, probability, seed), size = settings, by_token.shape[2]
    place = _place(number, offsets, heads, size)
    top, out = number % heads * len(out) + place[0].start, out[place]
    rooms = by_token[3 * thread :]
    _gather_head(rooms, qkv, cos, sin, place)
    queries, keys, values = rooms[0], rooms[1], rooms[2]
    transposed, scores = by_query[thread, :size], by_query[thread, size:]
    for first in range(0, len(out), _QUERIES):
        asking, seen, room = _block(first, len(out), window)
        weights = scores[room]
        _dot_products(weights, keys[seen], queries[asking], transposed)
        _softmax(weights, size, first - seen.start, window)
        if probability:
            drop_block(weights, weights, probability, seed, top + seen.start, first)
        _sum_over_keys(out[asking], weights, values[seen])


@task
def _backward_task(
    number: int,
    thread: int,
    d_qkv: Triple,
    d_out: Matrix,
    qkv: Triple,
    offsets: Indices,
    cos: Matrix,
    sin: Matrix,
    settings: Settings,
    by_token: np.ndarray,
    by_query: np.ndarray,
) -> None:
    (heads, window, probability, seed), size = settings, by_token.shape[2]
    place = _place(number, offsets, heads, size)
    top, d_out = number % heads * len(d_out) + place[0].start, d_out[place]
    rooms = by_token[6 * thread :, : len(d_out)]
    _gather_head(rooms, qkv, cos, sin, place)
    queries, keys, values, d_queries, d_keys, d_values = rooms[0], rooms[1], rooms[2], rooms[3], rooms[4], rooms[5]
    clear(d_keys)
    clear(d_values)
    transposed, scores, more = by_query[2 * thread, :size], by_query[2 * thread, size:], by_query[2 * thread + 1]
    for first in range(0, len(d_out), _QUERIES):
        asking, seen, room = _block(first, len(d_out), window)
        weights, d_scores = scores[room], more[room]
        _dot_products(weights, keys[seen], queries[asking], transposed)
        _softmax(weights, size, first - seen.start, window)
        _dot_products(d_scores, values[seen], d_out[asking], transposed)
        if probability:
            drop_block(d_scores, d_scores, probability, seed, top + seen.start, first)
        _softmax_backward(d_scores, weights, size)
        if probability:
            drop_block(weights, weights, probability, seed, top + seen.start, first)
        _sum_over_keys(d_queries[asking], d_scores, keys[seen])
        multiply(d_keys[seen], d_scores[:, : asking.stop - first], queries[asking], True)
        multiply(d_values[seen], weights[:, : asking.stop - first], d_out[asking], True)
    for part in range(3):
        _rotate(d_qkv[part][place], rooms[3 + part], cos[place[0], : cos.shape[1] * (part < 2)], sin[place[0]], -1.0)


@register_jitable
def _sizes(out: Rows, qkv: Triple, offsets: Indices, cos: Rows, sin: Rows, settings: Settings) -> tuple[int, int, int]:
    """Check the shapes. Return the head size, the longest sequence, and the most keys that `_QUERIES` see."""
    (tokens, width), (heads, window, _, _), longest = out.shape, settings, 0
    if heads < 1 or not width or width % heads or not 0 <= window <= NO_WINDOW:
        raise ValueError("the heads or the window of an attention do not fit")
    for part in qkv:
        if part.shape != out.shape or (part.strides[1] != 4 and width > 1 and tokens):
            raise ValueError("the shapes of an attention do not fit")
    if cos.shape != sin.shape or (cos.shape[1] and (len(cos) != tokens or 2 * cos.shape[1] * heads != width)):
        raise ValueError("the rotary angles do not fit the tokens")
    is_ordered = len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == tokens
    for number in range(len(offsets) - 1):
        is_ordered &= offsets[number] <= offsets[number + 1]
        longest = max(longest, offsets[number + 1] - offsets[number])
    if not is_ordered:
        raise ValueError("the offsets of the sequences do not fit the tokens")
    return width // heads, longest, min(longest, 2 * window + _QUERIES)


@kernel
def attention(
    threads: Threads, out: Rows, qkv: Triple, offsets: Indices, cos: Rows, sin: Rows, settings: Settings
) -> None:
    """Write each token's context.

    `offsets` says where each sequence starts, and then the number of tokens. The optional `cos` and `sin` are of each
    token's rotary angles, as (tokens, head size / 2). Weights are dropped as `dropout` would drop them in a matrix with
    the row `head * tokens + key`, and a column for each place of a query in its sequence.
    """
    size, longest, keys = _sizes(out, qkv, offsets, cos, sin, settings)
    by_token, by_query = scratch(3 * threads[0], longest, size), scratch(threads[0], size + keys, _QUERIES)
    arguments = out, qkv, offsets, cos, sin, settings, by_token, by_query
    in_parallel(threads, 3 * out.size * keys, _attention_task, (len(offsets) - 1) * settings[0], arguments)


@kernel
def attention_backward(
    threads: Threads,
    d_qkv: Triple,
    d_out: Rows,
    qkv: Triple,
    offsets: Indices,
    cos: Rows,
    sin: Rows,
    settings: Settings,
) -> None:
    _sizes(d_out, d_qkv, offsets, cos, sin, settings)
    size, longest, keys = _sizes(d_out, qkv, offsets, cos, sin, settings)
    by_token, by_query = scratch(6 * threads[0], longest, size), scratch(2 * threads[0], size + keys, _QUERIES)
    arguments = d_qkv, d_out, qkv, offsets, cos, sin, settings, by_token, by_query
    in_parallel(threads, 7 * d_out.size * keys, _backward_task, (len(offsets) - 1) * settings[0], arguments)
