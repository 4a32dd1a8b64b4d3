"""The public kernels: argument checks, then the best path for the device."""

from typing import Any, cast

import torch
from torch import Tensor

from expt.ops import reference
from expt.ops.dispatch import operator, use_cpu_kernels, use_gpu_kernels
from expt.ops.gpu import checked


def as_coordinates(*clouds: Tensor) -> list[Tensor]:
    # The kernels check no bounds, so nothing of another shape may reach them.
    for cloud in clouds:
        if cloud.ndim != 3 or cloud.shape[2] != 3 or 0 in cloud.shape or cloud.shape[0] != clouds[0].shape[0]:
            shapes = " and ".join(str(tuple(each.shape)) for each in clouds)
            raise ValueError(f"expected non-empty (clouds, points, 3) batches of equal length, got {shapes}")
        if cloud.device != clouds[0].device:
            raise ValueError(f"expected points on one device, got {clouds[0].device} and {cloud.device}")
    dtype = torch.promote_types(clouds[0].dtype, torch.float32)
    return [cloud.detach().to(dtype).contiguous() for cloud in clouds]


def check_count(count: int, size: int) -> None:
    if not 1 <= count <= size:
        raise ValueError(f"cannot pick {count} of {size} points")


def check_ball(radius: float, count: int) -> None:
    if count < 1 or not radius > 0:
        raise ValueError(f"radius and count must be positive, got {radius} and {count}")


def empty_indices(queries: Tensor, count: int) -> Tensor:
    return queries.new_empty((*queries.shape[:-1], count), dtype=torch.long)


def _best(name: str, points: Tensor, *sizes: int) -> checked.Kernel:
    """Choose the fastest form of a search for these points. A GPU's kernel may be made for further `sizes`."""
    kernel: checked.Kernel | None = None
    if use_cpu_kernels(points):
        from expt.ops.cpu import search

        kernel = getattr(search, name)
    elif use_gpu_kernels(points):
        kernel = getattr(checked, name)(points.device, points.shape[1], *sizes)
    return kernel or getattr(reference, name)


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    """Pick points that are spread evenly: first point 0, then each time the point farthest from those picked.

    Args:
        points: The coordinates, as (clouds, points, 3).
        count: How many to pick from each cloud.

    Returns:
        Indices (clouds, count).

    Raises:
        ValueError: `points` has another shape or is empty, or `count` is not between 1 and the number of points.

    Example:
        points = torch.rand(2, 1024, 3)
        centres = expt.ops.gather_points(points, expt.ops.farthest_point_sample(points, 128))  # (2, 128, 3)
    """
    (points,) = as_coordinates(points)
    return _sample(points, count)


