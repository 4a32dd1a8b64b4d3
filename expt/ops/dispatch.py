"""Chooses between the tuned kernels and the plain PyTorch reference, and shows the kernels to torch.compile."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from expt._base.compat import hide_from_compiler
from expt.ops.offsets import read_afresh

Function = TypeVar("Function", bound=Callable[..., Any])
_KERNELS = {"cpu": "numba", "cuda": "triton"}
_reference_only = False


def _when_traced(stand_in: Callable[..., Any], function: Function) -> Function:
    """A traced graph gets `stand_in`. Every other caller gets `function`, which torch.compile never looks into."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return (stand_in if torch.compiler.is_compiling() else eager)(*arguments, **keywords)

    eager = hide_from_compiler(call, function)
    return cast(Function, functools.wraps(function)(call))


def not_compiled(function: Function) -> Function:
    """torch.compile breaks its graph and runs `function` as it is, since it cannot trace through Numba."""
    return _when_traced(
        lambda *arguments, **keywords: torch.compiler.disable(function)(*arguments, **keywords), function
    )


def operator(name: str, empty_result: Callable[..., Tensor]) -> Callable[[Function], Function]:
    """Makes a function one node, `torch.ops.expt.<name>`, in a traced graph. Other callers skip torch's dispatcher."""

    def register(function: Function) -> Function:
        # A CUDA graph cannot record the host's reading of offsets.
        tags = [torch.Tag.cudagraph_unsafe] if "offsets" in inspect.signature(function).parameters else []
        schema = torch.library.infer_schema(function, mutates_args=())
        node = torch.library.custom_op(
            f"expt::{name}", read_afresh()(function), mutates_args=(), schema=schema, tags=tags
        )
        node.register_fake(empty_result)
        return _when_traced(node, function)

    return register


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Use plain PyTorch in place of expt's fast kernels within a `with` block. Gradients of gradients need this.

    Returns:
        A context manager.
    """
    global _reference_only
    previous, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = previous


def uses_reference_only() -> bool:
    return _reference_only


def use_cpu_kernels(points: Tensor) -> bool:
    if _reference_only or _KERNELS.get(points.device.type) != "numba" or points.dtype != torch.float32:
        return False
    from expt.ops.cpu import numba_internals

    return numba_internals is not None


def use_gpu_kernels(points: Tensor) -> bool:
    return not _reference_only and _KERNELS.get(points.device.type) == "triton" and points.dtype == torch.float32
