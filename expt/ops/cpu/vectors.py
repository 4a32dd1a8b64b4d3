"""Vectors of LANES floats, and matrix products on rows that are in the cache. Nothing here checks bounds.

Numba's own vectoriser keeps no sums in registers across a product's inner loop. BLAS would need its operands in memory,
and writing and reading them costs as much as multiplying them.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import overload
from torch import Tensor

from expt.ops.cpu import numba_internals
from expt.ops.cpu.compiling import Array, call_llvm, held_as, instruction, kernel, repeated

# Numba keeps its cache by these features, so stored code never meets another LANES.
LANES = 32 if "+avx512f" in numba_internals.cpu_features else 16  # two registers on x86

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
TILE = 6  # rows that `multiply` takes at once; their sums fill twelve registers
ROWS = 8 if LANES == 32 else 6  # of the sparse kernels' tiles: half of AVX-512's registers, or twelve of AVX2's sixteen
LINE = 16  # floats in a cache line

_INTEGER = ir.IntType(32)
_INTEGERS = ir.VectorType(_INTEGER, LANES)
# The polynomial through 2 ** x at six Chebyshev nodes in [-1/2, 1/2], highest power first. It is off by 1e-7.
_POWER_OF_TWO = (0.00133908634, 0.00967603192, 0.0555035711, 0.240221075, 0.693147188, 1.00000008)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number in the lowest bits, with an exponent's bias
_LOWEST_POWER = -70.0  # too small to count in a softmax, and far from the slow denormal numbers


@held_as(_FLOATS)
class _VectorType(types.Type):
    pass


_VECTOR = _VectorType(f"float32x{LANES}")
_TILE = types.UniTuple(_VECTOR, ROWS)  # a tile of a product: vectors of sums that stay in registers


def _matrix(context: Any, builder: Any, value: Any, kind: Any) -> Callable[[Any, Any], Any]:
    """Turn a matrix into a function that gives the address of an element, by row and column."""
    if kind.ndim != 2 or kind.dtype != types.float32:
        raise TypeError(f"expected a float32 matrix, got {kind}")
    array = numba_internals.make_array(context, kind)(context, builder, value)
    return lambda row, column: numba_internals.get_item_pointer(context, builder, kind, array, [row, column])


def _rows(context: Any, builder: Any, value: Any, kind: Any) -> Callable[[Any, Any], Any]:
    """Turn a matrix into a function that gives the address of a vector, by row and column."""
    if kind.layout != "C":
        raise TypeError(f"expected contiguous rows, got {kind}")
    element = _matrix(context, builder, value, kind)
    return lambda row, column: builder.bitcast(element(row, column), _FLOATS.as_pointer())


@instruction(_VECTOR, types.float32)
def spread(builder: Any, number: Any) -> Any:
    """Put `number` in every lane."""
    return repeated(builder, number, LANES)


@instruction(_VECTOR, _matrix, types.intp, types.intp)
def spread_element(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Put `matrix[row, column]` in every lane, without Numba's test for a negative index."""
    return repeated(builder, builder.load(matrix(row, column)), LANES)


@instruction(_VECTOR, _rows, types.intp, types.intp)
def load(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Read `matrix[row, column : column + LANES]`."""
    return builder.load(matrix(row, column), align=4)


@instruction(types.void, _rows, types.intp, types.intp, _VECTOR)
def store(builder: Any, matrix: Any, row: Any, column: Any, vector: Any) -> None:
    builder.store(vector, matrix(row, column), align=4)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute a * b + c, in one instruction where there is one."""
    return call_llvm(builder, f"fmuladd.v{LANES}f32", _FLOATS, a, b, c)


multiply_add = instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR)(_multiply_add)


@instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def if_beats(builder: Any, value: Any, other: Any, then: Any, otherwise: Any) -> Any:
    """Take `then` in the lanes where `value` is above `other` or is NaN, which torch's maximum and ReLU keep too."""
    is_above, is_nan = builder.fcmp_ordered(">", value, other), builder.fcmp_unordered("!=", value, value)
    return builder.select(builder.or_(is_above, is_nan), then, otherwise)


