"""The two innermost steps of a matrix product, which keep a tile of a matrix in the processor's registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import LANES
from .vectors import FLOATS, INDEX, INTS, MatrixCode, broadcast, prefetch_address, read, read_masked, write

# A tile's sums take 12 of AVX2's 16 registers, 24 of ARM's 32, or 16 of AVX-512's 32.
TILE_ROWS = 8 if LANES == 16 else 6
PANEL = 2 * LANES  # a tile's columns
_QUARTER = INDEX(PANEL // 4)


def _add_to_sums(builder: ir.IRBuilder, vectors: list[ir.Value], sums: list[ir.Value]) -> None:
    for vector, place in zip(vectors, sums, strict=True):
        builder.store(builder.fadd(vector, builder.load(place)), place)


def _write_sums(builder: ir.IRBuilder, addresses: list[ir.Value], sums: list[ir.Value]) -> None:
    for address, place in zip(addresses, sums, strict=True):
        write(builder, address, builder.load(place))


def product_tile(rows: int, is_whole: bool, step: Callable[..., ir.Value]) -> Any:
    """Return the intrinsic for a tile of up to `rows` rows. It has `PANEL` columns if `is_whole`, else up to `LANES`.

    `tile(c, i, j, a, b, offset, bias, add)` computes the tile at `c[i, j]` of `a @ b + bias`, and stores or adds it.
    The columns that it needs of `b` start `offset` floats into each row. `step` writes a multiply-add.
    """
    columns = [INDEX(0), INDEX(LANES)] if is_whole else [INDEX(0)]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        c, a, b, bias = (MatrixCode(context, builder, signature.args[n], values[n]) for n in (0, 3, 4, 6))
        i, j, offset, add = (values[n] for n in (1, 2, 5, 7))
        mask = c.lanes_inside(j)

        def vector_at(address: ir.Value) -> ir.Value:
            return read(builder, address) if is_whole else read_masked(builder, address, mask, FLOATS(None))

        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in columns] for _ in range(rows)]
        with builder.if_then(builder.icmp_signed(">", bias.rows, INDEX(0))):
            for number, column in enumerate(columns):
                start = vector_at(bias.address(INDEX(0), builder.add(j, column)))
                for row in sums:
                    builder.store(start, row[number])
        numbers = [builder.add(i, INDEX(row)) for row in range(rows)]
        exists = [builder.icmp_signed("<", number, c.rows) for number in numbers]
        starts = [a.address(builder.select(*pair, i), INDEX(0)) for pair in zip(exists, numbers, strict=True)]

        # The first four tiles down a panel each prefetch a quarter of what follows it in `b`.
        quarter = builder.and_(builder.udiv(i, INDEX(TILE_ROWS)), INDEX(3))
        following = builder.gep(b.address(a.columns, offset), [builder.mul(builder.mul(quarter, a.columns), _QUARTER)])
        with cgutils.for_range(builder, a.columns) as loop:
            prefetch_address(builder, builder.gep(following, [builder.mul(loop.index, _QUARTER)]))
            rights = [vector_at(b.address(loop.index, builder.add(offset, column))) for column in columns]
            along = builder.mul(loop.index, a.column_step)
            for start, row in zip(starts, sums, strict=True):
                left = broadcast(builder, builder.load(builder.gep(start, [along])))
                for right, place in zip(rights, row, strict=True):
                    builder.store(step(builder, left, right, builder.load(place)), place)

        for is_there, number, row in zip(exists, numbers, sums, strict=True):
            with builder.if_then(is_there, likely=True):
                addresses = [c.address(number, builder.add(j, column)) for column in columns]
                with builder.if_then(add):
                    _add_to_sums(builder, list(map(vector_at, addresses)), row)
                if is_whole:
                    _write_sums(builder, addresses, row)
                else:
                    c.store(number, j, builder.load(row[0]))

    @intrinsic
    def tile(_: object, c: Any, i: Any, j: Any, a: Any, b: Any, offset: Any, bias: Any, add: Any) -> Any:
        return types.void(c, types.intp, types.intp, a, b, types.intp, bias, types.boolean), generate

    return tile


@intrinsic
def transpose_tile(_: object, out: Any, x: Any, i: Any, j: Any) -> Any:
    """Write the square of `LANES` rows at `x[i, j]` to `out[j, i]`, transposed. Both must hold all of it."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        target, source = (MatrixCode(context, builder, signature.args[n], values[n]) for n in (0, 1))
        row, column, half = values[2], values[3], LANES // 2
        vectors = [read(builder, source.address(builder.add(row, INDEX(n)), column)) for n in range(LANES)]
        zips = [INTS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            vectors = [builder.shuffle_vector(vectors[n], vectors[n + half], z) for n in range(half) for z in zips]
        for n, vector in enumerate(vectors):
            write(builder, target.address(builder.add(column, INDEX(n)), row), vector)

    return types.void(out, x, types.intp, types.intp), generate
