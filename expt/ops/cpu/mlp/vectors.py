"""Vectors of LANES floats. Numba's own vectoriser keeps no sums in registers across a matrix product's inner loop.

Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import overload

from expt.ops.cpu import numba_internals
from expt.ops.cpu.instructions import call_llvm, held_as, instruction, repeated

# Numba keeps its cache by these features, so stored code never meets another LANES.
LANES = 32 if "+avx512f" in numba_internals.cpu_features else 16  # two registers on x86

_FLOATS = ir.VectorType(ir.FloatType(), LANES)


@held_as(_FLOATS)
class _VectorType(types.Type):
    pass


_VECTOR = _VectorType(f"float32x{LANES}")


def _matrix(context: Any, builder: Any, value: Any, kind: Any) -> Callable[[Any, Any], Any]:
    """The address of an element, by row and column."""
    if kind.ndim != 2 or kind.dtype != types.float32:
        raise TypeError(f"expected a float32 matrix, got {kind}")
    array = numba_internals.make_array(context, kind)(context, builder, value)
    return lambda row, column: numba_internals.get_item_pointer(context, builder, kind, array, [row, column])


def _rows(context: Any, builder: Any, value: Any, kind: Any) -> Callable[[Any, Any], Any]:
    """The address of a vector."""
    if kind.layout != "C":
        raise TypeError(f"expected contiguous rows, got {kind}")
    element = _matrix(context, builder, value, kind)
    return lambda row, column: builder.bitcast(element(row, column), _FLOATS.as_pointer())


@instruction(_VECTOR, types.float32)
def spread(builder: Any, number: Any) -> Any:
    """`number` in every lane."""
    return repeated(builder, number, LANES)


@instruction(_VECTOR, _matrix, types.intp, types.intp)
def spread_element(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]` in every lane, without Numba's test for a negative index."""
    return repeated(builder, builder.load(matrix(row, column)), LANES)


@instruction(_VECTOR, _rows, types.intp, types.intp)
def load(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`."""
    return builder.load(matrix(row, column), align=4)


@instruction(types.void, _rows, types.intp, types.intp, _VECTOR)
def store(builder: Any, matrix: Any, row: Any, column: Any, vector: Any) -> None:
    builder.store(vector, matrix(row, column), align=4)


@instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where there is one."""
    return call_llvm(builder, f"fmuladd.v{LANES}f32", _FLOATS, a, b, c)


@instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def if_beats(builder: Any, value: Any, other: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `value` is above `other` or is NaN, which torch's maximum and ReLU keep too."""
    is_above, is_nan = builder.fcmp_ordered(">", value, other), builder.fcmp_unordered("!=", value, value)
    return builder.select(builder.or_(is_above, is_nan), then, otherwise)


def _define(symbol: Callable[[Any, Any], Any], name: str) -> None:
    apply = instruction(_VECTOR, _VECTOR, _VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
