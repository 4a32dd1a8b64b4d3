"""The kernels for clouds of varying size: points are concatenated, and `offsets` says where each cloud ends.

Indices count through the whole batch. Each cloud gets exactly the result that it would get alone.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from expt.ops import neighbours
from expt.ops.dispatch import not_compiled, use_cpu_kernels

__all__ = ["ball_query", "farthest_point_sample", "interpolate", "knn"]


def sizes_of(offsets: Tensor, total: int | None = None) -> list[int]:
    """How many points each cloud has. `total` is the number of rows that the offsets must cover."""
    ends = offsets.tolist() if offsets.ndim == 1 and not offsets.is_floating_point() else []
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    if not sizes or min(sizes) < 1 or total not in (None, ends[-1]):
        raise ValueError(f"expected offsets that rise from above 0 to the number of points, {total}, got {offsets}")
    return sizes


def _clouds(
    points: Tensor, offsets: Tensor, others: Tensor, other_offsets: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each cloud's first row, with its `points` and `others` as batches of one."""
    parts = points.split(sizes_of(offsets, len(points))), others.split(sizes_of(other_offsets, len(others)))
    if len(parts[0]) != len(parts[1]):
        raise ValueError(f"expected equally many clouds, got {len(parts[0])} and {len(parts[1])}")
    first = 0
    for cloud, other in zip(*parts, strict=True):
        yield first, cloud[None], other[None]
        first += len(cloud)


@not_compiled
def farthest_point_sample(points: Tensor, offsets: Tensor, sample_offsets: Tensor) -> Tensor:
    """Indices (samples,), of which each cloud's end at its entry of `sample_offsets`."""
    chosen = offsets.new_empty(sum(sizes_of(sample_offsets)), dtype=torch.long, device=points.device)
    clouds = list(_clouds(points, offsets, chosen, sample_offsets))

    def sample(start: int, stop: int) -> None:
        for first, cloud, places in clouds[start:stop]:
            places.numpy()[:] = neighbours.farthest_point_sample(cloud, places.shape[1]).numpy() + first

    if use_cpu_kernels(points):
        from expt.ops.cpu.threads import run_parallel

        run_parallel(sample, len(clouds))  # one cloud's sampling cannot be shared among threads
        return chosen
    return torch.cat([neighbours.farthest_point_sample(cloud, n.shape[1])[0] + first for first, cloud, n in clouds])


@not_compiled
def ball_query(
    points: Tensor, offsets: Tensor, centres: Tensor, centre_offsets: Tensor, radius: float, count: int
) -> Tensor:
    """Indices (centres, count). A row with no hit holds its cloud's first point."""
    clouds = _clouds(points, offsets, centres, centre_offsets)
    return torch.cat([neighbours.ball_query(cloud, own, radius, count)[0] + first for first, cloud, own in clouds])


@not_compiled
def knn(points: Tensor, offsets: Tensor, queries: Tensor, query_offsets: Tensor, count: int) -> Tensor:
    """Indices (queries, count). In a cloud of fewer than `count` points, rows are padded with their nearest."""
    parts = []
    for first, cloud, own in _clouds(points, offsets, queries, query_offsets):
        found = neighbours.knn(cloud, own, min(count, cloud.shape[1]))[0] + first
        parts.append(torch.cat([found, found[:, :1].expand(-1, count - found.shape[1])], dim=1))
    return torch.cat(parts)


def interpolate(values: Tensor, points: Tensor, offsets: Tensor, queries: Tensor, query_offsets: Tensor) -> Tensor:
    """(queries, channels) from `values` (points, channels)."""
    found = knn(points, offsets, queries, query_offsets, 3)
    return neighbours.weighted_by_nearness(values[None], points[None], queries[None], found[None])[0]