@operator("farthest_point_sample", lambda points, count: points.new_empty((points.shape[0], count), dtype=torch.long))
def _sample(points: Tensor, count: int) -> Tensor:
    check_count(count, points.shape[1])
    return _best("farthest_point_sample", points)(points, count)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Find the first points, in the cloud's order, that lie within a radius of each centre.

    Args:
        points: The coordinates, as (clouds, points, 3).
        centres: The centres of the balls, as (clouds, centres, 3).
        radius: A point counts if it is closer to the centre than this.
        count: How many points to find for each centre.

    Returns:
        Indices (clouds, centres, count). A row with fewer hits is padded with its first hit. A row with no hit is all
        0.

    Raises:
        ValueError: The shapes or devices do not fit, or `radius` or `count` is not positive.
    """
    points, centres = as_coordinates(points, centres)
    check_ball(radius, count)
    return (reference.traced_ball_query if torch.compiler.is_exporting() else _ball_query)(
        points, centres, radius, count
    )


@operator("ball_query", lambda points, centres, radius, count: empty_indices(centres, count))
def _ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    return _best("ball_query", points, count)(points, centres, radius, count)


def knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    """Find the nearest points to each query.

    Args:
        points: The coordinates, as (clouds, points, 3).
        queries: The places to search from, as (clouds, queries, 3).
        count: How many points to find for each query.

    Returns:
        Indices (clouds, queries, count), the nearest first. Ties go to the lower index.

    Raises:
        ValueError: The shapes or devices do not fit, or `count` is not between 1 and the number of points.
    """
    points, queries = as_coordinates(points, queries)
    return (reference.traced_knn if torch.compiler.is_exporting() else _knn)(points, queries, count)


@operator("knn", lambda points, queries, count: empty_indices(queries, count))
def _knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    check_count(count, points.shape[1])
    return _best("knn", points, count)(points, queries, count)


def gather_points(values: Tensor, indices: Tensor) -> Tensor:
    """Take the rows of each cloud at some indices, such as those that the searches return.

    Args:
        values: A row for each point, as (clouds, points, channels).
        indices: Indices within each cloud, as (clouds, ...), from 0 to `points - 1`.

    Returns:
        A tensor (clouds, ..., channels).

    Raises:
        IndexError: An index lies outside its cloud. On a GPU or in a compiled graph, torch's own bounds check fails.
    """
    clouds, size, _ = values.shape
    is_outside = (indices < 0) | (indices >= size)
    if indices.device.type != "cpu" or torch.compiler.is_compiling():  # where looking would wait, or break the graph
        return reference.gather_points(values, torch.where(is_outside, clouds * size, indices))
    if is_outside.any():
        raise IndexError(
            f"expected indices from 0 to {size - 1} within each cloud, got {int(indices[is_outside][0])}. "
            "Replace any padding with an index of that cloud"
        )
    return reference.gather_points(values, indices)


def interpolate(values: Tensor, points: Tensor, queries: Tensor) -> Tensor:
    """Give each query the mean of the values at its three nearest points, weighted by inverse distance.

    Args:
        values: A row for each point, as (clouds, points, channels). Only these get a gradient.
        points: The coordinates, as (clouds, points, 3).
        queries: The places to search from, as (clouds, queries, 3).

    Returns:
        A tensor (clouds, queries, channels).

    Raises:
        ValueError: The shapes or devices of `points` and `queries` do not fit.
    """
    count = 3 if torch.compiler.is_exporting() else min(3, points.shape[1])  # a graph serves clouds of any size
    return weighted_by_nearness(values, points, queries, knn(points, queries, count))


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def weighted_by_nearness(values: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    """Interpolate from neighbours that are already found. It is linear, and each direction is the other's gradient."""
    if values.ndim != 3 or values.shape[:2] != points.shape[:2] or values.device != points.device:
        raise ValueError(
            f"expected a row of values for each point of {tuple(points.shape)} on {points.device}, "
            f"got {tuple(values.shape)} on {values.device}"
        )
    values, points, queries = _widened(values), _widened(points), _widened(queries)
    is_tuned = use_gpu_kernels(values) and use_gpu_kernels(points) and use_gpu_kernels(queries)
    if not is_tuned or torch.compiler.is_exporting():
        return reference.interpolate(values, points, queries, found)
    return cast(Tensor, _interpolate(values, points.detach(), queries.detach(), found))


@torch.library.custom_op("expt::interpolate", mutates_args=())
def _interpolate(values: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    kernel = checked.interpolate(values.device) if use_gpu_kernels(values) else None
    return (kernel or reference.interpolate)(values, points, queries, found)


@torch.library.custom_op("expt::interpolate_backward", mutates_args=())
def _interpolate_backward(gradient: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    # The kernel adds in no fixed order. In deterministic mode, the reference's index_add does.
    may_vary = use_gpu_kernels(gradient) and not torch.are_deterministic_algorithms_enabled()
    kernel = checked.interpolate_backward(gradient.device) if may_vary else None
    return (kernel or reference.interpolate_backward)(gradient, points, queries, found)


def _save_neighbourhoods(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


_interpolate.register_fake(lambda x, points, queries, found: x.new_empty((*queries.shape[:2], x.shape[2])))
_interpolate_backward.register_fake(lambda x, points, queries, found: x.new_empty((*points.shape[:2], x.shape[2])))
_interpolate.register_autograd(
    lambda ctx, x: (_interpolate_backward(x, *ctx.saved_tensors), None, None, None), setup_context=_save_neighbourhoods
)
_interpolate_backward.register_autograd(
    lambda ctx, x: (_interpolate(x, *ctx.saved_tensors), None, None, None), setup_context=_save_neighbourhoods
)
