"""Lets kernels call LLVM's portable vector instructions, which it splits to fit the processor."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from expt.ops.cpu import numba_internals


def held_as(vector: Any) -> Callable[[type], type]:
    """Makes the values of a Numba type LLVM vectors."""

    def register(kind: type) -> type:
        register_model(kind)(lambda manager, instance: models.PrimitiveModel(manager, instance, vector))
        return kind

    return register


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable in kernels.

    A parameter is a Numba type to cast to, or a function of (context, builder, value, its type) that converts.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                def converted(value: Any, kind: Any, wanted: Any) -> Any:
                    if isinstance(wanted, types.Type):
                        return numba_internals.cast(context, builder, value, kind, wanted)
                    return wanted(context, builder, value, kind)

                values = zip(numba_internals.unpack_tuple(builder, packed[0]), given, parameters, strict=True)
                return emit(builder, *(converted(*each) for each in values))

            return result(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return register


def repeated(builder: Any, value: Any, width: int) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, width)(None))


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(numba_internals.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)
