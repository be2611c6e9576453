"""Self-attention on sequences that lie end to end, with rotary positions, a window and dropout.

A task is one head of one sequence. It takes a few queries at a time, so its memory is linear in the length, and the
backward pass computes the weights again. Scores have a row for each key and a column for each query: a softmax then
runs down the columns, with a query in each lane of a vector.

Only the `wanted` tokens get an output. A masked LM's last layer wants those with a label, and so skips most queries.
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
from .vectors import LOG2_E, absolute, exp2, filled, if_less, load, prefetch, store

NO_WINDOW = 1 << 30
_QUERIES, _KEYS = 32, 128  # at a time
_LONGEST = 1 << 24  # tokens in a sequence. A float32 holds each place exactly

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
    """Return a task's rows and channels. The rows are tokens or outputs, whichever `offsets` counts."""
    sequence, head = divmod(number, heads)
    return slice(offsets[sequence], offsets[sequence + 1]), slice(head * size, (head + 1) * size)


@inlined
def _block(first: int, places: Matrix, length: int, window: int) -> tuple[slice, slice, tuple[slice, slice]]:
    """Return the queries from `first` on, the keys that they see, and the room for their scores in whole vectors."""
    end = min(places.shape[1], first + _QUERIES)
    low, high = max(0, int(places[0, first]) - window), min(length, int(places[0, end - 1]) + 1 + window)
    return slice(first, end), slice(low, high), (slice(0, high - low), slice(0, parts_of(end - first, LANES) * LANES))


@helper
def _dot_products(out: Matrix, rows: Matrix, columns: Matrix, transposed: Matrix) -> None:
    """Write `rows @ columns.T`, and zeros into any further columns."""
    if out.shape[1] > len(columns):
        clear(transposed)
    copy(transposed, columns.T)
    multiply(out, rows, transposed, False)


@helper
def _softmax(scores: Matrix, size: int, places: Matrix, first_key: int, window: int) -> None:
    """Turn each column of dot products into weights. `places` says where in its sequence each column's query stands."""
    scale = np.float32(LOG2_E / np.sqrt(size))
    for j in range(0, scores.shape[1], LANES):
        peaks, sums = filled(-np.inf), filled(0.0)
        first, last = places[0, j], places[0, min(j + LANES, places.shape[1]) - 1]
        queries = load(places, 0, j, last)
        for i in range(len(scores)):
            values, key = load(scores, i, j), first_key + i
            if not last - window <= key <= first + window:  # some of these queries are too far from the key
                values += if_less(window, absolute(queries - key), -np.inf, 0.0)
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


@helper
def _keep_wanted(queries: Matrix, places: Matrix, wanted: Indices, first_token: int) -> None:
    """Move the wanted tokens' queries to the top, and note each one's place in its sequence."""
    for row, token in enumerate(wanted):
        place = token - first_token
        places[0, row] = place
        if place != row:
            copy(queries[row:], queries[place : place + 1])


@helper
def _spread_wanted(d_queries: Matrix, places: Matrix) -> None:
    """Undo `_keep_wanted` for the gradient, which is zero for the other tokens."""
    end = len(d_queries)
    for row in range(places.shape[1] - 1, -1, -1):
        place = int(places[0, row])
        clear(d_queries[place + 1 : end])
        if place != row:
            copy(d_queries[place:], d_queries[row : row + 1])
        end = place
    clear(d_queries[:end])


@task
def _attention_task(
    number: int,
    thread: int,
    out: Matrix,
    qkv: Triple,
    offsets: Indices,
    wanted: Indices,
    wanted_offsets: Indices,
    cos: Matrix,
    sin: Matrix,
    settings: Settings,
    by_token: np.ndarray,
    by_query: np.ndarray,
    all_places: np.ndarray,
) -> None:
    (heads, window, probability, seed), size = settings, by_token.shape[2]
    place, outputs = _place(number, offsets, heads, size), _place(number, wanted_offsets, heads, size)
    top, out = number % heads * len(qkv[0]) + place[0].start, out[outputs]
    rooms, places = by_token[3 * thread :, : place[0].stop - place[0].start], all_places[thread, :, : len(out)]
    _gather_head(rooms, qkv, cos, sin, place)
    queries, keys, values = rooms[0], rooms[1], rooms[2]
    _keep_wanted(queries, places, wanted[outputs[0]], place[0].start)
    transposed, scores = by_query[thread, :size], by_query[thread, size:]
    for first in range(0, len(out), _QUERIES):
        asking, seen, room = _block(first, places, len(keys), window)
        weights = scores[room]
        _dot_products(weights, keys[seen], queries[asking], transposed)
        _softmax(weights, size, places[:, asking], seen.start, window)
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
    wanted: Indices,
    wanted_offsets: Indices,
    cos: Matrix,
    sin: Matrix,
    settings: Settings,
    by_token: np.ndarray,
    by_query: np.ndarray,
    all_places: np.ndarray,
) -> None:
    (heads, window, probability, seed), size = settings, by_token.shape[2]
    place, outputs = _place(number, offsets, heads, size), _place(number, wanted_offsets, heads, size)
    top, d_out = number % heads * len(qkv[0]) + place[0].start, d_out[outputs]
    rooms, places = by_token[6 * thread :, : place[0].stop - place[0].start], all_places[thread, :, : len(d_out)]
    _gather_head(rooms, qkv, cos, sin, place)
    queries, keys, values, d_queries, d_keys, d_values = rooms[0], rooms[1], rooms[2], rooms[3], rooms[4], rooms[5]
    _keep_wanted(queries, places, wanted[outputs[0]], place[0].start)
    clear(d_keys)
    clear(d_values)
    transposed, scores, more = by_query[2 * thread, :size], by_query[2 * thread, size:], by_query[2 * thread + 1]
    for first in range(0, len(d_out), _QUERIES):
        asking, seen, room = _block(first, places, len(keys), window)
        weights, d_scores = scores[room], more[room]
        _dot_products(weights, keys[seen], queries[asking], transposed)
        _softmax(weights, size, places[:, asking], seen.start, window)
        _dot_products(d_scores, values[seen], d_out[asking], transposed)
        if probability:
            drop_block(d_scores, d_scores, probability, seed, top + seen.start, first)
        _softmax_backward(d_scores, weights, size)
        if probability:
            drop_block(weights, weights, probability, seed, top + seen.start, first)
        _sum_over_keys(d_queries[asking], d_scores, keys[seen])
        multiply(d_keys[seen], d_scores[:, : asking.stop - first], queries[asking], True)
        multiply(d_values[seen], weights[:, : asking.stop - first], d_out[asking], True)
    _spread_wanted(d_queries, places)
    for part in range(3):
        _rotate(d_qkv[part][place], rooms[3 + part], cos[place[0], : cos.shape[1] * (part < 2)], sin[place[0]], -1.0)


