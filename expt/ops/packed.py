"""The kernels for clouds of varying size: points are concatenated, and `offsets` says where each cloud ends.

Indices count through the whole batch. Each cloud gets exactly the result that it would get alone.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from expt.ops import neighbours
from expt.ops.dispatch import operator, use_cpu_kernels, use_gpu_kernels
from expt.ops.gpu import checked
from expt.ops.neighbours import weighted_by_nearness
from expt.ops.offsets import sizes_of

_Sizes = tuple[list[int], list[int]]

__all__ = ["ball_query", "farthest_point_sample", "interpolate", "knn"]


def _coordinates(*clouds: Tensor) -> list[Tensor]:
    return [each[0] for each in neighbours.as_coordinates(*(cloud[None] for cloud in clouds))]


def _sizes(offsets: Tensor, total: int, other_offsets: Tensor, other_total: int | None) -> _Sizes:
    sizes, others = sizes_of(offsets, total), sizes_of(other_offsets, other_total)
    if len(sizes) != len(others):
        raise ValueError(f"expected equally many clouds, got {len(sizes)} and {len(others)}")
    return sizes, others


def _clouds(points: Tensor, others: Tensor, sizes: _Sizes) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each cloud's first row, with its `points` and `others` as batches of one."""
    first = 0
    for cloud, other in zip(points.split(sizes[0]), others.split(sizes[1]), strict=True):
        yield first, cloud[None], other[None]
        first += len(cloud)


def farthest_point_sample(points: Tensor, offsets: Tensor, sample_offsets: Tensor) -> Tensor:
    """Pick points that are spread evenly over each cloud, as `expt.ops.farthest_point_sample` does.

    Args:
        points: The coordinates of all clouds, as (points, 3).
        offsets: Where each cloud ends in `points`, as (clouds,). No cloud may be empty.
        sample_offsets: Where each cloud's picks are to end in the result, as (clouds,).

    Returns:
        Indices (samples,) into `points`.

    Raises:
        ValueError: The shapes or offsets do not fit, or a cloud has fewer points than are asked of it.
    """
    return _sample(points.detach(), offsets, sample_offsets)


def _empty_sample(points: Tensor, offsets: Tensor, sample_offsets: Tensor) -> Tensor:
    least = 2 if offsets.shape[0] > 1 else 1  # BatchNorm asks whether it has more than one row
    return points.new_empty(torch.library.get_ctx().new_dynamic_size(min=least), dtype=torch.long)


@operator("packed_farthest_point_sample", _empty_sample)
def _sample(points: Tensor, offsets: Tensor, sample_offsets: Tensor) -> Tensor:
    (points,) = _coordinates(points)
    sizes, counts = _sizes(offsets, len(points), sample_offsets, None)
    for size, count in zip(sizes, counts, strict=True):
        neighbours.check_count(count, size)
    if use_gpu_kernels(points) and (kernel := checked.farthest_point_sample(points.device, max(sizes))):
        return kernel(points, sum(counts), (offsets, sample_offsets))
    chosen = points.new_empty(sum(counts), dtype=torch.long)
    clouds = list(_clouds(points, chosen, (sizes, counts)))

    def sample(start: int, stop: int) -> None:
        for first, cloud, places in clouds[start:stop]:
            places.numpy()[:] = neighbours.farthest_point_sample(cloud, places.shape[1]).numpy() + first

    if use_cpu_kernels(points):
        from expt.ops.cpu.compiling import run_parallel

        run_parallel(sample, len(clouds))  # one cloud's sampling cannot be shared among threads
        return chosen
    return torch.cat([neighbours.farthest_point_sample(cloud, n.shape[1])[0] + first for first, cloud, n in clouds])


