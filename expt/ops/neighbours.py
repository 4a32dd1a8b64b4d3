"""The public kernels: argument checks, then the best path for the device."""

import torch
from torch import Tensor

from expt.ops import reference, traced
from expt.ops.dispatch import operator, use_cpu_kernels, use_gpu_kernels
from expt.ops.gpu import checked
from expt.ops.interpolation import weighted_by_nearness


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


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    """Indices (clouds, count): point 0, then each time the point farthest from those chosen."""
    (points,) = as_coordinates(points)
    return _sample(points, count)


@operator("farthest_point_sample", lambda points, count: points.new_empty((points.shape[0], count), dtype=torch.long))
def _sample(points: Tensor, count: int) -> Tensor:
    check_count(count, points.shape[1])
    if use_cpu_kernels(points):
        from expt.ops.cpu import search

        return search.farthest_point_sample(points, count)
    if use_gpu_kernels(points) and (kernel := checked.farthest_point_sample(points.device, points.shape[1])):
        return kernel(points, None, count, None)
    return reference.farthest_point_sample(points, count)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Indices (clouds, centres, count) of the first points closer than `radius` to each centre.

    Rows with fewer hits are padded with their first hit. A row with no hit is all 0.
    """
    points, centres = as_coordinates(points, centres)
    check_ball(radius, count)
    return (traced.ball_query if torch.compiler.is_exporting() else _ball_query)(points, centres, radius, count)


@operator("ball_query", lambda points, centres, radius, count: empty_indices(centres, count))
def _ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    if use_cpu_kernels(points):
        from expt.ops.cpu import search

        return search.ball_query(points, centres, radius, count)
    if use_gpu_kernels(points) and (kernel := checked.ball_query(points.device, points.shape[1], count)):
        return kernel(points, None, centres, None, radius, count)
    return reference.ball_query(points, centres, radius, count)


def knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    """Indices (clouds, queries, count) of the nearest points, nearest first; ties go to the lower index."""
    points, queries = as_coordinates(points, queries)
    return (traced.knn if torch.compiler.is_exporting() else _knn)(points, queries, count)


@operator("knn", lambda points, queries, count: empty_indices(queries, count))
def _knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    check_count(count, points.shape[1])
    if use_cpu_kernels(points):
        from expt.ops.cpu import search

        return search.knn(points, queries, count)
    if use_gpu_kernels(points) and (kernel := checked.knn(points.device, points.shape[1], count)):
        return kernel(points, None, queries, None, count)
    return reference.knn(points, queries, count)


def interpolate(values: Tensor, points: Tensor, queries: Tensor) -> Tensor:
    """(clouds, queries, channels) from the `values` of the three nearest points. Only `values` gets a gradient."""
    count = 3 if torch.compiler.is_exporting() else min(3, points.shape[1])  # a graph serves clouds of any size
    return weighted_by_nearness(values, points, queries, knn(points, queries, count))