@register_jitable
def _check_shapes(out: Rows, qkv: Triple, wanted: Indices, cos: Rows, sin: Rows, settings: Settings) -> None:
    tokens, width, (heads, window, _, _) = len(qkv[0]), out.shape[1], settings
    if heads < 1 or not width or width % heads or not 0 <= window <= NO_WINDOW:
        raise ValueError("the heads or the window of an attention do not fit")
    for part in qkv:
        if part.shape != (tokens, width) or (part.strides[1] != 4 and width > 1 and tokens):
            raise ValueError("the shapes of an attention do not fit")
    if cos.shape != sin.shape or (cos.shape[1] and (len(cos) != tokens or 2 * cos.shape[1] * heads != width)):
        raise ValueError("the rotary angles do not fit the tokens")
    is_ordered, previous = len(wanted) == len(out), -1
    for token in wanted:
        is_ordered &= previous < token < tokens
        previous = token
    if not is_ordered:
        raise ValueError("the wanted tokens of an attention do not fit")


@register_jitable
def _sequences(tokens: int, offsets: Indices, wanted: Indices) -> tuple[int, Indices]:
    """Check the offsets. Return the longest sequence's length, and where each sequence starts in `wanted`."""
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != tokens:
        raise ValueError("the offsets of the sequences do not fit the tokens")
    longest, wanted_offsets, row = 0, np.empty(len(offsets), np.int64), 0
    wanted_offsets[0] = 0
    for number in range(1, len(offsets)):
        if not 0 <= offsets[number] - offsets[number - 1] <= _LONGEST:
            raise ValueError("the offsets of the sequences do not fit the tokens")
        longest = max(longest, offsets[number] - offsets[number - 1])
        while row < len(wanted) and wanted[row] < offsets[number]:
            row += 1
        wanted_offsets[number] = row
    return longest, wanted_offsets


@kernel
def attention(
    threads: Threads,
    out: Rows,
    qkv: Triple,
    offsets: Indices,
    wanted: Indices,
    cos: Rows,
    sin: Rows,
    settings: Settings,
) -> None:
    """Write the context of each of the `wanted` tokens, which are in rising order.

    `offsets` says where each sequence starts, and then the number of tokens. The optional `cos` and `sin` are of each
    token's rotary angles, as (tokens, head size / 2). Weights are dropped as `dropout` would drop them in a matrix with
    the row `head * tokens + key`, and a column for each wanted token of a sequence.
    """
    _check_shapes(out, qkv, wanted, cos, sin, settings)
    longest, wanted_offsets = _sequences(len(qkv[0]), offsets, wanted)
    count, size = threads[0], out.shape[1] // settings[0]
    rooms = scratch(3 * count, longest, size), scratch(count, size + longest, _QUERIES), scratch(count, 1, longest)
    arguments = (out, qkv, offsets, wanted, wanted_offsets, cos, sin, settings, *rooms)
    work = 3 * out.size * min(longest, 2 * settings[1] + _QUERIES)
    in_parallel(threads, work, _attention_task, (len(offsets) - 1) * settings[0], arguments)


@kernel
def attention_backward(
    threads: Threads,
    d_qkv: Triple,
    d_out: Rows,
    qkv: Triple,
    offsets: Indices,
    wanted: Indices,
    cos: Rows,
    sin: Rows,
    settings: Settings,
) -> None:
    """Write the gradients of all queries, keys and values, from that of the wanted tokens' contexts."""
    _check_shapes(d_out, d_qkv, wanted, cos, sin, settings)
    _check_shapes(d_out, qkv, wanted, cos, sin, settings)
    if len(d_qkv[0]) != len(qkv[0]):
        raise ValueError("the shapes of an attention do not fit")
    longest, wanted_offsets = _sequences(len(qkv[0]), offsets, wanted)
    count, size = threads[0], d_out.shape[1] // settings[0]
    rooms = scratch(6 * count, longest, size), scratch(2 * count, size + longest, _QUERIES), scratch(count, 1, longest)
    arguments = (d_qkv, d_out, qkv, offsets, wanted, wanted_offsets, cos, sin, settings, *rooms)
    work = 7 * d_out.size * min(longest, 2 * settings[1] + _QUERIES)
    in_parallel(threads, work, _backward_task, (len(offsets) - 1) * settings[0], arguments)
