"""SIMD vectors for Numba, whose own vectoriser keeps no sums in registers across a matrix product's inner loop.

A vector is LANES floats, which LLVM maps to whatever registers the processor has. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

# Numba keeps its cache by these features, so stored code never meets another LANES.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 32 if "+avx512f" in _FEATURES else 16  # two registers on x86
Vector = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType(f"float32x{LANES}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(typer))


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, array), [row, column]
    )


def _repeated(builder: Any, number: Any) -> Any:
    single = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), LANES)(None))


def _is_matrix(array: Any) -> bool:
    return bool(array.ndim == 2 and array.dtype == types.float32)


@_instruction
def spread(_: Any, number: Any) -> Any:
    """`number` in every lane."""
    return _VECTOR(types.float32), lambda context, builder, signature, values: _repeated(builder, values[0])


@_instruction
def spread_element(_: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column]` in every lane, without Numba's test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeated(builder, builder.load(_address(context, builder, array, *values)))

    return (_VECTOR(array, types.intp, types.intp), emit) if _is_matrix(array) else None


@_instruction
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, array, *values), _FLOATS.as_pointer()), align=4)

    return (_VECTOR(array, types.intp, types.intp), emit) if _is_matrix(array) and array.layout == "C" else None


@_instruction
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values[:3]), _FLOATS.as_pointer())
        builder.store(values[3], address, align=4)

    signature = types.void(array, types.intp, types.intp, _VECTOR)
    return (signature, emit) if _is_matrix(array) and array.layout == "C" else None


@_instruction
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where there is one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), values)

    return _VECTOR(*[_VECTOR] * 3), emit


@_instruction
def if_beats(_: Any, value: Any, other: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `value` is above `other` or is NaN, which torch's maximum and ReLU keep too."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_above, is_nan = builder.fcmp_ordered(">", *values[:2]), builder.fcmp_unordered("!=", values[0], values[0])
        return builder.select(builder.or_(is_above, is_nan), *values[2:])

    return _VECTOR(*[_VECTOR] * 4), emit


def _define(symbol: Callable[[Any, Any], Any], name: str) -> None:
    @_instruction
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, values: getattr(builder, name)(*values)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
