"""Farthest-point sampling. Each sample depends on the last, so a cloud is one program's work, and latency counts.

A small cloud stays in registers. A large one is sorted along a Z-order curve and cut into tiles, whose boxes stay in
registers; a sample visits only the tiles in which it could be some point's nearest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.language import (
    INFINITY,
    LARGEST,
    coordinates,
    ends_of,
    extent,
    kernel,
    launch,
    ordered_bits,
    squared_length,
)

_TILES, _BLOCK = 512, 512
_CURVE_BITS = tl.constexpr(10)  # for each axis


@kernel
def _in_registers(
    points: tl.tensor,
    ends: tl.tensor,
    chosen: tl.tensor,
    chosen_ends: tl.tensor,
    is_packed: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    start, size = extent(ends, tl.program_id(0))
    first, count = extent(chosen_ends, tl.program_id(0))
    points += 3 * start
    index = tl.arange(0, BLOCK)
    x, y, z = coordinates(points, index, index < size)
    nearest = tl.where(index < size, INFINITY, -1.0)
    latest = 0
    for i in range(count):
        tl.store(chosen + first + i, start * is_packed + latest)
        qx, qy, qz = coordinates(points, latest, True)
        distances = squared_length(qx - x, qy - y, qz - z)
        nearest = tl.where(distances < nearest, distances, nearest)
        latest = tl.argmax(nearest, 0, tie_break_left=True)


@triton.jit
def _range_of(values: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The least and the greatest on one axis, of `size` points. NaN does not count."""
    low, high = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], -INFINITY, tl.float32)
    for begin in range(0, size, BLOCK):
        index = begin + tl.arange(0, BLOCK)
        each = tl.load(values + 3 * index.to(tl.int64), index < size, float("nan"))
        low, high = tl.where(each < low, each, low), tl.where(each > high, each, high)
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def _spread_cell(scaled: tl.tensor) -> tl.tensor:
    """The cell of a number from 0 to 1, with two zeros before each of its bits."""
    cell = (tl.where((scaled >= 0) & (scaled <= 1), scaled, 0.0) * (2**_CURVE_BITS - 1)).to(tl.int32)
    spread = cell & 1
    for bit in tl.static_range(1, _CURVE_BITS):
        spread |= (cell & (1 << bit)) << (2 * bit)
    return spread


