"""A bird's-eye grid over each cloud, and the surfaces through an airborne scan that are found on it, in metres.

Raising a cloud raises its surfaces alike, so heights above them stay.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

EMPTY = 1e6  # the lowest height in a cell without points
BLOCK = 16  # cells along the edge of the widest block whose points share a floor
_SUPPORT = 0.15  # the share of an area that a real surface covers
_LEVELS = 6
ENVELOPES = _LEVELS + 7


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
        """Make the raster whose cells are twice as wide."""
        return Raster(self._xy, self._cloud, self.clouds, self.side // 2, 2 * self.cell)

    def lowest(self, z: Tensor) -> Tensor:
        """Take each cell's minimum of `z` (points,), as (clouds, side, side)."""
        cells = z.new_full((self.clouds * self.side**2,), EMPTY)
        return cells.scatter_reduce(0, self.index, z, "amin").view(-1, self.side, self.side)

    def sum(self, values: Tensor) -> Tensor:
        """Add up `values` (channels, points) in each cell, as (clouds, channels, side, side)."""
        cells = values.new_zeros(values.shape[0], self.clouds * self.side**2)
        cells = cells.scatter_add(1, self.index.expand_as(values), values)
        return cells.view(values.shape[0], -1, self.side, self.side).transpose(0, 1)

    def nearest(self, maps: Tensor) -> Tensor:
        """Read `maps` (clouds, channels, side, side) at each point's cell, as (channels, points)."""
        return maps.transpose(0, 1).flatten(1).gather(1, self.index.expand(maps.shape[1], -1))

    def bilinear(self, maps: Tensor) -> Tensor:
        """Read `maps` between the cells, so that nothing jumps when the points move against the grid."""
        cells, (u, v) = maps.transpose(0, 1).flatten(1).contiguous(), self._along
        a, b, c, d = (
            cells.gather(1, (self._corner + step).expand(maps.shape[1], -1))
            for step in (0, 1, self.side, self.side + 1)
        )
        return torch.mul(a, (1 - u) * (1 - v)).addcmul_(b, (1 - u) * v).addcmul_(c, u * (1 - v)).addcmul_(d, u * v)

    def blur(self, maps: Tensor, sigma: float) -> Tensor:
        """Add up the cells under a Gaussian of height 1 and deviation `sigma` cells."""
        distance = (self.centres[:, None] - self.centres) / (sigma * self.cell)
        kernel = torch.exp(-0.5 * distance.square().clamp(max=16)) * (distance.abs() < 4)
        if maps.is_cuda:  # float32 products may be TF32 there, with which the moments of a plane fit are metres off
            return (kernel.double() @ maps.double() @ kernel.double()).to(maps.dtype)
        return kernel @ maps @ kernel


def erode(heights: Tensor, level: int) -> Tensor:
    """Widen the minima of (..., side, side) from within 2 ** level - 1 cells to within 2 ** (level + 1) - 1."""
    step, side = 2**level, heights.shape[-1]
    heights = functional.pad(heights, (step,) * 4, value=EMPTY)
    for axis in (-1, -2):
        before, here, after = (heights.narrow(axis, start, side) for start in (0, step, 2 * step))
        heights = before.minimum(here).minimum(after)
    return heights


def negated(heights: Tensor) -> Tensor:
    """Turn heights upside down, and leave empty cells empty."""
    return torch.where(heights < EMPTY, -heights, EMPTY)


def _floor(raster: Raster, z: Tensor, kept: Tensor, patch: int) -> Tensor:
    """Find for each point the height that few of the 12 by 12 patches around it reach below. `patch` is in cells."""
    lowest = -functional.max_pool2d(-raster.lowest(torch.where(kept, z, EMPTY))[:, None], patch)
    around = functional.unfold(functional.pad(lowest, (4,) * 4, value=EMPTY), 12, stride=4).mT
    rank = ((around < EMPTY).sum(2, keepdim=True) * _SUPPORT).long()
    floor = around.topk(int(_SUPPORT * 12**2) + 1, largest=False).values.gather(2, rank)
    blocks = raster.side // (4 * patch)
    floor = floor.view(-1, blocks, 1, blocks, 1).expand(-1, -1, 4 * patch, -1, 4 * patch)
    return floor.reshape(-1).gather(0, raster.index)


