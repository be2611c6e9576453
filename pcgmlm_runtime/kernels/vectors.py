"""A Numba type for a SIMD vector of `LANES` floats. It is LLVM's generic vector, so it compiles for any processor.

Vectors take `+`, `-`, `*` and `/`, with each other and with numbers. `load` and `store` never pass the end of a row, so
a loop in steps of `LANES` suits any width.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .compiling import LANES, inlined

FLOAT, INT, INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
Vector = Any  # for annotations: such a value exists only in compiled code


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


# These functions write LLVM's instructions.


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value, **flags: object) -> ir.Value:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


def broadcast(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, sums)


def prefetch_address(builder: ir.IRBuilder, address: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))


class MatrixCode:
    """Writes the instructions that reach into a float32 matrix."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: types.Array, value: ir.Value) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.data = builder, array.data
        self.rows, self.columns = cgutils.unpack_tuple(builder, array.shape)
        strides = cgutils.unpack_tuple(builder, array.strides)
        self.row_step, self.column_step = (builder.ashr(each, INDEX(2)) for each in strides)

    def address(self, row: ir.Value, column: ir.Value) -> ir.Value:
        """Return an element's address, where the elements of a row are adjacent."""
        return self.builder.gep(self.data, [self.builder.add(self.builder.mul(row, self.row_step), column)])

    def lanes_inside(self, column: ir.Value) -> ir.Value:
        left = self.builder.trunc(self.builder.sub(self.columns, column), INT)
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), broadcast(self.builder, left))

    def _whole_or_masked(self, column: ir.Value) -> Any:
        """Branch, because a masked store is slow on some processors."""
        end = self.builder.add(column, INDEX(LANES))
        return self.builder.if_else(self.builder.icmp_signed("<=", end, self.columns), likely=True)

    def load(self, row: ir.Value, column: ir.Value, fill: ir.Value) -> ir.Value:
        builder, address = self.builder, self.address(row, column)
        result = cgutils.alloca_once(builder, FLOATS)
        with self._whole_or_masked(column) as (whole, masked):
            with whole:
                builder.store(read(builder, address), result)
            with masked:
                builder.store(read_masked(builder, address, self.lanes_inside(column), fill), result)
        return builder.load(result)

    def store(self, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
        builder, address = self.builder, self.address(row, column)
        with self._whole_or_masked(column) as (whole, masked):
            with whole:
                write(builder, address, value)
            with masked:
                name = f"llvm.masked.store.v{LANES}f32.p0"
                call(builder, name, ir.VoidType(), value, address, INT(4), self.lanes_inside(column))


def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=4)


def read_masked(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, fill: ir.Value) -> ir.Value:
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, INT(4), mask, fill)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, FLOATS.as_pointer()), align=4)


def _as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    return value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))


def _on_vectors(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Return Numba's code generator for `emit(builder, *vectors)`. A number among the arguments fills a vector."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return emit(
            builder, *(_as_vector(context, builder, *each) for each in zip(values, signature.args, strict=True))
        )

    return generate


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: VECTOR if VECTOR in (left, right) else None)
    generate = _on_vectors(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))
    for kinds in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(function, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


# Kernels call the rest. An intrinsic gets its arguments' types, and returns its signature and its code generator.


@intrinsic
def load(_: object, matrix: Any, row: Any, column: Any, fill: Any = 0.0) -> Any:
    """Return a row's elements from `column` on. Lanes beyond its end get `fill`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        is_given = isinstance(signature.args[3], types.Number)
        filling = _as_vector(context, builder, values[3], signature.args[3]) if is_given else FLOATS(None)
        return MatrixCode(context, builder, matrix, values[0]).load(values[1], values[2], filling)

    return VECTOR(
        matrix, types.intp, types.intp, fill if isinstance(fill, types.Type) else types.Omitted(fill)
    ), generate


@intrinsic
def store(_: object, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        MatrixCode(context, builder, matrix, values[0]).store(*values[1:])

    return types.void(matrix, types.intp, types.intp, VECTOR), generate


@intrinsic
def prefetch(_: object, matrix: Any, row: Any, column: Any) -> Any:
    """Have an element brought into the cache. It need not exist."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        prefetch_address(builder, MatrixCode(context, builder, matrix, values[0]).address(*values[1:]))

    return types.void(matrix, types.intp, types.intp), generate


@intrinsic
def filled(_: object, number: Any) -> Any:
    return VECTOR(number), _on_vectors(lambda builder, x: x)


@intrinsic
def if_less(_: object, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Choose in each lane. A NaN is less than nothing."""
    generate = _on_vectors(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y))
    return VECTOR(left, right, then, otherwise), generate


@intrinsic
def absolute(_: object, vector: Any) -> Any:
    return VECTOR(vector), _on_vectors(lambda builder, x: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x))


def _across_lanes(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        for step in reversed(range(LANES.bit_length() - 1)):
            x = combine(builder, x, builder.shuffle_vector(x, x, INTS([lane ^ 1 << step for lane in range(LANES)])))
        return builder.extract_element(x, INT(0))

    return _on_vectors(emit)


@intrinsic
def total(_: object, vector: Any) -> Any:
    return types.float32(vector), _across_lanes(lambda builder, x, y: builder.fadd(x, y))


@intrinsic
def largest(_: object, vector: Any) -> Any:
    generate = _across_lanes(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x))
    return types.float32(vector), generate


@intrinsic
def _low_bits_as_exponent(_: object, vector: Any) -> Any:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(x, INTS), INTS([23] * LANES)), FLOATS)

    return VECTOR(vector), _on_vectors(emit)


LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # a sum with this has the nearest integer in its low bits, with an exponent's bias


@inlined
def exp2(x: Vector) -> Vector:
    """Return 2 ** x for x <= 0, to a relative 2e-7. Below 2 ** -60 it gives 0, since denormal numbers are slow."""
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    fraction = 1.0 + r * (
        0.693146978 + r * (0.240222421 + r * (0.0555073374 + r * (0.00967151266 + r * 0.00132647269)))
    )
    return if_less(x, -60.0, 0.0, fraction * _low_bits_as_exponent(rounded))
