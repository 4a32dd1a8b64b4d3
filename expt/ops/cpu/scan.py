"""Farthest-point sampling and ball query that measure the points in index order, 32 at a time."""

import numpy as np
import torch

from expt.ops.cpu import lanes
from expt.ops.cpu.lanes import INFINITY, WIDTH
from expt.ops.cpu.threads import Array, kernel

GIVEN_UP = -1
_STRIDE = 8  # blocks that ball query measures before it looks at their hits


@kernel
def farthest(start: int, stop: int, points: Array, blocks: Array, chosen: Array) -> None:
    size, rows = points.shape[1], blocks.shape[1]
    gaps = np.empty(rows * WIDTH, np.int32)
    for cloud in range(start, stop):
        own, latest = blocks[cloud], 0
        for index in range(len(gaps)):
            gaps[index] = INFINITY if index < size else 0
        for i in range(chosen.shape[1]):
            chosen[cloud, i] = latest
            x, y, z = points[cloud, latest, 0], points[cloud, latest, 1], points[cloud, latest, 2]
            widest = lanes.minimum(0, 0)
            for row in range(rows):
                lowered = lanes.minimum(lanes.load(gaps, row), lanes.to_points(own, row, x, y, z))
                widest = lanes.maximum(widest, lanes.store(gaps, row, lowered))
            gap, row = lanes.most(widest), 0
            while lanes.equal(lanes.load(gaps, row), gap) == 0:
                row += 1
            latest = row * WIDTH + lanes.first(lanes.equal(lanes.load(gaps, row), gap))


@kernel
def ball(start: int, stop: int, blocks: Array, centres: Array, limit: float, patience: int, found: Array) -> None:
    """A search that takes more than `patience` blocks for each hit ends, with GIVEN_UP as its first index."""
    rows, per_cloud, count = blocks.shape[1], found.shape[1], found.shape[2]
    hits, masks = np.empty(count + WIDTH + 4, np.int64), np.empty(_STRIDE, np.int64)
    for item in range(start, stop):
        cloud, centre = divmod(item, per_cloud)
        x, y, z = centres[cloud, centre, 0], centres[cloud, centre, 1], centres[cloud, centre, 2]
        total = low = 0
        while low < rows and total < count:
            if low > patience * (total + 1):
                hits[0], total = GIVEN_UP, 1
                break
            measured = min(_STRIDE, rows - low)
            for i in range(measured):
                masks[i] = lanes.within(lanes.to_points(blocks, cloud * rows + low + i, x, y, z), limit)
            for i in range(measured):
                inside = masks[i]
                place, total = total, total + lanes.count(inside)
                while True:  # four hits are written whether or not they exist, as a branch for each is unpredictable
                    for k in range(4):
                        hits[np.uint64(place + k)] = (low + i) * WIDTH + lanes.first(inside)
                        inside &= inside - 1
                    if not inside:
                        break
                    place += 4
                if total >= count:
                    break
            low += _STRIDE
        padding = hits[0] if total else 0
        for k in range(count):
            hit = hits[k]
            found[cloud, centre, k] = hit if k < total else padding


def in_blocks(points: Array) -> Array:
    """(..., points, 3) as (..., blocks, 3, 32), filled up with NaN."""
    *clouds, size, _ = points.shape
    whole, rest = divmod(size, WIDTH)
    shape = (*clouds, whole + bool(rest), 3, WIDTH)
    blocks = torch.empty(shape, dtype=torch.float32).numpy()  # NumPy's memory is not aligned for wide loads
    blocks[..., :whole, :, :] = points[..., : size - rest, :].reshape(*clouds, whole, WIDTH, 3).swapaxes(-1, -2)
    if rest:
        blocks[..., -1, :, :rest], blocks[..., -1, :, rest:] = points[..., -rest:, :].swapaxes(-1, -2), np.nan
    return blocks
