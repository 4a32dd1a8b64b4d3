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
            count = 0
            for voxel in range(len(keys)):
                count += found[tap, voxel] >= 0
            counts[tap] = count


@kernel
def _collect(start: int, stop: int, found: Array, ends: Array, block: int, pairs: Array, bounds: Array) -> None:
    """Each tap gives its own pairs and, turned round, those of the opposite tap."""
    sources, targets = pairs[0], pairs[1]
    for tap in range(start, stop):
        opposite, first, voxel = len(ends) - 1 - tap, ends[tap - 1] if tap else 0, 0
        place, there = first, ends[opposite - 1]
        while place < ends[tap]:  # without a branch, which would be mispredicted for every third voxel
            sources[np.uintp(place)], targets[np.uintp(place)] = found[tap, np.uintp(voxel)], voxel
            place += found[tap, np.uintp(voxel)] >= 0
            voxel += 1
        for pair in range(place - first):
            mirrored, own = np.uintp(there + pair), np.uintp(first + pair)
            sources[mirrored], targets[mirrored] = targets[own], sources[own]
        for edge in range(bounds.shape[1]):
            bounds[tap, edge] = first + np.searchsorted(targets[first:place], edge * block)
            bounds[opposite, edge] = there + np.searchsorted(sources[first:place], edge * block)


def neighbour_pairs(keys: Tensor, shifts: Tensor, size: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, targets and bounds of a kernel map. `shifts` are those of the taps before the middle one."""
    half, voxels = len(shifts), len(keys)
    found, counts = torch.empty((half, voxels), dtype=torch.int32), torch.empty(half, dtype=torch.long)
    run_on_team(_search, -(-half // size), keys, shifts, size, found, counts)
    ends = torch.cat([counts, torch.tensor([voxels]), counts.flip(0)]).cumsum(0)
    pairs = torch.empty((2, int(ends[-1])), dtype=torch.int32)
    edges, middle = torch.arange(0, voxels + block, block), int(ends[half]) - voxels
    bounds = torch.empty((len(ends), len(edges)), dtype=torch.long)
    pairs[:, middle : middle + voxels] = torch.arange(voxels, dtype=torch.int32)
    bounds[half] = middle + edges.clamp(max=voxels)
    run_on_team(_collect, half, found, ends, block, pairs, bounds)
    return pairs[0], pairs[1], bounds
