"""Running a kernel's tasks on several threads, without Python.

The threads come from a function with the signature of OpenMP's `GOMP_parallel`. Beside torch it is that of torch's own
library, so that the two share one pool. Otherwise it starts POSIX threads and joins them, which leaves nothing behind
that a fork could break.
"""

import os
from functools import cache
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import cached
from .vectors import INDEX, INT

# The number of threads, the address of the function that supplies them, and the least work that repays calling it.
# Work is counted in the time of a multiply-add within a product, of which a core does some 40,000 in a microsecond.
Threads = Annotated[tuple[int, int, int], types.UniTuple(types.int64, 3)]
ONE_THREAD = (1, 0, 0)
WORK_PER_ELEMENT = 20  # of an operation that is no product
_LEAST_WORK_TO_START = 8_000_000

_pthread_create = types.ExternalFunction("pthread_create", types.intc(*[types.intp] * 4))
_pthread_join = types.ExternalFunction("pthread_join", types.intc(types.intp, types.intp))
_POINTER = ir.IntType(8).as_pointer()
_WORKER = ir.FunctionType(_POINTER, [_POINTER])


@intrinsic
def _call_worker(_: object, worker: Any, job: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        builder.call(builder.inttoptr(values[0], _WORKER.as_pointer()), [builder.inttoptr(values[1], _POINTER)])

    return types.void(worker, job), generate


def _start_and_join(worker: int, job: int, count: int, flags: int) -> None:
    handles, started = np.empty(count, np.intp), 0
    for _ in range(count - 1):  # if a thread cannot be started, the others take its tasks
        started += _pthread_create(handles[started:].ctypes.data, 0, worker, job) == 0
    _call_worker(worker, job)
    for handle in handles[:started]:
        _pthread_join(handle, 0)


@cache
def _starter() -> Any:
    return cached(numba.cfunc, _start_and_join, types.void(types.intp, types.intp, types.uintc, types.uintc))


def own_threads(count: int) -> Threads:
    """Return threads that are started for each operation that is large enough."""
    return (count, _starter().address, _LEAST_WORK_TO_START) if count > 1 and os.name == "posix" else ONE_THREAD


def _worker(context: Any, module: ir.Module, job_type: ir.Type, compiled: Any) -> ir.Function:
    """Write the function that each thread runs: it takes the next task until none is left."""
    function = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    job = builder.bitcast(function.args[0], job_type)
    next_task, next_thread, count, arguments = (cgutils.gep_inbounds(builder, job, 0, n) for n in range(4))
    thread = builder.atomic_rmw("add", next_thread, INDEX(1), "monotonic")
    builder.branch(loop := function.append_basic_block())
    builder.position_at_end(loop)
    number = builder.atomic_rmw("add", next_task, INDEX(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", number, builder.load(count))):
        builder.ret(_POINTER(None))
    values = [number, thread, *cgutils.unpack_tuple(builder, builder.load(arguments))]
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.branch(loop)
    return function


@intrinsic
def in_parallel(_: object, threads: Any, work: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Call `task(number, thread, *arguments)` for each number below `count`. `thread` is below `threads[0]`."""
    # One type for all matrices, so that each helper is compiled once.
    kinds = [x.copy(layout="A") if isinstance(x, types.Array) else types.unliteral(x) for x in arguments]
    compiled = task.dispatcher.get_compile_result(types.void(types.intp, types.intp, *kinds))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        context.add_linking_libs([compiled.library])
        size, address, least_work = cgutils.unpack_tuple(builder, values[0])
        fields = cgutils.make_anonymous_struct(builder, [INDEX(0), INDEX(0), values[3], values[4]])
        job = cgutils.alloca_once_value(builder, fields)
        worker, pointer = _worker(context, builder.module, job.type, compiled), builder.bitcast(job, _POINTER)
        is_worth = builder.icmp_signed(">=", values[1], least_work)
        with builder.if_else(builder.and_(is_worth, builder.icmp_signed(">", size, INDEX(1)))) as (together, alone):
            with together:
                supplier = ir.FunctionType(ir.VoidType(), [worker.type, _POINTER, INT, INT]).as_pointer()
                builder.call(builder.inttoptr(address, supplier), [worker, pointer, builder.trunc(size, INT), INT(0)])
            with alone:
                builder.call(worker, [pointer])

    return types.void(threads, types.intp, task, types.intp, arguments), generate
