"""Pairs of neighbouring voxels. In sorted keys, the neighbours at one shift ascend too, so one pass finds them all."""

import numpy as np
import torch
from torch import Tensor

from expt.ops.cpu.threads import Array, kernel, run_on_team


@kernel
def _search(start: int, stop: int, keys: Array, shifts: Array, size: int, found: Array, counts: Array) -> None:
    """For the lines of `size` taps along z, whose keys follow one another. The shifts are all below zero."""
    for line in range(start, stop):
        first = line * size
        taps, place = min(size, len(shifts) - first), 0
        found[first : first + taps] = -1
        for voxel in range(len(keys)):
            lowest = keys[voxel] + shifts[first]
            while keys[place] < lowest:
                place += 1
            other = place
            while keys[other] < lowest + taps:
                found[first + keys[other] - lowest, voxel] = other
                other += 1
        for tap in range(first, first + taps):
            counts[tap] = np.count_nonzero(found[tap] >= 0)


@kernel
def _collect(
    start: int,
    stop: int,
    found: Array,
    order: Array,
    ends: Array,
    block: int,
    sources: Array,
    targets: Array,
    bounds: Array,
) -> None:
    """Each tap gives its own pairs and, turned round, those of the opposite tap."""
    voxels, lower = np.empty(len(order) + 1, np.int32), np.empty(len(order) + 1, np.int32)
    for tap in range(start, stop):
        count = 0
        for voxel in range(len(order)):
            voxels[count], lower[count] = voxel, found[tap, voxel]
            count += found[tap, voxel] >= 0
        opposite = len(ends) - 1 - tap
        here, there = ends[tap] - count, ends[opposite] - count
        for pair in range(count):
            sources[here + pair] = targets[there + pair] = order[lower[pair]]
            targets[here + pair] = sources[there + pair] = order[voxels[pair]]
        for edge in range(bounds.shape[1]):
            bounds[tap, edge] = here + np.searchsorted(voxels[:count], edge * block)
            bounds[opposite, edge] = there + np.searchsorted(lower[:count], edge * block)


def neighbour_pairs(
    keys: Tensor, order: Tensor, shifts: Tensor, size: int, block: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, targets and bounds of a kernel map. `shifts` are those of the taps before the middle one."""
    half, voxels, order = len(shifts), len(keys), order.int()
    found, counts = torch.empty((half, voxels), dtype=torch.int32), torch.empty(half, dtype=torch.long)
    run_on_team(_search, -(-half // size), keys, shifts, size, found, counts)
    ends = torch.cat([counts, torch.tensor([voxels]), counts.flip(0)]).cumsum(0)
    sources, targets = torch.empty((2, int(ends[-1])), dtype=torch.int32)
    edges, middle = torch.arange(0, voxels + block, block), int(ends[half]) - voxels
    bounds = torch.empty((len(ends), len(edges)), dtype=torch.long)
    sources[middle : middle + voxels] = targets[middle : middle + voxels] = order
    bounds[half] = middle + edges.clamp(max=voxels)
    run_on_team(_collect, half, found, order, ends, block, sources, targets, bounds)
    return sources, targets, bounds
