"""Compiles kernels, gives them LLVM's portable vector instructions, and spreads them over torch's number of threads.

Numba's own `parallel=True` is not used: with GNU OpenMP it aborts a forked loader worker, and its
fallback cannot be entered from two threads. Kernels here release the GIL and run on a Python pool.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray
from torch import Tensor

from expt._base.compat import openmp_parallel
from expt.ops.cpu import numba_internals
from expt.ops.dispatch import Function

Array = NDArray[Any]
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def kernel(function: Function) -> Function:
    # No fastmath: fused multiply-adds would round differently from the reference.
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="expt-kernel")


# A forked child inherits the pool but none of its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def as_arrays(*arguments: Any) -> list[Any]:
    return [each.detach().numpy() if isinstance(each, Tensor) else each for each in arguments]


def shares(items: int | Array) -> list[tuple[int, int]]:
    """Divide work into a start and a stop for each thread. `items` is their number, or the cost of each item."""
    if isinstance(items, np.ndarray):
        halfway, starts = items.cumsum() - items / 2, [start for start, _ in shares(int(items.sum()))]
        return list(itertools.pairwise([*np.searchsorted(halfway, starts).tolist(), len(items)]))
    threads = max(1, min(torch.get_num_threads(), items))
    return [(items * thread // threads, items * (thread + 1) // threads) for thread in range(threads)]


def run_parallel(function: Callable[..., None], items: int | Array, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on ranges that cover `items`; tensors arrive as arrays."""
    arrays = as_arrays(*arguments)
    first, *rest = shares(items)
    others = [_pool().submit(function, *share, *arrays) for share in rest]
    try:
        function(*first, *arrays)
    finally:
        wait(others)
    for other in others:
        other.result()


def run_on_team(function: Callable[..., None], items: int | Array, *arguments: Any) -> None:
    """Do as `run_parallel` on torch's OpenMP threads, which spin after each operator and would starve the pool.

    It is for the fused layers only: OpenMP hangs in a forked process, where a network would hang in torch anyway.
    """
    waiting, arrays = shares(items), as_arrays(*arguments)
    if len(waiting) == 1 or (start_team := openmp_parallel()) is None:
        run_parallel(function, items, *arrays)
        return
    function(0, 0, *arrays)  # compiles it here, where an error or Ctrl-C can be raised
    taken, errors = iter(waiting), []

    def work(_: object) -> None:
        try:
            for share in taken:  # OpenMP may grant fewer threads than it is asked for
                function(*share, *arrays)
        except BaseException as error:  # noqa: BLE001  ctypes would print it and go on
            errors.append(error)

    start_team(_WORK(work), None, torch.get_num_threads(), 0)
    work(None)  # nothing is left, unless a signal's exception struck before the `try`
    if errors:
        raise errors[0]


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
