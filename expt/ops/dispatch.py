"""Chooses between the tuned kernels and the plain PyTorch reference, and shows the kernels to torch.compile."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])
_KERNELS = {"cpu": "numba", "cuda": "triton"}
_reference_only = False


def not_compiled(function: Function) -> Function:
    """torch.compile runs `function` as it is, since it cannot trace through Numba.

    torch.compiler.disable would import the compiler, which takes about as long as importing torch.
    """
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        may_be_traced = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if may_be_traced else function)(*arguments, **keywords)

    return cast(Function, call)


def operator(name: str, empty_result: Callable[..., Tensor]) -> Callable[[Function], Function]:
    """Makes a function one node, `torch.ops.expt.<name>`, in a traced graph. Other callers skip torch's dispatcher."""

    def register(function: Function) -> Function:
        node = torch.library.custom_op(f"expt::{name}", function, mutates_args=())
        node.register_fake(empty_result)
        direct = not_compiled(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return (node if torch.compiler.is_compiling() else direct)(*arguments)

        return cast(Function, call)

    return register


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Use plain PyTorch on every device. Gradients of gradients need this."""
    global _reference_only
    previous, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = previous


def use_cpu_kernels(points: Tensor) -> bool:
    return not _reference_only and _KERNELS.get(points.device.type) == "numba" and points.dtype == torch.float32


def use_gpu_kernels(points: Tensor) -> bool:
    return not _reference_only and _KERNELS.get(points.device.type) == "triton" and points.dtype == torch.float32
