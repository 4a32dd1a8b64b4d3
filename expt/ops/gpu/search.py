"""Ball query and kNN in small clouds. A program is one warp, which needs no barrier, and takes a few queries
through all of their cloud.
"""

import ctypes

import torch
import triton
import triton.language as tl
from torch import Tensor

from expt.ops.gpu.language import LARGEST, coordinates, ends_of, extent, kernel, launch, ordered_bits, squared_length

_BLOCK = 128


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


def _search(
    built: object,
    points: Tensor,
    offsets: Tensor | None,
    queries: Tensor,
    query_offsets: Tensor | None,
    count: int,
    setting: float,
    at_once: int,
) -> Tensor:
    found = points.new_empty((*queries.shape[:-1], count), dtype=torch.long)
    ends, query_ends = ends_of(points, offsets), ends_of(queries, query_offsets)
    programs = queries.numel() // 3 // at_once + len(ends)
    arguments = points, ends, queries, query_ends, found, len(ends), count, int(offsets is not None)
    launch(built, programs, *arguments, setting, at_once, _BLOCK, warps=1)
    return found


def ball_query(
    points: Tensor, offsets: Tensor | None, centres: Tensor, centre_offsets: Tensor | None, radius: float, count: int
) -> Tensor:
    limit = ctypes.c_float(radius * radius).value
    return _search(_ball, points, offsets, centres, centre_offsets, count, limit, at_once=4)


def knn(
    slots: int, points: Tensor, offsets: Tensor | None, queries: Tensor, query_offsets: Tensor | None, count: int
) -> Tensor:
    """Find the nearest points. `slots` is a power of two, at least `count`."""
    at_once = 4 if slots <= 32 else 2  # more would spill from the registers
    return _search(_nearest, points, offsets, queries, query_offsets, count, slots, at_once)