@kernel
def _places_on_curve(points: tl.tensor, ends: tl.tensor, places: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sorted by these, a cloud keeps its rows of the batch. The order within it changes only the speed."""
    cloud = tl.program_id(0).to(tl.int64)
    start, size = extent(ends, cloud)
    points += 3 * start
    x0, x1 = _range_of(points, size, BLOCK)
    y0, y1 = _range_of(points + 1, size, BLOCK)
    z0, z1 = _range_of(points + 2, size, BLOCK)
    scale = 1 / tl.maximum(tl.maximum(x1 - x0, y1 - y0), z1 - z0)
    for begin in range(0, size, BLOCK):
        index = begin + tl.arange(0, BLOCK)
        x, y, z = coordinates(points, index, index < size)
        place = _spread_cell((x - x0) * scale) * 4 + _spread_cell((y - y0) * scale) * 2 + _spread_cell((z - z0) * scale)
        tl.store(places + start + index, (cloud << 3 * _CURVE_BITS) + place, index < size)


@triton.jit
def _key(distances: tl.tensor, countdown: tl.tensor) -> tl.tensor:
    """With `LARGEST - index` as the countdown, the greatest key is the farthest point's, and of several the first's."""
    return (ordered_bits(distances).to(tl.int64) << 32) | countdown


@triton.jit
def _gap(at: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(at < low, low - at, tl.where(at > high, at - high, 0.0))


@kernel
def _in_tiles(
    points: tl.tensor,
    ends: tl.tensor,
    chosen: tl.tensor,
    chosen_ends: tl.tensor,
    is_packed: tl.int32,
    order: tl.tensor,
    in_order: tl.tensor,
    keys: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, size = extent(ends, tl.program_id(0))
    first, count = extent(chosen_ends, tl.program_id(0))
    points, order, in_order, keys = points + 3 * start, order + start, in_order + 3 * start, keys + start
    for begin in range(0, size, BLOCK):
        index = begin + tl.arange(0, BLOCK)
        countdown = LARGEST - (tl.load(order + index, index < size) - start)
        tl.store(keys + index, _key(tl.full([BLOCK], INFINITY, tl.float32), countdown), index < size)
    tl.debug_barrier()  # a key may be read by another thread than wrote it

    span = tl.cdiv(size, TILES * BLOCK) * BLOCK  # points in a tile
    tiles = tl.arange(0, TILES)
    x0 = tl.zeros([TILES], tl.float32)
    x1, y0, y1, z0, z1 = x0, x0, x0, x0, x0
    for tile in range(tl.cdiv(size, span)):
        own, length = in_order + 3 * (tile * span).to(tl.int64), tl.minimum(span, size - tile * span)
        low, high = _range_of(own, length, BLOCK)
        x0, x1 = tl.where(tiles == tile, low, x0), tl.where(tiles == tile, high, x1)
        low, high = _range_of(own + 1, length, BLOCK)
        y0, y1 = tl.where(tiles == tile, low, y0), tl.where(tiles == tile, high, y1)
        low, high = _range_of(own + 2, length, BLOCK)
        z0, z1 = tl.where(tiles == tile, low, z0), tl.where(tiles == tile, high, z1)

    # Each tile's greatest key. It begins above any real one, so that the first sample visits every tile.
    farthest = tl.where(tiles < tl.cdiv(size, span), tl.full([TILES], LARGEST, tl.int64) << 32, -1)
    latest = 0
    for i in range(count):
        tl.store(chosen + first + i, start * is_packed + latest)
        qx, qy, qz = coordinates(points, latest, True)
        # Rounding is monotonic, so no point of a tile measures nearer than its box.
        to_box = squared_length(_gap(qx, x0, x1), _gap(qy, y0, y1), _gap(qz, z0, z1))
        waiting = tl.where(ordered_bits(to_box) < (farthest >> 32).to(tl.int32), tiles, TILES)
        visited = tl.min(waiting, 0)
        while visited < TILES:
            greatest = tl.full([BLOCK], -1, tl.int64)
            for begin in range(visited * span, visited * span + tl.minimum(span, size - visited * span), BLOCK):
                index = begin + tl.arange(0, BLOCK)
                x, y, z = coordinates(in_order, index, index < size)
                old = tl.load(keys + index, index < size, -1)
                new = tl.minimum(old, _key(squared_length(qx - x, qy - y, qz - z), old & LARGEST))
                tl.store(keys + index, new, new < old)
                greatest = tl.maximum(greatest, new)
            farthest = tl.where(tiles == visited, tl.max(greatest, 0), farthest)
            visited = tl.min(tl.where(waiting > visited, waiting, TILES), 0)
        latest = LARGEST - (tl.max(farthest, 0) & LARGEST).to(tl.int32)
        tl.debug_barrier()


def farthest_point_sample(
    block: int | None, points: Tensor, offsets: Tensor | None, count: int, sample_offsets: Tensor | None
) -> Tensor:
    """`block` points fit in registers; None uses tiles. With offsets, `count` is that of the whole batch."""
    chosen = points.new_empty((*points.shape[:-2], count), dtype=torch.long)
    ends = ends_of(points, offsets)
    arguments = points, ends, chosen, ends_of(chosen, sample_offsets), int(offsets is not None)
    if block is not None:
        launch(_in_registers, len(ends), *arguments, block, warps=min(16, block // 256))
        return chosen
    places = points.new_empty(points.numel() // 3, dtype=torch.long)
    launch(_places_on_curve, len(ends), points, ends, places, 4 * _BLOCK, warps=16)
    order = places.argsort()
    in_order = points.view(-1, 3).index_select(0, order)
    launch(_in_tiles, len(ends), *arguments, order, in_order, torch.empty_like(places), _TILES, _BLOCK, warps=4)
    return chosen
