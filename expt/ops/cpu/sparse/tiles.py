"""A tile of a matrix product: ROWS vectors of sums that stay in registers. Nothing here checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types

from expt.ops.cpu import numba_internals
from expt.ops.cpu.instructions import call_llvm, instruction, repeated
from expt.ops.cpu.mlp.vectors import _FLOATS, _VECTOR, LANES, _matrix

ROWS = 8 if LANES == 32 else 6  # half of AVX-512's registers, or twelve of AVX2's sixteen
LINE = 16  # floats in a cache line

_TILE = types.UniTuple(_VECTOR, ROWS)
_INTEGER = ir.IntType(32)
_INTEGERS = ir.VectorType(_INTEGER, LANES)
# The polynomial through 2 ** x at six Chebyshev nodes in [-1/2, 1/2], highest power first. It is off by 1e-7.
_POWER_OF_TWO = (0.00133908634, 0.00967603192, 0.0555035711, 0.240221075, 0.693147188, 1.00000008)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number in the lowest bits, with an exponent's bias
_LOWEST_POWER = -70.0  # too small to count in a softmax, and far from the slow denormal numbers


def _indices(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """The element at a place."""
    if (kind.ndim, kind.dtype, kind.layout) != (1, types.int32, "C"):
        raise TypeError(f"expected contiguous int32 indices, got {kind}")
    data = numba_internals.make_array(context, kind)(context, builder, value).data
    return lambda place: builder.sext(builder.load(builder.gep(data, [place])), place.type)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _add_outer(builder: Any, tile: Any, addresses: list[Any], vector: Any) -> Any:
    for row, address in enumerate(addresses):
        factor = repeated(builder, builder.load(address), LANES)
        tile = builder.insert_value(tile, _multiply_add(builder, factor, vector, builder.extract_value(tile, row)), row)
    return tile


@instruction(_TILE, _VECTOR)
def filled(builder: Any, vector: Any) -> Any:
    """`vector` in every row."""
    tile = ir.ArrayType(_FLOATS, ROWS)(ir.Undefined)
    for row in range(ROWS):
        tile = builder.insert_value(tile, vector, row)
    return tile


@instruction(_TILE, _TILE, _matrix, types.intp, types.intp, _VECTOR)
def add_along_row(builder: Any, tile: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """`tile[i] + matrix[row, column + i] * vector`."""
    first = matrix(row, column)
    return _add_outer(builder, tile, [builder.gep(first, [column.type(i)]) for i in range(ROWS)], vector)


@instruction(_TILE, _TILE, _matrix, _indices, types.intp, types.intp, types.intp, _VECTOR)
def add_gathered(
    builder: Any, tile: Any, matrix: Any, rows: Any, first: Any, last: Any, column: Any, vector: Any
) -> Any:
    """`tile[i] + matrix[rows[min(first + i, last)], column] * vector`."""
    places = (call_llvm(builder, "smin.i64", first.type, builder.add(first, first.type(i)), last) for i in range(ROWS))
    starts = [matrix(rows(place), column.type(0)) for place in places]
    return _add_outer(builder, tile, [builder.gep(start, [column]) for start in starts], vector)


@instruction(types.void, _matrix, types.intp, types.intp)
def prefetch(builder: Any, matrix: Any, row: Any, column: Any) -> None:
    """Asks for the cache line of `matrix[row, column]`, without waiting for it."""
    address = builder.bitcast(matrix(row, column), ir.IntType(8).as_pointer())
    call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _INTEGER(0), _INTEGER(3), _INTEGER(1))


@instruction(_VECTOR, _TILE, _VECTOR)
def largest(builder: Any, tile: Any, most: Any) -> Any:
    """Of each lane, over the rows and `most`. NaN in a row is passed over."""
    for row in range(ROWS):
        vector = builder.extract_value(tile, row)
        most = builder.select(builder.fcmp_ordered(">", vector, most), vector, most)
    return most


def _power_of_two(builder: Any, x: Any) -> Any:
    lowest, rounder = _FLOATS([_LOWEST_POWER] * LANES), _FLOATS([_ROUNDER] * LANES)
    x = builder.select(builder.fcmp_ordered(">", lowest, x), lowest, x)
    rounded = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(rounded, rounder))
    value, *others = (_FLOATS([coefficient] * LANES) for coefficient in _POWER_OF_TWO)
    for coefficient in others:
        value = _multiply_add(builder, value, rest, coefficient)
    whole = builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.fmul(value, builder.bitcast(whole, _FLOATS))


@instruction(_TILE, _TILE)
def powers_of_two(builder: Any, tile: Any) -> Any:
    """Of numbers below 128. NaN stays NaN. Numba would not unroll a loop over the rows, and so take them to memory."""
    for row in range(ROWS):
        tile = builder.insert_value(tile, _power_of_two(builder, builder.extract_value(tile, row)), row)
    return tile
