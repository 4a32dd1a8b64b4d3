"""A bird's-eye grid over each cloud, and the ways from points to its cells and back."""

import torch
from torch import Tensor
from torch.nn import functional

EMPTY = 1e6  # the lowest height in a cell without points


class Raster:
    """Square grids of `side` by `side` cells of edge `cell`, centred on x = y = 0.

    Args:
        xy: (2, points). Points beyond the grid count as lying on its rim.
        cloud: (points,), the number of each point's cloud.
        clouds: How many clouds there are.
    """

    def __init__(self, xy: Tensor, cloud: Tensor, clouds: int, side: int, cell: float) -> None:
        self._xy, self._cloud, self.clouds, self.side, self.cell = xy, cloud, clouds, side, cell
        self.centres = (torch.arange(side, dtype=xy.dtype, device=xy.device) + (1 - side) / 2) * cell
        place = (xy / cell + (side - 1) / 2).clamp(0, side - 1)
        nearest, corner = (place + 0.5).long(), place.long().clamp(max=side - 2)
        self.index = (cloud * side + nearest[0]) * side + nearest[1]
        self._corner = (cloud * side + corner[0]) * side + corner[1]
        self._along = place - corner

    def coarser(self) -> "Raster":
        """With cells twice as wide."""
        return Raster(self._xy, self._cloud, self.clouds, self.side // 2, 2 * self.cell)

    def lowest(self, z: Tensor) -> Tensor:
        """(clouds, side, side) from (points,)."""
        cells = z.new_full((self.clouds * self.side**2,), EMPTY)
        return cells.scatter_reduce(0, self.index, z, "amin").view(-1, self.side, self.side)

    def sum(self, values: Tensor) -> Tensor:
        """(clouds, channels, side, side) from (channels, points)."""
        cells = values.new_zeros(values.shape[0], self.clouds * self.side**2)
        cells = cells.scatter_add(1, self.index.expand_as(values), values)
        return cells.view(values.shape[0], -1, self.side, self.side).transpose(0, 1)

    def nearest(self, maps: Tensor) -> Tensor:
        """(channels, points) from (clouds, channels, side, side)."""
        return maps.transpose(0, 1).flatten(1).gather(1, self.index.expand(maps.shape[1], -1))

    def bilinear(self, maps: Tensor) -> Tensor:
        """As `nearest`, but it does not jump when the points move against the grid."""
        cells, (u, v) = maps.transpose(0, 1).flatten(1).contiguous(), self._along
        a, b, c, d = (
            cells.gather(1, (self._corner + step).expand(maps.shape[1], -1))
            for step in (0, 1, self.side, self.side + 1)
        )
        return torch.mul(a, (1 - u) * (1 - v)).addcmul_(b, (1 - u) * v).addcmul_(c, u * (1 - v)).addcmul_(d, u * v)

    def blur(self, maps: Tensor, sigma: float) -> Tensor:
        """Sums under a Gaussian of height 1 and deviation `sigma` cells."""
        distance = (self.centres[:, None] - self.centres) / (sigma * self.cell)
        kernel = torch.exp(-0.5 * distance.square().clamp(max=16)) * (distance.abs() < 4)
        if maps.is_cuda:  # float32 products may be TF32 there, with which the moments of a plane fit are metres off
            return (kernel.double() @ maps.double() @ kernel.double()).to(maps.dtype)
        return kernel @ maps @ kernel


def erode(heights: Tensor, level: int) -> Tensor:
    """From the minima of (..., side, side) within 2 ** level - 1 cells, those within 2 ** (level + 1) - 1."""
    step, side = 2**level, heights.shape[-1]
    heights = functional.pad(heights, (step,) * 4, value=EMPTY)
    for axis in (-1, -2):
        before, here, after = (heights.narrow(axis, start, side) for start in (0, step, 2 * step))
        heights = before.minimum(here).minimum(after)
    return heights


def negated(heights: Tensor) -> Tensor:
    """Upside down, with empty cells still empty."""
    return torch.where(heights < EMPTY, -heights, EMPTY)
