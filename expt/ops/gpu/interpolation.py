"""Three-neighbour interpolation and its gradient. Both work out the weights, which is cheaper than storing them."""

import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.language import coordinates, kernel, launch, squared_length

_ROWS, _CHANNELS = 8, 32


@triton.jit
def _nearness(points: tl.tensor, sources: tl.tensor, queries: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x, y, z = coordinates(points, sources, mask)
    qx, qy, qz = coordinates(queries, rows, mask)
    return tl.where(mask, 1 / (tl.sqrt(squared_length(x - qx, y - qy, z - qz)) + 1e-8), 0.0)


@kernel
def _interpolate(
    of_points: tl.tensor,
    of_queries: tl.tensor,
    points: tl.tensor,
    queries: tl.tensor,
    found: tl.tensor,
    size: tl.int64,
    per_cloud: tl.int64,
    programs_per_cloud: tl.int32,
    count: tl.int32,
    channels: tl.int32,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    cloud, part = tl.program_id(0) // programs_per_cloud, tl.program_id(0) % programs_per_cloud
    index = part.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start, rows = cloud.to(tl.int64) * size, cloud.to(tl.int64) * per_cloud + index
    has_a = index < per_cloud
    has_b, has_c = index < tl.where(count > 1, per_cloud, 0), index < tl.where(count > 2, per_cloud, 0)
    a = start + tl.load(found + rows * count, has_a, 0)
    b = start + tl.load(found + rows * count + 1, has_b, 0)
    c = start + tl.load(found + rows * count + 2, has_c, 0)
    wa = _nearness(points, a, queries, rows, has_a)
    wb = _nearness(points, b, queries, rows, has_b & (b != a))  # a copy of the first is padding
    wc = _nearness(points, c, queries, rows, has_c & (c != a))
    whole = wa + wb + wc
    wa, wb, wc = wa / whole, wb / whole, wc / whole
    for begin in range(0, channels, CHANNELS):
        column = begin + tl.arange(0, CHANNELS)[None, :]
        inside = column < channels
        own, source = of_queries + rows * channels + column, of_points + column
        if BACKWARD:
            gradient = tl.load(own, has_a & inside)
            tl.atomic_add(source + a * channels, gradient * wa, has_a & inside, sem="relaxed")
            tl.atomic_add(source + b * channels, gradient * wb, has_b & inside, sem="relaxed")
            tl.atomic_add(source + c * channels, gradient * wc, has_c & inside, sem="relaxed")
        else:
            mean = tl.load(source + a * channels, has_a & inside, 0.0) * wa
            mean += tl.load(source + b * channels, has_b & inside, 0.0) * wb
            mean += tl.load(source + c * channels, has_c & inside, 0.0) * wc
            tl.store(own, mean, has_a & inside)


def _run(of_points: Tensor, of_queries: Tensor, points: Tensor, queries: Tensor, found: Tensor, backward: bool) -> None:
    clouds, per_cloud, count = found.shape
    tensors = (each.contiguous() for each in (of_points, of_queries, points, queries, found))
    programs = triton.cdiv(per_cloud, _ROWS)
    sizes = points.shape[1], per_cloud, programs, count, of_points.shape[2]
    launch(_interpolate, clouds * programs, *tensors, *sizes, backward, _ROWS, _CHANNELS, warps=2)


def interpolate(values: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    result = values.new_empty((*queries.shape[:2], values.shape[2]))
    _run(values, result, points, queries, found, backward=False)
    return result


def interpolate_backward(gradient: Tensor, points: Tensor, queries: Tensor, found: Tensor) -> Tensor:
    """Compute the values' gradient. The sums are atomic, so their rounding varies from run to run."""
    result = gradient.new_zeros((*points.shape[:2], gradient.shape[2]))
    _run(result, gradient, points, queries, found, backward=True)
    return result