def ball_query(
    points: Tensor, offsets: Tensor, centres: Tensor, centre_offsets: Tensor, radius: float, count: int
) -> Tensor:
    """Find the first points of the same cloud that lie within a radius of each centre.

    Args:
        points: The coordinates of all clouds, as (points, 3).
        offsets: Where each cloud ends in `points`, as (clouds,). No cloud may be empty.
        centres: The centres of the balls, of all clouds, as (centres, 3).
        centre_offsets: Where each cloud ends in `centres`, as (clouds,).
        radius: A point counts if it is closer to the centre than this.
        count: How many points to find for each centre.

    Returns:
        Indices (centres, count) into `points`. A row with fewer hits is padded with its first hit. A row with no hit
        holds its cloud's first point.

    Raises:
        ValueError: The shapes or offsets do not fit, or `radius` or `count` is not positive.
    """
    neighbours.check_ball(radius, count)
    return _ball_query(points.detach(), offsets, centres.detach(), centre_offsets, radius, count)


def _empty_search(points: Tensor, offsets: Tensor, queries: Tensor, *others: int) -> Tensor:
    return neighbours.empty_indices(queries, count=others[-1])


@operator("packed_ball_query", _empty_search)
def _ball_query(
    points: Tensor, offsets: Tensor, centres: Tensor, centre_offsets: Tensor, radius: float, count: int
) -> Tensor:
    points, centres = _coordinates(points, centres)
    sizes = _sizes(offsets, len(points), centre_offsets, len(centres))
    if use_gpu_kernels(points) and (kernel := checked.ball_query(points.device, max(sizes[0]), count)):
        return kernel(points, centres, radius, count, (offsets, centre_offsets))
    clouds = _clouds(points, centres, sizes)
    return torch.cat([neighbours.ball_query(cloud, own, radius, count)[0] + first for first, cloud, own in clouds])


def knn(points: Tensor, offsets: Tensor, queries: Tensor, query_offsets: Tensor, count: int) -> Tensor:
    """Find the nearest points of the same cloud to each query.

    Args:
        points: The coordinates of all clouds, as (points, 3).
        offsets: Where each cloud ends in `points`, as (clouds,). No cloud may be empty.
        queries: The places to search from, of all clouds, as (queries, 3).
        query_offsets: Where each cloud ends in `queries`, as (clouds,).
        count: How many points to find for each query.

    Returns:
        Indices (queries, count) into `points`, the nearest first. In a cloud of fewer than `count` points, a row is
        padded with its nearest.

    Raises:
        ValueError: The shapes or offsets do not fit, or `count` is not positive.
    """
    if count < 1:
        raise ValueError(f"count must be positive, got {count}")
    return _knn(points.detach(), offsets, queries.detach(), query_offsets, count)


@operator("packed_knn", _empty_search)
def _knn(points: Tensor, offsets: Tensor, queries: Tensor, query_offsets: Tensor, count: int) -> Tensor:
    points, queries = _coordinates(points, queries)
    sizes = _sizes(offsets, len(points), query_offsets, len(queries))
    if use_gpu_kernels(points) and (kernel := checked.knn(points.device, max(sizes[0]), count)):
        return kernel(points, queries, count, (offsets, query_offsets))
    parts = []
    for first, cloud, own in _clouds(points, queries, sizes):
        found = neighbours.knn(cloud, own, min(count, cloud.shape[1]))[0] + first
        parts.append(torch.cat([found, found[:, :1].expand(-1, count - found.shape[1])], dim=1))
    return torch.cat(parts)


def interpolate(values: Tensor, points: Tensor, offsets: Tensor, queries: Tensor, query_offsets: Tensor) -> Tensor:
    """Give each query the mean of the values at its cloud's three nearest points, weighted by inverse distance.

    Args:
        values: A row for each point, as (points, channels). Only these get a gradient.
        points: The coordinates of all clouds, as (points, 3).
        offsets: Where each cloud ends in `points`, as (clouds,). No cloud may be empty.
        queries: The places to search from, of all clouds, as (queries, 3).
        query_offsets: Where each cloud ends in `queries`, as (clouds,).

    Returns:
        A tensor (queries, channels).

    Raises:
        ValueError: The shapes or offsets do not fit.
    """
    found = knn(points, offsets, queries, query_offsets, 3)
    return weighted_by_nearness(values[None], points[None], queries[None], found[None])[0]
