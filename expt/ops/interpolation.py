"""Interpolation from neighbours that are already found. It is linear, and each direction is the other's gradient."""

from typing import Any, cast

import torch
from torch import Tensor

from expt.ops import reference
from expt.ops.dispatch import use_gpu_kernels
from expt.ops.gpu import checked


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def weighted_by_nearness(values: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    if values.ndim != 3 or values.shape[:2] != points.shape[:2] or values.device != points.device:
        raise ValueError(
            f"expected a row of values for each point of {tuple(points.shape)} on {points.device}, "
            f"got {tuple(values.shape)} on {values.device}"
        )
    values, points, queries = _widened(values), _widened(points), _widened(queries)
    is_tuned = use_gpu_kernels(values) and use_gpu_kernels(points) and use_gpu_kernels(queries)
    if not is_tuned or torch.compiler.is_exporting():
        return reference.interpolate(values, points, queries, found)
    return cast(Tensor, _forward(values, points.detach(), queries.detach(), found))


@torch.library.custom_op("expt::interpolate", mutates_args=())
def _forward(values: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    kernel = checked.interpolate(values.device) if use_gpu_kernels(values) else None
    return (kernel or reference.interpolate)(values, points, queries, found)


@torch.library.custom_op("expt::interpolate_backward", mutates_args=())
def _backward(gradient: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    # The kernel adds in no fixed order. In deterministic mode, the reference's index_add does.
    may_vary = use_gpu_kernels(gradient) and not torch.are_deterministic_algorithms_enabled()
    kernel = checked.interpolate_backward(gradient.device) if may_vary else None
    return (kernel or reference.interpolate_backward)(gradient, points, queries, found)


def _save_neighbourhoods(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


_forward.register_fake(lambda x, points, queries, found: x.new_empty((*queries.shape[:2], x.shape[2])))
_backward.register_fake(lambda x, points, queries, found: x.new_empty((*points.shape[:2], x.shape[2])))
_forward.register_autograd(
    lambda ctx, x: (_backward(x, *ctx.saved_tensors), None, None, None), setup_context=_save_neighbourhoods
)
_backward.register_autograd(
    lambda ctx, x: (_forward(x, *ctx.saved_tensors), None, None, None), setup_context=_save_neighbourhoods
)
