"""Running a kernel's tasks on several threads, without Python.

The threads come from a function with the signature of OpenMP's `GOMP_parallel`. Beside torch it is that of torch's own
library, so that the two share one pool. Without torch it is that of `assistants`.
"""

from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vectors import INDEX, INT

# The number of threads, the address of the function that supplies them, and one more argument for that function.
Threads = Annotated[tuple[int, int, int], types.UniTuple(types.int64, 3)]
ONE_THREAD = (1, 0, 0)
# Work is counted in multiply-adds of a product, of which a core does some 40,000 in a microsecond.
WORK_PER_ELEMENT = 20  # of an operation that is no product
LEAST_WORK = 500_000  # that repays more threads than one

POINTER = ir.IntType(8).as_pointer()
WORKER = ir.FunctionType(POINTER, [POINTER])  # what each thread runs, on the address of the job


def _worker(context: Any, module: ir.Module, job_type: ir.Type, compiled: Any) -> ir.Function:
    """Write the function that each thread runs: it takes the next task until none is left."""
    function = ir.Function(module, WORKER, module.get_unique_name("worker"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    job = builder.bitcast(function.args[0], job_type)
    next_task, next_thread, count, arguments = (cgutils.gep_inbounds(builder, job, 0, n) for n in range(4))
    thread = builder.atomic_rmw("add", next_thread, INDEX(1), "monotonic")
    builder.branch(loop := function.append_basic_block())
    builder.position_at_end(loop)
    number = builder.atomic_rmw("add", next_task, INDEX(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", number, builder.load(count))):
        builder.ret(POINTER(None))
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
        size, address, extra = cgutils.unpack_tuple(builder, values[0])
        fields = cgutils.make_anonymous_struct(builder, [INDEX(0), INDEX(0), values[3], values[4]])
        job = cgutils.alloca_once_value(builder, fields)
        worker, pointer = _worker(context, builder.module, job.type, compiled), builder.bitcast(job, POINTER)
        is_worth = builder.icmp_signed(">=", values[1], INDEX(LEAST_WORK))
        with builder.if_else(builder.and_(is_worth, builder.icmp_signed(">", size, INDEX(1)))) as (together, alone):
            with together:
                supplier = ir.FunctionType(ir.VoidType(), [worker.type, POINTER, INT, INT, INDEX]).as_pointer()
                builder.call(
                    builder.inttoptr(address, supplier), [worker, pointer, builder.trunc(size, INT), INT(0), extra]
                )
            with alone:
                builder.call(worker, [pointer])

    return types.void(threads, types.intp, task, types.intp, arguments), generate
