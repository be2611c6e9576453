"""Matrix products, in blocks that stay in the processor's caches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .bfloat16 import multiply_add_pairs, pair_columns, pair_rows
from .buffers import copy, parts_of, scratch
from .compiling import HAS_BFLOAT16, LANES, Matrix, Rows, helper, kernel, task
from .threads import LEAST_WORK, Threads, in_parallel
from .tiles import PANEL, TILE_ROWS, product_tile
from .vectors import multiply_add

# A product's form is a sum of these flags. With `PACKED`, `b` comes from `pack`, for the same form.
# `IN_BFLOAT16` rounds both factors, if `HAS_BFLOAT16`.
PLAIN, PACKED, IN_BFLOAT16 = 0, 1, 2

_DEPTH = 256  # the most terms that a tile sums at once
_BLOCK = 192 * 256  # the floats of `b` that are used at once. They stay in the level 2 cache
_TASK_SIZE = 512  # rows or columns. Each task packs its own part of `b`, which a smaller one would not repay
_STRIP = 48  # rows of `a` that are rearranged at once


def _on_panels(step: Callable[..., Any]) -> Callable[..., None]:
    tile, tile_of_4, tile_of_2 = (product_tile(rows, True, step) for rows in (TILE_ROWS, 4, 2))
    narrow_tile = product_tile(TILE_ROWS, False, step)

    @helper
    def multiply_panels(c: Matrix, a: Matrix, b: Matrix, panel_step: int, bias: Matrix, add: bool) -> None:
        """Store `a @ b + bias` in `c`, or add it. In `b`, `PANEL` columns start every `panel_step` floats."""
        rows, columns = c.shape
        for i in range(0, rows, TILE_ROWS):
            for panel in range(columns // PANEL):
                j, offset = panel * PANEL, panel * panel_step
                if rows - i > 4:
                    tile(c, i, j, a, b, offset, bias, add)
                elif rows - i > 2:
                    tile_of_4(c, i, j, a, b, offset, bias, add)
                else:
                    tile_of_2(c, i, j, a, b, offset, bias, add)
            for j in range(columns - columns % PANEL, columns, LANES):
                narrow_tile(c, i, j, a, b, j // PANEL * panel_step + j % PANEL, bias, add)

    return multiply_panels


_multiply_floats, _multiply_pairs = _on_panels(multiply_add), _on_panels(multiply_add_pairs)


@helper
def multiply(c: Matrix, a: Matrix, b: Matrix, add: bool) -> None:
    """Store `a @ b` in `c`, or add it, for small matrices."""
    _multiply_floats(c, a, b, PANEL, c[:0], add)


@helper
def _is_paired(form: int) -> bool:
    return HAS_BFLOAT16 and form & IN_BFLOAT16 != 0


@helper
def _depth(terms: int) -> int:
    """Return how many terms a tile sums at once: an even share of them, and an even number."""
    return parts_of(parts_of(terms, parts_of(terms, _DEPTH)), LANES) * LANES


@helper
def _packed_rows(terms: int, form: int) -> int:
    """Return the rows that this many terms take in a panel of `pack`."""
    return (terms + 1) // 2 if _is_paired(form) else terms


@helper
def _pack(panels: Matrix, b: Matrix, form: int) -> None:
    for j in range(0, b.shape[1], PANEL):
        panel = panels[j // PANEL * len(b) : (j // PANEL + 1) * len(b)]
        copy(panel, b[:, j : j + PANEL])
        if _is_paired(form):
            pair_rows(panel)


@helper
def _multiply_strip(
    c: Matrix, a: Matrix, b: Matrix, panel_step: int, bias: Matrix, add: bool, form: int, room: Matrix
) -> None:
    """Multiply a few rows of `a`, which are first gathered if it is transposed, and paired for bfloat16."""
    (rows, terms), is_transposed = a.shape, a.strides[1] != 4
    if is_transposed:
        copy(room, a.T)
    if _is_paired(form):
        if is_transposed:
            pair_rows(room[:terms, :rows])
            _multiply_pairs(c, room[: (terms + 1) // 2, :rows].T, b, panel_step, bias, add)
        else:
            pair_columns(room, a)
            _multiply_pairs(c, room[:rows, : (terms + 1) // 2], b, panel_step, bias, add)
    else:
        _multiply_floats(c, room[:terms, :rows].T if is_transposed else a, b, panel_step, bias, add)


@task
def _product_task(
    number: int,
    thread: int,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    form: int,
    bias: Matrix,
    add: bool,
    shape: tuple[int, int],
    blocks: np.ndarray,
    strips: np.ndarray,
) -> None:
    """Compute one part of `c`, which has that `shape`."""
    top, left = divmod(number, parts_of(c.shape[1], shape[1]))
    c, a = c[top * shape[0] : (top + 1) * shape[0]], a[top * shape[0] : (top + 1) * shape[0]]
    terms, right = a.shape[1], min(c.shape[1], (left + 1) * shape[1])
    depth, rows_of_panel = _depth(terms), _packed_rows(terms, form)
    # With few rows, reading `b` from memory takes the time. It is then read in the order in which it lies there.
    width = PANEL if form & PACKED and len(c) <= _STRIP else _BLOCK // depth // PANEL * PANEL
    for j in range(left * shape[1], right, width):
        columns = slice(j, min(right, j + width))
        for k in range(0, terms, depth):
            if form & PACKED:
                panels, step = b[j // PANEL * rows_of_panel + _packed_rows(k, form) :], rows_of_panel * PANEL
            else:
                panels, step = blocks[thread], min(depth, terms - k) * PANEL
                _pack(panels, b[k : k + depth, columns], form)
            for i in range(0, len(c), _STRIP):
                out, factor, first = (
                    c[i : i + _STRIP, columns],
                    a[i : i + _STRIP, k : k + depth],
                    bias[: int(k == 0), columns],
                )
                _multiply_strip(out, factor, panels, step, first, add or k > 0, form, strips[thread])


@kernel
def product(threads: Threads, c: Rows, a: Matrix, b: Matrix, form: int, bias: Rows, add: bool) -> None:
    """Store `a @ b + bias` in `c`, or add it. `a` and `b` may be transposed views."""
    (rows, columns), terms, is_packed = c.shape, a.shape[1], form & PACKED != 0
    expected = (parts_of(columns, PANEL) * _packed_rows(terms, form), PANEL) if is_packed else (terms, columns)
    if len(a) != rows or b.shape != expected or (len(bias) and bias.shape != (1, columns)):
        raise ValueError("the shapes of a product do not fit")
    if not (c.size and terms):  # as for the gradient of a weight that no token has passed
        for i, j in np.ndindex(c.shape):
            c[i, j] = (c[i, j] if add else 0) + (bias[0, j] if len(bias) else 0)
        return
    if (is_packed and b.strides != (4 * PANEL, 4)) or not (4 in a.strides and 4 in b.strides):
        raise ValueError("a factor's rows or columns must be contiguous")
    work = rows * columns * terms
    count = threads[0] if work >= LEAST_WORK else 1
    if rows >= columns or rows >= count * _TASK_SIZE:
        tasks = count * max(1, rows // (count * _TASK_SIZE))
        shape = parts_of(rows, tasks * TILE_ROWS) * TILE_ROWS, columns
    else:
        shape = rows, parts_of(columns, count * PANEL) * PANEL
    blocks = scratch(count, 0 if is_packed else _BLOCK // PANEL, PANEL)
    strips = scratch(count, _DEPTH, _STRIP) if a.strides[1] != 4 else scratch(count, _STRIP, _DEPTH // 2)
    tasks = parts_of(rows, shape[0]) * parts_of(columns, shape[1])
    in_parallel(threads, work, _product_task, tasks, (c, a, b, form, bias, add, shape, blocks, strips))


@kernel
def _pair_panels(paired: Rows, panels: Rows, terms: int) -> None:
    """Pair the terms that a tile sums at once, as `_multiply_strip` pairs those of `a`. This changes `panels`."""
    depth, rows_of_panel = _depth(terms), (terms + 1) // 2
    for panel in range(len(panels) // terms):
        for k in range(0, terms, depth):
            block = panels[panel * terms + k : panel * terms + min(terms, k + depth)]
            pair_rows(block)
            copy(paired[panel * rows_of_panel + k // 2 :], block[: (len(block) + 1) // 2])


def pack(b: np.ndarray, form: int = PACKED) -> np.ndarray:
    """Return a factor in the order in which `product` reads it, for one that is used many times."""
    terms, columns = b.shape
    panels, whole = scratch(parts_of(columns, PANEL), terms, PANEL), columns // PANEL
    panels[:whole] = b.T[: whole * PANEL].reshape(whole, PANEL, terms).transpose(0, 2, 1)
    panels[whole:, :, : columns % PANEL] = b[:, whole * PANEL :]
    if not (_is_paired(form) and b.size):
        return panels.reshape(-1, PANEL)
    paired = scratch(len(panels), _packed_rows(terms, form), PANEL).reshape(-1, PANEL)
    _pair_panels(paired, panels.reshape(-1, PANEL), terms)
    return paired
