"""Small steps on matrices that several kernels share."""

import numpy as np
from numba.extending import register_jitable

from .compiling import LANES, Matrix, helper, inlined
from .tiles import transpose_tile
from .vectors import filled, load, prefetch, store

AHEAD = 16  # rows. The processor does not foresee reads of short rows that lie far apart
TASK_ROWS = 64  # of an operation that takes each row by itself


@inlined
def parts_of(size: int, part: int) -> int:
    return (size + part - 1) // part


@inlined
def task_rows(number: int) -> slice:
    return slice(number * TASK_ROWS, (number + 1) * TASK_ROWS)


@register_jitable
def scratch(count: int, rows: int, columns: int) -> np.ndarray:
    """Return `count` matrices that start at a cache line."""
    size = count * rows * columns
    memory = np.empty(size + 16, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % 16
    return memory[start : start + size].reshape(count, rows, columns)


@helper
def clear(out: Matrix) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, filled(0.0))


@helper
def copy(out: Matrix, x: Matrix) -> None:
    """Copy `x` to the top left of `out`. Either its rows or its columns must be contiguous."""
    rows, columns = x.shape
    if x.strides[1] == 4 or columns == 1:
        for i in range(rows):
            for j in range(0, columns, LANES):
                prefetch(x, i + AHEAD, j)
                store(out, i, j, load(x, i, j))
        return
    source, whole_rows, whole_columns = x.T, rows - rows % LANES, columns - columns % LANES
    for j in range(0, whole_columns, LANES):
        for i in range(0, whole_rows, LANES):
            transpose_tile(out, source, j, i)
    for j in range(columns):
        for i in range(whole_rows if j < whole_columns else 0, rows):
            out[np.uintp(i), np.uintp(j)] = x[np.uintp(i), np.uintp(j)]  # unsigned, to skip the check for -1
