"""Kernel maps, which say for each tap of a kernel which input row goes to which output row."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from expt.ops.dispatch import use_cpu_kernels

_BLOCK = 512  # voxels whose features stay in a core's cache together


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """Pairs of rows, tap after tap. No row occurs twice on one side of a tap, so no two writes of a tap collide.

    The pairs of a tap and a block are those from `bounds[tap, block]` to `bounds[tap, block + 1]`. Blocks share no
    target. `bounds` is on the host.
    """

    sources: Tensor
    targets: Tensor
    bounds: Tensor
    inputs: int
    outputs: int
    is_symmetric: bool  # opposite taps have the same pairs, turned round
    order: Tensor | None = None  # in which the pairs count the rows on both sides, unless it is the given one

    def transposed(self) -> "KernelMap":
        """From the outputs back to the inputs, by the same taps."""
        if self.is_symmetric:
            return dataclasses.replace(self, bounds=self.bounds.flip(0))
        return KernelMap(self.targets, self.sources, self.bounds, self.outputs, self.inputs, False)

    def in_order(self, x: Tensor) -> Tensor:
        """Rows as the pairs count them. Sorting costs less than reading each row from anywhere, once for every tap."""
        return x.contiguous() if self.order is None else x.index_select(0, self.order)

    def as_given(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        places = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(len(x), device=x.device))
        return x.index_select(0, places)

    def taps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The sources and targets of each."""
        for start, stop in self.bounds[:, [0, -1]].tolist():
            yield self.sources[start:stop], self.targets[start:stop]


def _sorted_pairs(tap: Tensor, rank: Tensor, taps: int, ranks: int) -> tuple[Tensor, Tensor]:
    """The order of pairs by tap and then by rank, and their bounds for blocks of ranks."""
    places, order = torch.sort(tap * ranks + rank)
    edges = torch.arange(0, ranks + _BLOCK, _BLOCK, device=tap.device).clamp(max=ranks)
    return order, torch.searchsorted(places, torch.arange(taps, device=tap.device)[:, None] * ranks + edges).cpu()


def _neighbour_pairs(keys: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wanted, middle = keys + shifts[:, None], len(shifts)
    places = torch.searchsorted(keys, wanted)  # within the keys, as the shifts are below zero
    tap, upper = torch.nonzero(keys[places] == wanted, as_tuple=True)
    lower, own = places[tap, upper], torch.arange(len(keys), device=keys.device)
    sources, targets = torch.cat([lower, own, upper]), torch.cat([upper, own, lower])
    tap = torch.cat([tap, torch.full_like(own, middle), 2 * middle - tap])
    pairs, bounds = _sorted_pairs(tap, targets, 2 * middle + 1, len(keys))
    return sources[pairs].int(), targets[pairs].int(), bounds


def submanifold_map(keys: Tensor, order: Tensor | None, steps: tuple[int, int, int], size: int) -> KernelMap:
    """`keys` ascend, and belong to the rows `order`. One voxel along each axis adds `steps` to a key."""
    reach = torch.arange(size, device=keys.device) - size // 2
    shifts = (reach[:, None, None] * steps[0] + reach[:, None] * steps[1] + reach * steps[2]).flatten()[: size**3 // 2]
    if use_cpu_kernels(keys.new_empty(0, dtype=torch.float32)):
        from expt.ops.cpu.sparse.neighbours import neighbour_pairs

        pairs = neighbour_pairs(keys, shifts, size, _BLOCK)
    else:
        pairs = _neighbour_pairs(keys, shifts)
    return KernelMap(*pairs, len(keys), len(keys), is_symmetric=True, order=order)


def strided_map(grid: Tensor, parents: Tensor, outputs: int, stride: int) -> KernelMap:
    """From the voxels `grid` to their `parents`."""
    x, y, z = (grid % stride).unbind(1)
    children, bounds = _sorted_pairs((x * stride + y) * stride + z, parents, stride**3, outputs)
    return KernelMap(children.int(), parents[children].int(), bounds, len(grid), outputs, is_symmetric=False)
