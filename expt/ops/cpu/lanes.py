"""Operations on 32 values at once, for the search kernels: Numba vectorises no loop that yields a mask or an index.

They are written in LLVM's portable vectors, which it splits to fit the processor. A lane is an unsigned 32-bit
integer. A squared distance is held as the bits of its float, which order like its value, with NaN above infinity.
A comparison gives a mask, with a bit for each lane. Arrays are read as C-contiguous rows of 32, without bounds checks.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 32
INFINITY = 0x7F800000

_INTEGER = ir.IntType(32)
_INTEGERS, _FLOATS = ir.VectorType(_INTEGER, WIDTH), ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _INTEGERS))


def _operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable in kernels.

    A parameter of None is an array, and arrives as the address of its data. A number given for lanes fills them.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = zip(cgutils.unpack_tuple(builder, packed[0]), given, parameters, strict=True)
                return emit(builder, *(_converted(context, builder, *each) for each in values))

            return result(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return register


def _converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is None:
        return context.make_array(given)(context, builder, value).data
    if wanted == _LANES != given:
        return _spread(builder, context.cast(builder, value, given, types.uint32))
    return context.cast(builder, value, given, wanted)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, _INTEGER(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _row(builder: Any, data: Any, row: Any, vector: Any) -> Any:
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row])


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def _mask(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, _INTEGER), ir.IntType(64))


def _coordinates(builder: Any, data: Any, block: Any, rows: int) -> list[Any]:
    first = builder.mul(block, block.type(rows))
    places = (builder.add(first, block.type(row)) for row in range(rows))
    return [builder.load(_row(builder, data, place, _FLOATS), align=4) for place in places]


def _squared_length(builder: Any, query: list[Any], points: list[Any]) -> Any:
    xx, yy, zz = (builder.fmul(side, side) for side in map(builder.fsub, query, points))
    return builder.bitcast(builder.fadd(builder.fadd(xx, yy), zz), _INTEGERS)


@_operation(_LANES, None, types.intp, *[types.float32] * 3)
def to_points(builder: Any, blocks: Any, block: Any, *query: Any) -> Any:
    """The distances from x, y, z to the points `blocks[block]`, which are (3, 32)."""
    spread = [_spread(builder, each) for each in query]
    return _squared_length(builder, spread, _coordinates(builder, blocks, block, 3))


@_operation(_LANES, None, types.intp, *[types.float32] * 3)
def to_boxes(builder: Any, boxes: Any, block: Any, *query: Any) -> Any:
    """The distances from x, y, z to `boxes[block]`, which are (6, 32): the lower corners, then the upper."""
    spread, corners, closest = [_spread(builder, each) for each in query], _coordinates(builder, boxes, block, 6), []
    for value, low, high in zip(spread, corners[:3], corners[3:], strict=True):
        raised = builder.select(builder.fcmp_ordered(">", value, low), value, low)
        closest.append(builder.select(builder.fcmp_ordered("<", raised, high), raised, high))
    return _squared_length(builder, spread, closest)


@_operation(_LANES, None, types.intp)
def load(builder: Any, rows: Any, row: Any) -> Any:
    return builder.load(_row(builder, rows, row, _INTEGERS), align=4)


@_operation(_LANES, None, types.intp, _LANES)
def store(builder: Any, rows: Any, row: Any, values: Any) -> Any:
    builder.store(values, _row(builder, rows, row, _INTEGERS), align=4)
    return values


@_operation(_LANES, _LANES, _LANES)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"umin.v{WIDTH}i32", _INTEGERS, a, b)


@_operation(_LANES, _LANES, _LANES)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"umax.v{WIDTH}i32", _INTEGERS, a, b)


@_operation(types.int64, _LANES)
def least(builder: Any, values: Any) -> Any:
    return builder.zext(_call(builder, f"vector.reduce.umin.v{WIDTH}i32", _INTEGER, values), ir.IntType(64))


@_operation(types.int64, _LANES)
def most(builder: Any, values: Any) -> Any:
    return builder.zext(_call(builder, f"vector.reduce.umax.v{WIDTH}i32", _INTEGER, values), ir.IntType(64))


@_operation(_LANES, _LANES, _LANES, _LANES)
def where_equal(builder: Any, a: Any, b: Any, values: Any) -> Any:
    """`values` where `a` equals `b`, and the largest number elsewhere."""
    return builder.or_(values, builder.sext(builder.icmp_unsigned("!=", a, b), _INTEGERS))


@_operation(_LANES, _LANES, types.uint32)
def without(builder: Any, values: Any, lane: Any) -> Any:
    """`values`, with the largest number in one lane."""
    is_lane = builder.icmp_unsigned("==", _INTEGERS(list(range(WIDTH))), _spread(builder, lane))
    return builder.or_(values, builder.sext(is_lane, _INTEGERS))


@_operation(types.int64, _LANES, _LANES)
def equal(builder: Any, a: Any, b: Any) -> Any:
    return _mask(builder, builder.icmp_unsigned("==", a, b))


@_operation(types.int64, _LANES, _LANES)
def below(builder: Any, a: Any, b: Any) -> Any:
    return _mask(builder, builder.icmp_unsigned("<", a, b))


@_operation(types.int64, _LANES, types.float32)
def within(builder: Any, distances: Any, limit: Any) -> Any:
    return _mask(builder, builder.fcmp_ordered("<", builder.bitcast(distances, _FLOATS), _spread(builder, limit)))


@_operation(types.int64, types.int64)
def first(builder: Any, mask: Any) -> Any:
    """The lowest lane in a mask."""
    return builder.cttz(mask, cgutils.false_bit)


@_operation(types.int64, types.int64)
def count(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)
