"""Layer normalization."""

import numpy as np

from .buffers import TASK_ROWS, clear, parts_of, task_rows
from .compiling import LANES, Matrix, Rows, inlined, kernel, task
from .threads import WORK_PER_ELEMENT, Threads, in_parallel
from .vectors import filled, load, store, total


@inlined
def _mean_and_scale(x: Matrix, i: int, epsilon: float) -> tuple[np.float32, np.float32]:
    """Return a row's mean, and one over its standard deviation."""
    sums, squares, share = filled(0.0), filled(0.0), np.float32(1 / x.shape[1])
    for j in range(0, x.shape[1], LANES):
        sums += load(x, i, j)
    mean = total(sums) * share
    for j in range(0, x.shape[1], LANES):
        deviation = load(x, i, j, mean) - mean
        squares += deviation * deviation
    return mean, np.float32(1) / np.sqrt(total(squares) * share + epsilon)


@task
def _norm_task(number: int, _: int, out: Matrix, x: Matrix, gain: Matrix, bias: Matrix, epsilon: float) -> None:
    out, x = out[task_rows(number)], x[task_rows(number)]
    for i in range(len(x)):
        mean, scale = _mean_and_scale(x, i, epsilon)
        for j in range(0, x.shape[1], LANES):
            store(out, i, j, (load(x, i, j) - mean) * scale * load(gain, 0, j) + load(bias, 0, j))


@kernel
def norm(threads: Threads, out: Rows, x: Rows, gain: Rows, bias: Rows, epsilon: float) -> None:
    """Normalize each row of `x` into `out`, which may be `x`. `gain` and the optional `bias` have one row."""
    if out.shape != x.shape or gain.shape != (1, x.shape[1]) or (bias.shape != gain.shape and bias.shape != (0, 0)):
        raise ValueError("the shapes of a layer norm do not fit")
    tasks = parts_of(len(x), TASK_ROWS)
    in_parallel(threads, x.size * WORK_PER_ELEMENT, _norm_task, tasks, (out, x, gain, bias, epsilon))


@task
def _backward_task(
    number: int, _: int, d_x: Matrix, sums: np.ndarray, d_out: Matrix, x: Matrix, gain: Matrix, epsilon: float
) -> None:
    d_x, d_out, x, own = d_x[task_rows(number)], d_out[task_rows(number)], x[task_rows(number)], sums[number]
    clear(own)
    for i in range(len(x)):
        mean, scale = _mean_and_scale(x, i, epsilon)
        along_ones, along_row = filled(0.0), filled(0.0)
        for j in range(0, x.shape[1], LANES):
            normed, d = (load(x, i, j) - mean) * scale, load(d_out, i, j)
            store(own, 0, j, load(own, 0, j) + d * normed)
            store(own, 1, j, load(own, 1, j) + d)
            along_ones += d * load(gain, 0, j)
            along_row += d * load(gain, 0, j) * normed
        shift, slope = total(along_ones) / np.float32(x.shape[1]), total(along_row) / np.float32(x.shape[1]) * scale
        for j in range(0, x.shape[1], LANES):
            store(d_x, i, j, (load(d_out, i, j) * load(gain, 0, j) - shift - (load(x, i, j) - mean) * slope) * scale)


@kernel
def norm_backward(
    threads: Threads, d_x: Rows, d_weights: Rows, d_out: Rows, x: Rows, gain: Rows, epsilon: float
) -> None:
    """Write the gradient of `x`, and those of the gain and the bias as the two rows of `d_weights`."""
    width, tasks = x.shape[1], parts_of(len(x), TASK_ROWS)
    if d_x.shape != x.shape or d_out.shape != x.shape or gain.shape != (1, width) or d_weights.shape != (2, width):
        raise ValueError("the shapes of a layer norm do not fit")
    sums = np.empty((tasks, 2, width), np.float32)  # each task has its own, so that they are added in a fixed order
    in_parallel(threads, x.size * WORK_PER_ELEMENT, _backward_task, tasks, (d_x, sums, d_out, x, gain, epsilon))
    for row in range(2):
        for j in range(0, width, LANES):
            summed = filled(0.0)
            for number in range(tasks):
                summed += load(sums[number], row, j)
            store(d_weights, row, j, summed)