def _define(symbol: Callable[[Any, Any], Any], name: str) -> None:
    apply = instruction(_VECTOR, _VECTOR, _VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def in_panels(matrix: Tensor) -> Tensor:
    """Cut a matrix into panels of LANES columns, as (panels * rows, LANES), each with its rows together in memory."""
    return matrix.reshape(len(matrix), -1, LANES).transpose(0, 1).reshape(-1, LANES).contiguous()


def from_panels(panels: Tensor, rows: int) -> Tensor:
    return panels.view(-1, rows, LANES).transpose(0, 1).flatten(1)


@kernel
def scratch(rows: int, columns: int) -> Array:
    """Make zeros with room for a last tile, either way round. The wider rows spread a panel over the cache's sets."""
    size = (rows + TILE) * (columns + LINE)
    room = np.zeros(size + LINE, np.float32)
    skipped = -(np.int64(room.ctypes.data) // 4) % LINE
    return room[skipped : skipped + size].reshape(rows + TILE, columns + LINE)


@kernel
def multiply(
    a: Array, rows: int, depth: int, b: Array, first: int, column: int, out: Array, out_column: int, adds: bool
) -> None:
    """Write or add `a[:rows, :depth] @ b[first : first + depth]` for one panel. `a` and `out` must be scratch."""
    for row in range(0, rows, TILE):
        s0 = s1 = s2 = s3 = s4 = s5 = spread(0)
        for k in range(depth):
            factor = load(b, first + k, column)
            s0 = multiply_add(spread_element(a, row, k), factor, s0)
            s1 = multiply_add(spread_element(a, row + 1, k), factor, s1)
            s2 = multiply_add(spread_element(a, row + 2, k), factor, s2)
            s3 = multiply_add(spread_element(a, row + 3, k), factor, s3)
            s4 = multiply_add(spread_element(a, row + 4, k), factor, s4)
            s5 = multiply_add(spread_element(a, row + 5, k), factor, s5)
        sums = s0, s1, s2, s3, s4, s5
        for i in range(TILE):
            store(out, row + i, out_column, sums[i] + load(out, row + i, out_column) if adds else sums[i])


def _indices(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Turn an array of indices into a function that loads the one at a place."""
    if (kind.ndim, kind.dtype, kind.layout) != (1, types.int32, "C"):
        raise TypeError(f"expected contiguous int32 indices, got {kind}")
    data = numba_internals.make_array(context, kind)(context, builder, value).data
    return lambda place: builder.sext(builder.load(builder.gep(data, [place])), place.type)


def _add_outer(builder: Any, tile: Any, addresses: list[Any], vector: Any) -> Any:
    for row, address in enumerate(addresses):
        factor = repeated(builder, builder.load(address), LANES)
        tile = builder.insert_value(tile, _multiply_add(builder, factor, vector, builder.extract_value(tile, row)), row)
    return tile


@instruction(_TILE, _VECTOR)
def filled(builder: Any, vector: Any) -> Any:
    """Make a tile with `vector` in every row."""
    tile = ir.ArrayType(_FLOATS, ROWS)(ir.Undefined)
    for row in range(ROWS):
        tile = builder.insert_value(tile, vector, row)
    return tile


@instruction(_TILE, _TILE, _matrix, types.intp, types.intp, _VECTOR)
def add_along_row(builder: Any, tile: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Compute `tile[i] + matrix[row, column + i] * vector` for each row i."""
    first = matrix(row, column)
    return _add_outer(builder, tile, [builder.gep(first, [column.type(i)]) for i in range(ROWS)], vector)


@instruction(_TILE, _TILE, _matrix, _indices, types.intp, types.intp, types.intp, _VECTOR)
def add_gathered(
    builder: Any, tile: Any, matrix: Any, rows: Any, first: Any, last: Any, column: Any, vector: Any
) -> Any:
    """Compute `tile[i] + matrix[rows[min(first + i, last)], column] * vector` for each row i."""
    places = (call_llvm(builder, "smin.i64", first.type, builder.add(first, first.type(i)), last) for i in range(ROWS))
    starts = [matrix(rows(place), column.type(0)) for place in places]
    return _add_outer(builder, tile, [builder.gep(start, [column]) for start in starts], vector)


@instruction(types.void, _matrix, types.intp, types.intp)
def prefetch(builder: Any, matrix: Any, row: Any, column: Any) -> None:
    """Ask for the cache line of `matrix[row, column]`, without waiting for it."""
    address = builder.bitcast(matrix(row, column), ir.IntType(8).as_pointer())
    call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _INTEGER(0), _INTEGER(3), _INTEGER(1))


@instruction(_VECTOR, _TILE, _VECTOR)
def largest(builder: Any, tile: Any, most: Any) -> Any:
    """Take each lane's maximum over the tile's rows and `most`. NaN in a row is passed over."""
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
    """Raise 2 to each number of a tile, which must be below 128 or NaN. A loop in Numba would take it to memory."""
    for row in range(ROWS):
        tile = builder.insert_value(tile, _power_of_two(builder, builder.extract_value(tile, row)), row)
    return tile
