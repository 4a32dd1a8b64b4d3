"""Sorts large clouds along a Z-order curve. A stretch of it then has a small box, which a search can pass over."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.language import INFINITY, coordinates, extent, kernel, launch

_CURVE_BITS = tl.constexpr(10)  # for each axis
_BLOCK = 2048


@triton.jit
def range_of(values: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Find the least and the greatest of `size` points on one axis. NaN does not count."""
    low, high = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], -INFINITY, tl.float32)
    for begin in range(0, size, BLOCK):
        index = begin + tl.arange(0, BLOCK)
        each = tl.load(values + 3 * index.to(tl.int64), index < size, float("nan"))
        low, high = tl.where(each < low, each, low), tl.where(each > high, each, high)
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def _spread_cell(scaled: tl.tensor) -> tl.tensor:
    """Find the cell of a number from 0 to 1, and put two zeros before each of its bits."""
    cell = (tl.where((scaled >= 0) & (scaled <= 1), scaled, 0.0) * (2**_CURVE_BITS - 1)).to(tl.int32)
    spread = cell & 1
    for bit in tl.static_range(1, _CURVE_BITS):
        spread |= (cell & (1 << bit)) << (2 * bit)
    return spread


@kernel
def _places_on_curve(points: tl.tensor, ends: tl.tensor, places: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Give each point a sort key that keeps its cloud's rows of the batch. The order within changes only the speed."""
    cloud = tl.program_id(0).to(tl.int64)
    start, size = extent(ends, cloud)
    points += 3 * start
    x0, x1 = range_of(points, size, BLOCK)
    y0, y1 = range_of(points + 1, size, BLOCK)
    z0, z1 = range_of(points + 2, size, BLOCK)
    scale = 1 / tl.maximum(tl.maximum(x1 - x0, y1 - y0), z1 - z0)
    for begin in range(0, size, BLOCK):
        index = begin + tl.arange(0, BLOCK)
        x, y, z = coordinates(points, index, index < size)
        place = _spread_cell((x - x0) * scale) * 4 + _spread_cell((y - y0) * scale) * 2 + _spread_cell((z - z0) * scale)
        tl.store(places + start + index, (cloud << 3 * _CURVE_BITS) + place, index < size)


@triton.jit
def gap(at: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Measure the distance to a box on one axis. Rounding is monotonic, so no point in the box measures nearer."""
    return tl.where(at < low, low - at, tl.where(at > high, at - high, 0.0))


def along_curve(points: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each cloud along the curve. Return the batch's rows in that order, and their coordinates."""
    places = points.new_empty(points.numel() // 3, dtype=torch.long)
    launch(_places_on_curve, len(ends), points, ends, places, _BLOCK, warps=16)
    order = places.argsort()
    return order, points.view(-1, 3).index_select(0, order)
