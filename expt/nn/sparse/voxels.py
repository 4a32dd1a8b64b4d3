"""The occupied voxels of a batch of clouds, the way from points to them, and the maps that convolutions follow."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

from expt._base.validation import Size, check_value
from expt.errors import ConfigError, DataError
from expt.ops.dispatch import not_compiled, use_cpu_kernels

_BLOCK = 512  # voxels whose features stay in a core's cache together
LARGEST_KERNEL = 15
MOST_BITS = 20  # of a coordinate within its cloud, so that three fit one integer
_voxelised: ContextVar[list[tuple["Voxels", Tensor]] | None] = ContextVar("voxelised", default=None)


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """The pairs of an input row and an output row that each tap of a kernel joins, tap after tap.

    No row occurs twice on one side of a tap, so no two writes of a tap collide. The pairs of a tap and a block are
    those from `bounds[tap, block]` to `bounds[tap, block + 1]`. Blocks share no target. `bounds` is on the host.
    """

    sources: Tensor
    targets: Tensor
    bounds: Tensor
    inputs: int
    outputs: int
    is_symmetric: bool  # opposite taps have the same pairs, turned round
    order: Tensor | None = None  # in which the pairs count the rows on both sides, unless it is the given one

    def transposed(self) -> "KernelMap":
        """Turn the map round, to go from the outputs back to the inputs by the same taps."""
        if self.is_symmetric:
            return dataclasses.replace(self, bounds=self.bounds.flip(0))
        return KernelMap(self.targets, self.sources, self.bounds, self.outputs, self.inputs, False)

    def in_order(self, x: Tensor) -> Tensor:
        """Sort rows as the pairs count them, which costs less than reading each from anywhere for every tap."""
        return x.contiguous() if self.order is None else x.index_select(0, self.order)

    def as_given(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        places = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(len(x), device=x.device))
        return x.index_select(0, places)

    def taps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the sources and the targets of each tap."""
        for start, stop in self.bounds[:, [0, -1]].tolist():
            yield self.sources[start:stop], self.targets[start:stop]