def is_supported(raster: Raster, z: Tensor) -> Tensor:
    """Tell which points are no strays, which lie well below the ground or far above all, alone or in clusters."""
    kept = torch.ones_like(z, dtype=torch.bool)
    for patch in (2, 2, 4):  # many strays hide each other, and come off in layers
        kept = kept & (-z > _floor(raster, -z, kept, patch) - 10 * patch)
    for patch in (1, 2, 2, 2):  # the narrowest is least misled by a slope
        kept = kept & (z > _floor(raster, z, kept, patch) - 2)
    # To wider patches a courtyard is as small as a cluster, but it has nothing above it.
    cover = -raster.nearest(erode(erode(raster.lowest(torch.where(kept, -z, EMPTY)), 0), 1)[:, None])[0]
    for _ in range(3):
        floor = _floor(raster, z, kept, 4) - 2.5
        kept = kept & (z > torch.where(cover > floor, floor, floor - 30))
    return kept


def envelopes(raster: Raster, z: Tensor, kept: Tensor) -> Tensor:
    """Compute six openings of the lowest points, narrowest first, four erosions and three tops.

    The result is (clouds, 13, side, side). An opening removes whatever is narrower than its window and leaves slopes as
    they are, as in the progressive morphological filter of Zhang et al. (2003).
    """
    lowest, top = raster.lowest(torch.where(kept, z, EMPTY)), raster.lowest(torch.where(kept, -z, EMPTY))
    erosions, tops = [], []
    for level in range(_LEVELS):
        erosions.append(lowest := erode(lowest, level))
    for level in range(2):
        tops.append(negated(top := erode(top, level)))
    tops.append(erode(tops[0], 0))
    openings, pending = [], negated(torch.stack(erosions, dim=1))
    for level in range(_LEVELS):
        pending = erode(pending, level)
        openings.append(negated(pending[:, 0]))
        if level < _LEVELS - 1:
            pending = pending[:, 1:]
    return torch.stack([*openings, *erosions[:3], erosions[4], *tops], dim=1)


def fit_planes(raster: Raster, pos: Tensor, weight: Tensor, sigmas: Sequence[float]) -> list[Tensor]:
    """Fit planes around each cell by weighted least squares, under a Gaussian of each of `sigmas` cells, widest first.

    Args:
        pos: (3, points).
        weight: (points,).

    Returns:
        For each Gaussian (clouds, 4, side, side): the plane's height, its squared slope, the variance of the points
        about it, and their summed weight. Where there is little weight, the wider Gaussian takes over.
    """
    x, y, z = pos
    wx, wy, wz = pos * weight
    sums = raster.sum(torch.stack([weight, wx, wy, wz, wx * x, wx * y, wy * y, wx * z, wy * z, wz * z])).contiguous()
    planes: list[Tensor] = []
    means = sums.mean((2, 3), keepdim=True)
    means = means / (means[:, :1] + 1e-20)
    for sigma in sigmas:
        near = raster.blur(sums, sigma)
        total = near[:, :1]
        wider = 0.05 if planes else 1e-4  # the weight of the fit before; at first, that of the whole window
        means = (near + means * wider) / (total + wider)
        _, x, y, z, xx, xy, yy, xz, yz, zz = means.unbind(1)
        ridge = 0.02 * (sigma * raster.cell) ** 2
        xx, xy, yy, xz, yz = xx - x * x + ridge, xy - x * y, yy - y * y + ridge, xz - x * z, yz - y * z
        determinant = (xx * yy - xy * xy).clamp(min=ridge**2)
        a, b = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        height = z + a * (raster.centres[:, None] - x) + b * (raster.centres - y)
        variance = (zz - z * z - a * xz - b * yz).clamp(min=0)
        planes.append(torch.stack([height, a * a + b * b, variance, total[:, 0]], dim=1))
    return planes
