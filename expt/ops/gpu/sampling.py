"""Farthest-point sampling. Each sample depends on the last, so a cloud is one program's work, and latency counts.

A small cloud stays in registers. A large one is sorted along a Z-order curve and cut into tiles, whose boxes stay in
registers; a sample visits only the tiles in which it could be some point's nearest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.curve import along_curve, gap, range_of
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
def _key(distances: tl.tensor, countdown: tl.tensor) -> tl.tensor:
    """Make keys whose greatest is that of the first farthest point. `countdown` is `LARGEST - index`."""
    return (ordered_bits(distances).to(tl.int64) << 32) | countdown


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
        low, high = range_of(own, length, BLOCK)
        x0, x1 = tl.where(tiles == tile, low, x0), tl.where(tiles == tile, high, x1)
        low, high = range_of(own + 1, length, BLOCK)
        y0, y1 = tl.where(tiles == tile, low, y0), tl.where(tiles == tile, high, y1)
        low, high = range_of(own + 2, length, BLOCK)
        z0, z1 = tl.where(tiles == tile, low, z0), tl.where(tiles == tile, high, z1)

    # Each tile's greatest key. It begins above any real one, so that the first sample visits every tile.
    farthest = tl.where(tiles < tl.cdiv(size, span), tl.full([TILES], LARGEST, tl.int64) << 32, -1)
    latest = 0
    for i in range(count):
        tl.store(chosen + first + i, start * is_packed + latest)
        qx, qy, qz = coordinates(points, latest, True)
        to_box = squared_length(gap(qx, x0, x1), gap(qy, y0, y1), gap(qz, z0, z1))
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
    """Sample with `block` points in registers, or with None in tiles. With offsets, `count` is the whole batch's."""
    chosen = points.new_empty((*points.shape[:-2], count), dtype=torch.long)
    ends = ends_of(points, offsets)
    arguments = points, ends, chosen, ends_of(chosen, sample_offsets), int(offsets is not None)
    if block is not None:
        launch(_in_registers, len(ends), *arguments, block, warps=min(16, block // 256))
        return chosen
    order, in_order = along_curve(points, ends)
    launch(_in_tiles, len(ends), *arguments, order, in_order, torch.empty_like(order), _TILES, _BLOCK, warps=4)
    return chosen