def _sorted_pairs(tap: Tensor, rank: Tensor, taps: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Sort pairs by tap and then by rank. Return their order, and their bounds for blocks of ranks."""
    places, order = torch.sort(tap * ranks + rank)
    edges = torch.arange(0, ranks + _BLOCK, _BLOCK, device=tap.device).clamp(max=ranks)
    return order, torch.searchsorted(places, torch.arange(taps, device=tap.device)[:, None] * ranks + edges).cpu()


def _neighbour_pairs(keys: Tensor, steps: tuple[int, int, int], size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find a submanifold map's sources, targets and bounds. `keys` ascend, by `steps` for a voxel along each axis."""
    reach = torch.arange(size, device=keys.device) - size // 2
    shifts = (reach[:, None, None] * steps[0] + reach[:, None] * steps[1] + reach * steps[2]).flatten()[: size**3 // 2]
    if use_cpu_kernels(keys.new_empty(0, dtype=torch.float32)):
        from expt.ops.cpu.sparse import neighbour_pairs

        return neighbour_pairs(keys, shifts, size, _BLOCK)
    wanted, middle = keys + shifts[:, None], len(shifts)
    places = torch.searchsorted(keys, wanted)  # within the keys, as the shifts are below zero
    tap, upper = torch.nonzero(keys[places] == wanted, as_tuple=True)
    lower, own = places[tap, upper], torch.arange(len(keys), device=keys.device)
    sources, targets = torch.cat([lower, own, upper]), torch.cat([upper, own, lower])
    tap = torch.cat([tap, torch.full_like(own, middle), 2 * middle - tap])
    pairs, bounds = _sorted_pairs(tap, targets, 2 * middle + 1, len(keys))
    return sources[pairs].int(), targets[pairs].int(), bounds


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _sizes(offsets: Tensor | None, rows: int) -> list[int]:
    if offsets is None:
        return [rows]
    offsets = torch.as_tensor(offsets)
    ends = offsets.tolist() if offsets.ndim == 1 and _is_integer(offsets) else [-1]
    sizes = [end - start for start, end in itertools.pairwise([0, *ends])]
    if min(sizes, default=0) < 0 or sum(sizes) != rows:
        raise DataError(f"offsets must be integers that say where each cloud ends, the last at {rows}, got {offsets}.")
    return sizes


def _from_corners(grid: Tensor, sizes: list[int]) -> Tensor:
    """Subtract each cloud's least coordinates, and return (3, rows)."""
    clouds = [cloud - cloud.amin(1, keepdim=True) for cloud in grid.T.contiguous().split(sizes, 1) if cloud.numel()]
    return torch.cat(clouds, dim=1) if clouds else grid.T


def _cloud_of_each(sizes: list[int], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(sizes, dtype=torch.long, device=device), output_size=sum(sizes))


def _keys(grid: Tensor, sizes: list[int]) -> tuple[Tensor, tuple[int, int, int]]:
    """Number the rows in the order of cloud, x, y and z. Also return what one voxel along each axis adds to a key."""
    local = _from_corners(grid, sizes)
    least, most = (int(local.min()), local.amax(1).tolist()) if len(grid) else (0, [0, 0, 0])
    x, y, z = (each + 1 + LARGEST_KERNEL // 2 for each in most)  # with room, so that no kernel reaches the next line
    if least < 0 or max(most) >= 2**MOST_BITS or len(sizes) * x * y * z >= 2**63:  # below zero, it has overflowed
        raise DataError(
            f"A cloud spans too many voxels: the limit is {2**MOST_BITS:,} along an axis, and 2^63 in the boxes of a "
            "batch. Use larger voxels, or remove the points that lie far from the others."
        )
    return ((_cloud_of_each(sizes, grid.device) * x + local[0]) * y + local[1]) * z + local[2], (y * z, z, 1)


def _distinct(grid: Tensor, sizes: list[int]) -> tuple["Voxels", Tensor]:
    """Find each cloud's distinct rows, and the voxel of each row. They are sorted, but see `noting_voxels`."""
    keys, order = torch.sort(_keys(grid, sizes)[0])
    is_first = keys.diff(prepend=keys[:1] - 1) != 0
    if _voxelised.get() is not None and is_first.all():
        return Voxels(grid, grid.new_tensor(sizes).cumsum(0)), torch.arange(len(grid), device=grid.device)
    counted = torch.cat([keys.new_zeros(1), is_first.cumsum(0)])
    voxels = Voxels(grid[order[is_first]], counted[list(itertools.accumulate(sizes))])
    return voxels, torch.empty_like(order).scatter_(0, order, counted[1:] - 1)


@contextlib.contextmanager
def noting_voxels() -> Iterator[list[Tensor]]:
    """Note each point's row at every level of voxels from `voxelise`, in a list that is filled when the block ends.

    A matrix does not say which level its rows are of, and their number must tell. So within the block, a level that
    merges nothing keeps the order of the level before, and levels of equal size are equal.
    """
    found, levels = list[Tensor](), list[tuple[Voxels, Tensor]]()
    token = _voxelised.set(levels)
    try:
        yield found
    finally:
        _voxelised.reset(token)
    for voxels, rows in levels:
        found += voxels._at_every_level(rows)


def refuse_export() -> None:
    if torch.compiler.is_exporting():
        raise ConfigError("Networks on sparse voxels cannot be exported as a graph: their shapes depend on the points.")


class Voxels:
    """The occupied voxels of a batch of clouds, which tell where the rows of a feature matrix lie.

    It remembers each voxel's neighbours, so layers that are given the same object share that work.

    Args:
        grid: Integers (voxels, 3), in any order within a cloud and of any sign. No cloud may have a voxel twice.
        offsets: Where each cloud ends. None is one cloud. A cloud may be empty.

    Attributes:
        sizes: How many voxels each cloud has.

    Raises:
        DataError: `grid` or `offsets` has another form, a voxel occurs twice, or a cloud spans too many voxels.
    """

    @not_compiled
    def __init__(self, grid: Tensor, offsets: Tensor | None = None) -> None:
        refuse_export()
        grid = torch.as_tensor(grid)
        if grid.ndim != 2 or grid.shape[1] != 3 or not _is_integer(grid):
            raise DataError(
                f"Voxels takes integers of shape (voxels, 3), got {grid.dtype} of shape {tuple(grid.shape)}. "
                "expt.nn.voxelise makes them from points."
            )
        self.grid, self.sizes = grid.to(torch.long, copy=True), _sizes(offsets, len(grid))
        self.offsets = self.grid.new_tensor(list(itertools.accumulate(self.sizes)))
        self._keys, self._steps = _keys(self.grid, self.sizes)
        self._order: Tensor | None = None
        if not (self._keys.diff() > 0).all():
            self._keys, self._order = torch.sort(self._keys)
            if len(twice := self._order[1:][self._keys.diff() == 0]):
                raise DataError(
                    f"Cloud {int(self.cloud[twice[0]])} has the voxel {tuple(self.grid[twice[0]].tolist())} more than "
                    "once. Merge the points of each voxel with expt.nn.voxelise and Voxels.pool."
                )
        self._neighbours: dict[int, KernelMap] = {}
        self._coarser: dict[int, tuple[Voxels, Tensor]] = {}
        self._strided: dict[int, KernelMap] = {}

    def __len__(self) -> int:
        return len(self.grid)

    def __repr__(self) -> str:
        return f"Voxels({len(self)} in {len(self.sizes)} clouds)"

    @property
    def cloud(self) -> Tensor:
        """The number of each voxel's cloud."""
        return _cloud_of_each(self.sizes, self.grid.device)

    @not_compiled
    def coarser(self, stride: int = 2) -> tuple["Voxels", Tensor]:
        """Find the larger voxels, or parents, that hold these.

        Args:
            stride: How many voxels a parent spans along each axis.

        Returns:
            The distinct `grid // stride` of each cloud as `Voxels`, in no promised order. And for each voxel the row of
            its parent, as (voxels,).

        Raises:
            ConfigError: `stride` is below 1.
        """
        if stride not in self._coarser:
            check_value("stride", stride, Size)
            with torch.inference_mode(False):  # what is remembered may serve a later backward pass
                self._coarser[stride] = _distinct(self.grid // stride, self.sizes)
        return self._coarser[stride]

    def _at_every_level(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield `rows`, and those of their ancestors in each coarser level that has been asked for."""
        yield rows
        for coarser, parents in self._coarser.values():
            yield from coarser._at_every_level(parents[rows])

    def pool(self, x: Tensor, voxel_of_row: Tensor, reduce: Literal["mean", "max"] = "mean") -> Tensor:
        """Merge the rows that lie in the same voxel.

        Args:
            x: Features, as (rows, channels).
            voxel_of_row: The voxel of each row, as `voxelise` and `coarser` return it.
            reduce: `mean` or `max`.

        Returns:
            A tensor (voxels, channels). Indexing it with `voxel_of_row` is the way back.

        Raises:
            ConfigError: `reduce` is neither of those.
            DataError: `x` does not have that shape.
        """
        if x.ndim != 2 or x.shape[0] != voxel_of_row.shape[0]:
            raise DataError(f"pool takes features of shape ({len(voxel_of_row)}, channels), got {tuple(x.shape)}.")
        pooled = x.new_zeros((len(self), x.shape[1]))
        if reduce == "max":
            return pooled.scatter_reduce(0, voxel_of_row[:, None].expand_as(x), x, "amax", include_self=False)
        if reduce != "mean":
            raise ConfigError(f"reduce must be mean or max, but it is {reduce!r}.")
        return pooled.index_add(0, voxel_of_row, x) / voxel_of_row.bincount(minlength=len(self))[:, None]

    @not_compiled
    def submanifold_map(self, kernel_size: int) -> KernelMap:
        """Map each voxel's neighbours to it."""
        if kernel_size not in self._neighbours:
            pairs = _neighbour_pairs(self._keys, self._steps, kernel_size)
            self._neighbours[kernel_size] = KernelMap(*pairs, len(self), len(self), True, self._order)
        return self._neighbours[kernel_size]

    @not_compiled
    def strided_map(self, stride: int) -> KernelMap:
        """Map each voxel to its parent."""
        if stride not in self._strided:
            coarser, parents = self.coarser(stride)
            x, y, z = (self.grid % stride).unbind(1)
            children, bounds = _sorted_pairs((x * stride + y) * stride + z, parents, stride**3, len(coarser))
            pairs = children.int(), parents[children].int(), bounds
            self._strided[stride] = KernelMap(*pairs, len(self), len(coarser), is_symmetric=False)
        return self._strided[stride]


@not_compiled
def voxelise(pos: Tensor, size: float, offsets: Tensor | None = None) -> tuple[Voxels, Tensor]:
    """Find the voxels that hold points. Each cloud's grid starts at 0 along every axis.

    Args:
        pos: The coordinates of all clouds, as (points, 3).
        size: A voxel's edge, in the units of `pos`.
        offsets: Where each cloud ends. None is one cloud.

    Returns:
        The `Voxels`, and for each point the row of its voxel, as (points,).

    Raises:
        ConfigError: `size` is not above 0.
        DataError: `pos` has another shape or is not finite, or a cloud spans too many voxels.

    Example:
        pos, colours = torch.rand(500, 3), torch.rand(500, 3)
        voxels, voxel_of_point = expt.nn.voxelise(pos, 0.1)
        x = expt.nn.SubmanifoldConv3d(3, 32, 3)(voxels.pool(colours, voxel_of_point), voxels)
        of_points = x[voxel_of_point]  # (500, 32)
    """
    refuse_export()
    if not 0 < size < math.inf:
        raise ConfigError(f"A voxel's size must be a number above 0, but it is {size}.")
    if pos.ndim != 2 or pos.shape[1] != 3:
        raise DataError(f"voxelise takes points of shape (points, 3), got {tuple(pos.shape)}.")
    cells = (pos.detach().to(torch.promote_types(pos.dtype, torch.float32)) / size).floor()
    sizes = _sizes(offsets, len(pos))
    if not cells.isfinite().all():
        raise DataError("A point has a coordinate that is not finite. Remove such points.")
    level = _distinct(_from_corners(cells, sizes).clamp(max=2**MOST_BITS).T.long(), sizes)
    if (noted := _voxelised.get()) is not None:
        noted.append(level)
    return level
