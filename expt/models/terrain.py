"""Surfaces through an airborne scan, in metres. Raising a cloud raises them alike, so heights above them stay."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from expt.models.raster import EMPTY, Raster, erode, negated

BLOCK = 16  # cells along the edge of the widest block whose points share a floor
_SUPPORT = 0.15  # the share of an area that a real surface covers
_LEVELS = 6
ENVELOPES = _LEVELS + 7


def _floor(raster: Raster, z: Tensor, kept: Tensor, patch: int) -> Tensor:
    """For each point, the height that few of the 12 by 12 patches around it reach below. `patch` is in cells."""
    lowest = -functional.max_pool2d(-raster.lowest(torch.where(kept, z, EMPTY))[:, None], patch)
    around = functional.unfold(functional.pad(lowest, (4,) * 4, value=EMPTY), 12, stride=4).mT
    rank = ((around < EMPTY).sum(2, keepdim=True) * _SUPPORT).long()
    floor = around.topk(int(_SUPPORT * 12**2) + 1, largest=False).values.gather(2, rank)
    blocks = raster.side // (4 * patch)
    floor = floor.view(-1, blocks, 1, blocks, 1).expand(-1, -1, 4 * patch, -1, 4 * patch)
    return floor.reshape(-1).gather(0, raster.index)


def is_supported(raster: Raster, z: Tensor) -> Tensor:
    """False for strays: points well below the ground or far above everything, alone or in small clusters."""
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
    """(clouds, 13, side, side): six openings of the lowest points, narrowest first, four erosions and three tops.

    An opening removes whatever is narrower than its window and leaves slopes as they are, as in the progressive
    morphological filter of Zhang et al. (2003).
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
        pending = pending[:, 1:] if level < _LEVELS - 1 else pending
    return torch.stack([*openings, *erosions[:3], erosions[4], *tops], dim=1)


def fit_planes(raster: Raster, pos: Tensor, weight: Tensor, sigmas: Sequence[float]) -> list[Tensor]:
    """Weighted least-squares planes around each cell, under a Gaussian of each of `sigmas` cells, the widest first.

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
