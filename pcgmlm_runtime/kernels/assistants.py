"""Threads that assist one forward pass where torch's pool is not at hand. None outlives it, so a fork is safe.

Waking a thread takes as long as a small operation, so they poll a shared board for each operation's job. They yield
the processor while they do, and the caller waits only for those that have taken up its job.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiling import Indices, cached, kernel, named_for_cache
from .threads import ONE_THREAD, POINTER, WORKER, Threads
from .vectors import INDEX

# The board is an array. After these fields it holds each thread's handle, or 0 if that could not be started.
_WORKER, _JOB, _JOB_NUMBER, _BUSY, _CLOSED, _HANDLES = range(6)

_pthread_create = types.ExternalFunction("pthread_create", types.intc(*[types.intp] * 4))
_pthread_join = types.ExternalFunction("pthread_join", types.intc(types.intp, types.intp))
_sched_yield = types.ExternalFunction("sched_yield", types.intc())


def _field(builder: ir.IRBuilder, board: ir.Value, field: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(board, INDEX.as_pointer()), [field])


@intrinsic
def _read(_: object, board: Any, field: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(_field(builder, *values), "seq_cst", 8)

    return types.int64(types.intp, types.intp), generate


@intrinsic
def _add(_: object, board: Any, field: Any, amount: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", _field(builder, *values[:2]), values[2], "seq_cst")

    return types.int64(types.intp, types.intp, types.int64), generate


@intrinsic
def _call(_: object, worker: Any, job: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        builder.call(builder.inttoptr(values[0], WORKER.as_pointer()), [builder.inttoptr(values[1], POINTER)])

    return types.void(types.intp, types.intp), generate


def _share(worker: int, job: int, count: int, flags: int, board: int) -> None:
    """Post a job, work on it too, and take it down once no task is left."""
    _add(board, _JOB_NUMBER, 1)
    _add(board, _WORKER, worker)
    _add(board, _JOB, job)
    _call(worker, job)
    _add(board, _JOB, -job)
    while _read(board, _BUSY):
        _sched_yield()
    _add(board, _WORKER, -worker)


def _assist(board: int) -> int:
    done = 0
    while not _read(board, _CLOSED):
        if not _read(board, _JOB) or _read(board, _JOB_NUMBER) == done:
            _sched_yield()
            continue
        _add(board, _BUSY, 1)  # from here on, a job that is still posted stays valid
        job = _read(board, _JOB)
        if job and _read(board, _JOB_NUMBER) != done:
            done = _read(board, _JOB_NUMBER)
            _call(_read(board, _WORKER), job)
        _add(board, _BUSY, -1)
    return 0


@cache
def _as_c_functions() -> tuple[Any, Any]:
    sharing = types.void(types.intp, types.intp, types.uintc, types.uintc, types.intp)
    share = cached(numba.cfunc, named_for_cache(_share), sharing)
    return share, cached(numba.cfunc, named_for_cache(_assist), types.intp(types.intp))


@kernel
def _start(board: Indices, assist: int) -> int:
    for place in range(_HANDLES, len(board)):
        if _pthread_create(board[place:].ctypes.data, 0, assist, board.ctypes.data):
            board[place] = 0
    return board.ctypes.data


@kernel
def _stop(board: Indices) -> None:
    _add(board.ctypes.data, _CLOSED, 1)
    for handle in board[_HANDLES:]:
        if handle:
            _pthread_join(handle, 0)


@contextmanager
def assisted(count: int) -> Iterator[Threads]:
    """Yield `count` threads, of which the calling one is the first. Without POSIX threads it is the only one."""
    if count < 2 or os.name != "posix":
        yield ONE_THREAD
        return
    (share, assist), board = _as_c_functions(), np.zeros(_HANDLES + count - 1, np.int64)
    try:
        yield count, share.address, _start(board, assist.address)
    finally:
        _stop(board)
