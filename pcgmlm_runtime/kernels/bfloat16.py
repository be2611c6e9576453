"""Factors of a product in bfloat16. Two terms of its sum share each float's place, and are multiplied in one step.

Term k is paired with term k + half, so pairing moves no number to another lane.
"""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from .compiling import LANES, NATIVE_BFLOAT16, Matrix, helper
from .vectors import FLOATS, INTS, VECTOR, call, filled, load, multiply_add, store

_SIXTEEN, _HIGH_HALF = INTS([16] * LANES), INTS([0xFFFF0000] * LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * LANES)


def multiply_add_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    """Write the instruction that adds both products of each lane to its float32 sum."""
    if NATIVE_BFLOAT16:
        factors = (builder.bitcast(x, _BFLOATS) for x in (right, left))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *factors)
    for take, operand in (builder.and_, _HIGH_HALF), (builder.shl, _SIXTEEN):
        one, other = (builder.bitcast(take(builder.bitcast(x, INTS), operand), FLOATS) for x in (left, right))
        sums = multiply_add(builder, one, other, sums)
    return sums


@intrinsic
def _paired(_: object, low: Any, high: Any) -> Any:
    """Round two vectors to the nearest bfloat16, with ties to even, and put them into one."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        def rounded(x: ir.Value) -> ir.Value:
            is_odd = builder.and_(builder.lshr(x, _SIXTEEN), INTS([1] * LANES))
            return builder.add(builder.add(x, INTS([0x7FFF] * LANES)), is_odd)

        one, other = (rounded(builder.bitcast(x, INTS)) for x in values)
        return builder.bitcast(builder.or_(builder.lshr(one, _SIXTEEN), builder.and_(other, _HIGH_HALF)), FLOATS)

    return VECTOR(VECTOR, VECTOR), generate


@helper
def pair_rows(x: Matrix) -> None:
    """Pair the rows of a matrix, into its upper half."""
    half = (len(x) + 1) // 2
    for i in range(half):
        for j in range(0, x.shape[1], LANES):
            store(x, i, j, _paired(load(x, i, j), load(x, half + i, j) if half + i < len(x) else filled(0.0)))


@helper
def pair_columns(out: Matrix, x: Matrix) -> None:
    half = (x.shape[1] + 1) // 2
    for i in range(len(x)):
        for j in range(0, half, LANES):
            store(out, i, j, _paired(load(x, i, j), load(x, i, half + j)))
