"""GELU, plain or gated. A gated input is twice as wide as its output, and its second half is the gate."""

from .buffers import TASK_ROWS, parts_of, task_rows
from .compiling import LANES, Matrix, Rows, inlined, kernel, task
from .threads import WORK_PER_ELEMENT, Threads, in_parallel
from .vectors import LOG2_E, Vector, absolute, exp2, if_less, load, store


@inlined
def _normal(x: Vector) -> tuple[Vector, Vector]:
    """Return the normal distribution's cumulative function, to 1e-7 (Abramowitz and Stegun, 26.2.17), and density."""
    density, t = 0.3989422804 * exp2(x * x * (-0.5 * LOG2_E)), 1.0 / (1.0 + 0.2316419 * absolute(x))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return if_less(x, 0.0, tail, 1.0 - tail), density


@inlined
def _fits(out: Rows, x: Rows) -> bool:
    return len(out) == len(x) and (x.shape[1] == out.shape[1] or x.shape[1] == 2 * out.shape[1])


@task
def _gelu_task(number: int, _: int, out: Matrix, x: Matrix) -> None:
    out, x, width = out[task_rows(number)], x[task_rows(number)], out.shape[1]
    for i in range(len(x)):
        for j in range(0, width, LANES):
            value = load(x, i, j)
            store(out, i, j, value * _normal(value)[0] * load(x, i, width + j, 1.0))  # without a gate, that loads 1


@kernel
def gelu(threads: Threads, out: Rows, x: Rows) -> None:
    if not _fits(out, x):
        raise ValueError("the shapes of an activation do not fit")
    in_parallel(threads, 2 * out.size * WORK_PER_ELEMENT, _gelu_task, parts_of(len(x), TASK_ROWS), (out, x))


@task
def _backward_task(number: int, _: int, d_x: Matrix, d_out: Matrix, x: Matrix) -> None:
    d_x, d_out, x, width = d_x[task_rows(number)], d_out[task_rows(number)], x[task_rows(number)], d_out.shape[1]
    d_value = d_x[:, :width]
    for i in range(len(x)):
        for j in range(0, width, LANES):
            value, d = load(x, i, j), load(d_out, i, j)
            below, density = _normal(value)
            if x.shape[1] > width:
                store(d_x, i, width + j, d * value * below)
                d *= load(x, i, width + j)
            store(d_value, i, j, d * (below + value * density))


@kernel
def gelu_backward(threads: Threads, d_x: Rows, d_out: Rows, x: Rows) -> None:
    if d_x.shape != x.shape or not _fits(d_out, x):
        raise ValueError("the shapes of an activation do not fit")
    in_parallel(
        threads, 2 * d_out.size * WORK_PER_ELEMENT, _backward_task, parts_of(len(x), TASK_ROWS), (d_x, d_out, x)
    )
