"""Dropout whose choices are a hash of a seed, the row and the column. The backward pass is the same call."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .buffers import TASK_ROWS, parts_of, task_rows
from .compiling import LANES, Matrix, Rows, helper, inlined, kernel, task
from .threads import WORK_PER_ELEMENT, Threads, in_parallel
from .vectors import FLOATS, INT, INTS, VECTOR, broadcast, if_less, load, store

_LEVELS = 2.0**24  # of a draw


@inlined
def _row_key(seed: int, row: int) -> np.uint64:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = np.uint64(seed) + np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@intrinsic
def _draws(_: object, key: Any, column: Any) -> Any:
    """Return a whole number below `_LEVELS` for each column from that one on, by MurmurHash3's final mix."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        x = builder.add(broadcast(builder, builder.trunc(builder.add(*values), INT)), INTS(list(range(LANES))))
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            x = builder.mul(builder.xor(x, builder.lshr(x, INTS([shift] * LANES))), INTS([factor] * LANES))
        return builder.sitofp(builder.lshr(x, INTS([8] * LANES)), FLOATS)

    return VECTOR(types.uint64, types.intp), generate


@helper
def drop_block(out: Matrix, x: Matrix, probability: float, seed: int, top: int, left: int) -> None:
    """Apply dropout to a block of a larger matrix, in which it starts at that row and column."""
    threshold, scale = np.float32(probability * _LEVELS), np.float32(1 / (1 - probability))
    for i in range(len(x)):
        key = _row_key(seed, top + i)
        for j in range(0, x.shape[1], LANES):
            store(out, i, j, load(x, i, j) * if_less(_draws(key, left + j), threshold, 0.0, scale))


@task
def _dropout_task(number: int, _: int, out: Matrix, x: Matrix, probability: float, seed: int) -> None:
    drop_block(out[task_rows(number)], x[task_rows(number)], probability, seed, number * TASK_ROWS, 0)


@kernel
def dropout(threads: Threads, out: Rows, x: Rows, probability: float, seed: int) -> None:
    if out.shape != x.shape:
        raise ValueError("the shapes of a dropout do not fit")
    tasks = parts_of(len(x), TASK_ROWS)
    in_parallel(threads, x.size * WORK_PER_ELEMENT, _dropout_task, tasks, (out, x, probability, seed))
