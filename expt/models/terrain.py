"""Surfaces through an airborne scan, in metres. Raising a cloud raises them alike, so heights above them stay."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from expt.models.raster import EMPTY, Raster, erode, negated

BLOCK = 8  # cells along the edge of a block, whose points share a floor
_SUPPORT = 0.15  # the share of an area that a real surface covers
_LEVELS = 5
ENVELOPES = _LEVELS + 7


def _above_floor(raster: Raster, z: Tensor, tolerance: float, rounds: int) -> Tensor:
    """False for points more than `tolerance` below nearly all the lowest points of the 3 by 3 blocks around them."""
    kept, half, blocks = torch.ones_like(z, dtype=torch.bool), BLOCK // 2, raster.side // BLOCK
    for _ in range(rounds):  # many strays hide each other, and come off in layers
        lowest = raster.lowest(torch.where(kept, z, EMPTY))
        lowest = -functional.max_pool2d(-lowest[:, None], 2)
        around = functional.unfold(functional.pad(lowest, (half,) * 4, value=EMPTY), 3 * half, stride=half).mT
        rank = ((around < EMPTY).sum(2, keepdim=True) * _SUPPORT).long()
        floor = around.topk(int(_SUPPORT * 9 * half**2) + 1, largest=False).values.gather(2, rank)
        floor = floor.view(-1, blocks, 1, blocks, 1).expand(-1, -1, BLOCK, -1, BLOCK)
        kept = kept & (z >= floor.reshape(-1)[raster.index] - tolerance)
    return kept


def is_supported(raster: Raster, z: Tensor) -> Tensor:
    """False for strays: points well below the ground or far above everything, alone or in small clusters."""
    return _above_floor(raster, z, tolerance=2.0, rounds=3) & _above_floor(raster, -z, tolerance=15.0, rounds=2)


def envelopes(raster: Raster, z: Tensor, kept: Tensor) -> Tensor:
    """(clouds, 12, side, side): five openings of the lowest points, narrowest first, four erosions and three tops.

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
    means, planes = sums.mean((2, 3), keepdim=True), []
    means = means / (means[:, :1] + 1e-20)
    for sigma in sigmas:
        near = raster.blur(sums, sigma)
        total = near[:, :1]
        means = (near + means * (0.05 if planes else 1e-4)) / (total + (0.05 if planes else 1e-4))
        _, x, y, z, xx, xy, yy, xz, yz, zz = means.unbind(1)
        ridge = 0.02 * (sigma * raster.cell) ** 2
        xx, xy, yy, xz, yz = xx - x * x + ridge, xy - x * y, yy - y * y + ridge, xz - x * z, yz - y * z
        determinant = (xx * yy - xy * xy).clamp(min=ridge**2)
        a, b = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        height = z + a * (raster.centres[:, None] - x) + b * (raster.centres - y)
        variance = (zz - z * z - a * xz - b * yz).clamp(min=0)
        planes.append(torch.stack([height, a * a + b * b, variance, total[:, 0]], dim=1))
    return planes
