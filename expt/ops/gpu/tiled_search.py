"""Ball query and kNN in large clouds, in time that is about linear in their points.

The batch is sorted along a curve and cut into tiles, and those into groups, each with a box. A program is one warp with
one query. It goes through the boxes nearest first, until they are too far, and keeps the `count` least keys: for a ball
a key is the index of a point within it, and for kNN the distance and then the index.
"""

import ctypes
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.curve import along_curve, gap
from expt.ops.gpu.language import LARGEST, coordinates, ends_of, extent, kernel, launch, ordered_bits, squared_length

_TILE = 128  # points in a tile, tiles in a group, and groups that are measured at once
_INFINITY_BITS = 0x7F800000


@triton.jit
def _to_boxes(
    boxes: tl.tensor, index: tl.tensor, first: tl.tensor, last: tl.tensor, qx: tl.tensor, qy: tl.tensor, qz: tl.tensor
) -> tl.tensor:
    """Measure the distances to boxes, each given by two corners. Those outside `first` to `last` are out of reach."""
    is_own = (index >= first) & (index <= last)
    x0, y0, z0 = coordinates(boxes, 2 * index, is_own)
    x1, y1, z1 = coordinates(boxes, 2 * index + 1, is_own)
    return tl.where(is_own, ordered_bits(squared_length(gap(qx, x0, x1), gap(qy, y0, y1), gap(qz, z0, z1))), LARGEST)


@triton.jit
def _take_nearest(distances: tl.tensor, least: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Return the lane of the least distance, and the distances without it."""
    lane = tl.min(tl.where(distances == least, lanes, LARGEST), 0)
    return lane, tl.where(lanes == lane, LARGEST, distances)


@kernel
def _in_boxes(
    in_order: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    tile_boxes: tl.tensor,
    group_boxes: tl.tensor,
    queries: tl.tensor,
    query_ends: tl.tensor,
    found: tl.tensor,
    clouds: tl.int32,
    count: tl.int32,
    is_packed: tl.int32,
    is_knn: tl.int32,
    first_reach: tl.int32,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cloud, last = 0, clouds - 1
    while cloud < last:
        middle = cloud + (last - cloud) // 2
        is_later = tl.load(query_ends + middle) <= row
        cloud, last = tl.where(is_later, middle + 1, cloud), tl.where(is_later, last, middle)
    start, size = extent(ends, cloud)
    first_tile, last_tile = (start // TILE).to(tl.int32), ((start + size - 1) // TILE).to(tl.int32)
    qx, qy, qz = coordinates(queries, row, True)
    slots, lanes = tl.arange(0, SLOTS), tl.arange(0, TILE)
    empty = tl.full([], LARGEST, tl.int64) << 32  # above every real key. The slots differ, so one at a time is filled
    never = empty + SLOTS
    best = tl.where(slots < count, empty + slots, -1)
    worst, reach = tl.max(best, 0), first_reach + 0  # the bits of the greatest distance that may still count
    for first_group in range(first_tile // TILE, last_tile // TILE + 1, TILE):
        to_groups = _to_boxes(group_boxes, first_group + lanes, first_group, last_tile // TILE, qx, qy, qz)
        to_group = tl.min(to_groups, 0)
        while to_group <= reach:
            group, to_groups = _take_nearest(to_groups, to_group, lanes)
            tiles_before = (first_group + group) * TILE
            to_tiles = _to_boxes(tile_boxes, tiles_before + lanes, first_tile, last_tile, qx, qy, qz)
            to_tile = tl.min(to_tiles, 0)
            while to_tile <= reach:
                tile, to_tiles = _take_nearest(to_tiles, to_tile, lanes)
                rows = (tiles_before + tile).to(tl.int64) * TILE + lanes
                is_own = (rows >= start) & (rows < start + size)
                x, y, z = coordinates(in_order, rows, is_own)
                distances = ordered_bits(squared_length(qx - x, qy - y, qz - z))
                keys = ((distances * is_knn).to(tl.int64) << 32) + (tl.load(order + rows, is_own, 0) - start)
                keys = tl.where(is_own & (distances <= reach), keys, never)
                least = tl.min(keys, 0)
                while least < worst:
                    best, keys = tl.where(best == worst, least, best), tl.where(keys == least, never, keys)
                    least, worst = tl.min(keys, 0), tl.max(best, 0)
                reach = tl.where(is_knn != 0, tl.minimum(reach, (worst >> 32).to(tl.int32)), reach)
                to_tile = tl.min(to_tiles, 0)
            to_group = tl.min(to_groups, 0)
    best = tl.where(slots < count, best, never)
    least = tl.min(best, 0)
    padding = tl.where(least < empty, least & LARGEST, 0)
    for rank in range(count):
        tl.store(found + row * count + rank, start * is_packed + tl.where(least < empty, least & LARGEST, padding))
        best = tl.where(best == least, never, best)
        least = tl.min(best, 0)


def _boxes(low: Tensor, high: Tensor) -> Tensor:
    """Enclose each `_TILE` rows of corners in a box, as (boxes, 2, 3)."""
    padding = 0, 0, 0, -len(low) % _TILE
    low = torch.nn.functional.pad(low, padding, value=torch.inf).view(-1, _TILE, 3).amin(1)
    high = torch.nn.functional.pad(high, padding, value=-torch.inf).view(-1, _TILE, 3).amax(1)
    return torch.stack([low, high], dim=1)


def _search(
    slots: int,
    points: Tensor,
    offsets: Tensor | None,
    queries: Tensor,
    query_offsets: Tensor | None,
    count: int,
    is_knn: bool,
    reach: int,
) -> Tensor:
    found = points.new_empty((*queries.shape[:-1], count), dtype=torch.long)
    ends, query_ends = ends_of(points, offsets), ends_of(queries, query_offsets)
    order, in_order = along_curve(points, ends)
    tiles = _boxes(*(in_order.masked_fill(in_order.isnan(), bound) for bound in (torch.inf, -torch.inf)))
    arguments = in_order, order, ends, tiles, _boxes(*tiles.unbind(1)), queries, query_ends, found, len(ends), count
    flags = int(offsets is not None), int(is_knn)
    launch(_in_boxes, queries.numel() // 3, *arguments, *flags, reach, slots, _TILE, warps=1)
    return found


def ball_query(
    slots: int,
    points: Tensor,
    offsets: Tensor | None,
    centres: Tensor,
    centre_offsets: Tensor | None,
    radius: float,
    count: int,
) -> Tensor:
    """Find the first points in each ball. `slots` is a power of two, at least `count`."""
    [limit] = struct.unpack("i", bytes(ctypes.c_float(radius * radius)))
    return _search(slots, points, offsets, centres, centre_offsets, count, is_knn=False, reach=limit - 1)


def knn(
    slots: int, points: Tensor, offsets: Tensor | None, queries: Tensor, query_offsets: Tensor | None, count: int
) -> Tensor:
    return _search(slots, points, offsets, queries, query_offsets, count, is_knn=True, reach=_INFINITY_BITS)
