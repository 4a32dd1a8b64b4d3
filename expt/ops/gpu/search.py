"""Farthest-point sampling, ball query and kNN. Each takes a dense batch, or a packed one with two `offsets`.

A large cloud is sorted along a Z-order curve. A stretch of that has a small box, which a search can pass over.

Each sample depends on the last, so sampling a cloud is one program's work, and latency counts. A small cloud stays in
registers. Of a large one the tiles' boxes do, and a sample visits only tiles in which it could be some point's nearest.

A search's program is one warp, which needs no barrier. It takes a few queries through all of a small cloud. In a large
one, tiles form groups, and it takes one query through their boxes, nearest first, until they are too far. It keeps the
`count` least keys: for a ball a key is the index of a point within it, and for kNN the distance and then the index.
"""

import ctypes
import struct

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

Offsets = tuple[Tensor, Tensor] | None  # of the points, and of the samples or queries
_CURVE_BITS = tl.constexpr(10)  # for each axis
_CURVE_BLOCK = 2048
_SAMPLING_TILES, _SAMPLING_BLOCK = 512, 512
_SCAN_BLOCK = 128
_TILE = 128  # points in a tile, tiles in a group, and groups that are measured at once
_INFINITY_BITS = 0x7F800000


@triton.jit
def _range_of(values: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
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
def _gap(at: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Measure the distance to a box on one axis. Rounding is monotonic, so no point in the box measures nearer."""
    return tl.where(at < low, low - at, tl.where(at > high, at - high, 0.0))


def _along_curve(points: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each cloud along the curve. Return the batch's rows in that order, and their coordinates."""
    places = points.new_empty(points.numel() // 3, dtype=torch.long)
    launch(_places_on_curve, len(ends), points, ends, places, _CURVE_BLOCK, warps=16)
    order = places.argsort()
    return order, points.view(-1, 3).index_select(0, order)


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


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    """Tell whether a mask has any element set, axis by axis: over both at once, Triton goes through shared memory."""
    return tl.max(tl.max(mask.to(tl.int32), 0), 0) > 0


@triton.jit
def _own_queries(query_ends: tl.tensor, clouds: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Find this program's cloud, its rows of the queries, and which of those exist.

    A cloud's programs begin at `its first query // QUERIES + its number`. That leaves each cloud enough of them, and
    the host need not know the clouds' sizes.
    """
    program = tl.program_id(0)
    cloud, last = 0, clouds - 1
    while cloud < last:
        middle = cloud + (last - cloud) // 2
        is_later = tl.load(query_ends + middle) // QUERIES + middle < program
        cloud, last = tl.where(is_later, middle + 1, cloud), tl.where(is_later, last, middle)
    first, size = extent(query_ends, cloud)
    rows = first + (program - cloud - first // QUERIES) * QUERIES + tl.arange(0, QUERIES)[:, None]
    return cloud, rows, rows < first + size


@kernel
def _ball(
    points: tl.tensor,
    ends: tl.tensor,
    centres: tl.tensor,
    centre_ends: tl.tensor,
    found: tl.tensor,
    clouds: tl.int32,
    count: tl.int32,
    is_packed: tl.int32,
    limit: tl.float32,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cloud, rows, exists = _own_queries(centre_ends, clouds, QUERIES)
    start, size = extent(ends, cloud)
    qx, qy, qz = coordinates(centres, rows, exists)
    total = tl.where(exists, 0, count)
    first_hit = tl.full([QUERIES, 1], LARGEST, tl.int32)
    begin, end = 0, tl.where(_any(total < count), size, 0)
    while begin < end:
        index = begin + tl.arange(0, BLOCK)[None, :]
        x, y, z = coordinates(points + 3 * start, index, index < size)
        is_hit = (squared_length(qx - x, qy - y, qz - z) < limit) & (total < count)
        if _any(is_hit):  # in a large cloud, most blocks have none
            hits = is_hit.to(tl.int32)
            slots = total + tl.cumsum(hits, 1) - 1
            tl.store(found + rows * count + slots, start * is_packed + index, is_hit & (slots < count))
            first_hit = tl.minimum(first_hit, tl.min(tl.where(is_hit, index, LARGEST), 1, keep_dims=True))
            total += tl.sum(hits, 1, keep_dims=True)
            end = tl.where(_any(total < count), end, 0)
        begin += BLOCK
    padding = start * is_packed + tl.where(total > 0, first_hit, 0)
    for low in range(0, count, 32):  # no hit was written to these slots, so the order of the writes is free
        rest = low + tl.arange(0, 32)[None, :]
        tl.store(found + rows * count + rest, padding, (rest >= total) & (rest < count))


@kernel
def _nearest(
    points: tl.tensor,
    ends: tl.tensor,
    queries: tl.tensor,
    query_ends: tl.tensor,
    found: tl.tensor,
    clouds: tl.int32,
    count: tl.int32,
    is_packed: tl.int32,
    SLOTS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find neighbours. The best so far keep their slots and change ranks. A newcomer takes the slot that drops out."""
    cloud, rows, exists = _own_queries(query_ends, clouds, QUERIES)
    start, size = extent(ends, cloud)
    qx, qy, qz = coordinates(queries, rows, exists)
    slots = tl.arange(0, SLOTS)[None, :]
    is_used = exists & (slots < count)
    ranks, best = tl.where(is_used, slots, -1), tl.where(is_used, LARGEST, -1)
    indices = tl.zeros([QUERIES, SLOTS], tl.int32)
    worst = tl.max(best, 1, keep_dims=True)
    for begin in range(0, tl.where(_any(exists), size, 0), BLOCK):
        index = begin + tl.arange(0, BLOCK)[None, :]
        x, y, z = coordinates(points + 3 * start, index, index < size)
        distances = tl.where(index < size, ordered_bits(squared_length(qx - x, qy - y, qz - z)), LARGEST)
        least = tl.min(distances, 1, keep_dims=True)
        while _any(least < worst):
            # Equally near points arrive in the order of their indices, so a newcomer ranks behind its equals.
            newcomer = tl.min(tl.where(distances == least, index, LARGEST), 1, keep_dims=True)
            is_behind = (best > least).to(tl.int32)
            ranks += is_behind
            drops_out = ranks == count
            ranks = tl.where(drops_out, count - tl.sum(is_behind, 1, keep_dims=True), ranks)
            best, indices = tl.where(drops_out, least, best), tl.where(drops_out, newcomer, indices)
            distances = tl.where(index == newcomer, LARGEST, distances)
            least, worst = tl.min(distances, 1, keep_dims=True), tl.max(best, 1, keep_dims=True)
    nearest = tl.sum(tl.where(ranks == 0, indices, 0), 1, keep_dims=True)
    tl.store(found + rows * count + ranks, start * is_packed + tl.where(ranks < size, indices, nearest), is_used)


@triton.jit
def _to_boxes(
    boxes: tl.tensor, index: tl.tensor, first: tl.tensor, last: tl.tensor, qx: tl.tensor, qy: tl.tensor, qz: tl.tensor
) -> tl.tensor:
    """Measure the distances to boxes, each given by two corners. Those outside `first` to `last` are out of reach."""
    is_own = (index >= first) & (index <= last)
    x0, y0, z0 = coordinates(boxes, 2 * index, is_own)
    x1, y1, z1 = coordinates(boxes, 2 * index + 1, is_own)
    return tl.where(is_own, ordered_bits(squared_length(_gap(qx, x0, x1), _gap(qy, y0, y1), _gap(qz, z0, z1))), LARGEST)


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


def _ends(points: Tensor, others: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor]:
    of_points, of_others = offsets or (None, None)
    return ends_of(points, of_points), ends_of(others, of_others)


def farthest_point_sample(block: int | None, points: Tensor, count: int, offsets: Offsets = None) -> Tensor:
    """Sample with `block` points in registers, or with None in tiles. With offsets, `count` is the whole batch's."""
    chosen = points.new_empty((*points.shape[:-2], count), dtype=torch.long)
    ends, chosen_ends = _ends(points, chosen, offsets)
    arguments = points, ends, chosen, chosen_ends, int(offsets is not None)
    if block is not None:
        launch(_in_registers, len(ends), *arguments, block, warps=min(16, block // 256))
        return chosen
    order, in_order = _along_curve(points, ends)
    keys = torch.empty_like(order)
    launch(_in_tiles, len(ends), *arguments, order, in_order, keys, _SAMPLING_TILES, _SAMPLING_BLOCK, warps=4)
    return chosen


def _scan(
    built: object, points: Tensor, queries: Tensor, count: int, offsets: Offsets, setting: float, at_once: int
) -> Tensor:
    found = points.new_empty((*queries.shape[:-1], count), dtype=torch.long)
    ends, query_ends = _ends(points, queries, offsets)
    programs = queries.numel() // 3 // at_once + len(ends)
    arguments = points, ends, queries, query_ends, found, len(ends), count, int(offsets is not None)
    launch(built, programs, *arguments, setting, at_once, _SCAN_BLOCK, warps=1)
    return found


def _search_boxes(
    slots: int, points: Tensor, queries: Tensor, count: int, offsets: Offsets, is_knn: bool, reach: int
) -> Tensor:
    found = points.new_empty((*queries.shape[:-1], count), dtype=torch.long)
    ends, query_ends = _ends(points, queries, offsets)
    order, in_order = _along_curve(points, ends)
    tiles = _boxes(*(in_order.masked_fill(in_order.isnan(), bound) for bound in (torch.inf, -torch.inf)))
    arguments = in_order, order, ends, tiles, _boxes(*tiles.unbind(1)), queries, query_ends, found, len(ends), count
    flags = int(offsets is not None), int(is_knn)
    launch(_in_boxes, queries.numel() // 3, *arguments, *flags, reach, slots, _TILE, warps=1)
    return found


def ball_query(
    slots: int | None, points: Tensor, centres: Tensor, radius: float, count: int, offsets: Offsets = None
) -> Tensor:
    """Search through boxes with `slots`, a power of two of at least `count`, or with None by a scan."""
    limit = ctypes.c_float(radius * radius)
    if slots is None:
        return _scan(_ball, points, centres, count, offsets, limit.value, at_once=4)
    [bits] = struct.unpack("i", bytes(limit))
    return _search_boxes(slots, points, centres, count, offsets, is_knn=False, reach=bits - 1)


def knn(slots: int, in_boxes: bool, points: Tensor, queries: Tensor, count: int, offsets: Offsets = None) -> Tensor:
    """Find the nearest points. `slots` is a power of two, at least `count`."""
    if in_boxes:
        return _search_boxes(slots, points, queries, count, offsets, is_knn=True, reach=_INFINITY_BITS)
    at_once = 4 if slots <= 32 else 2  # more would spill from the registers
    return _scan(_nearest, points, queries, count, offsets, slots, at_once)
