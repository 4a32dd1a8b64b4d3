"""A smooth random warp of space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from expt._base.validation import NonNegativeAmount, PositiveAmount
from expt.errors import ConfigError, DataError
from expt.transforms.points import Cloud, Points, PointTransform, moved

_MOST_NODES = 10**7
_BLURS = 2  # each takes a node off both ends of every axis
_NUDGE = 1e-6  # of a cell, to find the warp's slope


def _smooth_noise(nodes: Sequence[int]) -> Tensor:
    """(3, x, y, z). It is drawn with a margin, so that it is as strong at the edge as within."""
    noise: Points = np.random.standard_normal((3, *(count + 2 * _BLURS for count in nodes))).astype(np.float32)
    for _ in range(3 * _BLURS):  # along the last axis, which then makes way for the next
        noise = np.moveaxis((noise[..., :-2] + noise[..., 1:-1] + noise[..., 2:]) / 3, 3, 1)
    return torch.from_numpy(noise).double()


def _interpolated(grid: Tensor, places: Points) -> Points:
    """Trilinear. torch wants places from -1 to 1, with the last axis first."""
    scaled = (2 * torch.from_numpy(places) / (torch.tensor(grid.shape[1:]) - 1) - 1).flip(1)
    values = torch.nn.functional.grid_sample(grid[None], scaled[None, None, None], align_corners=True)
    return values.reshape(3, -1).T.numpy()


def _warped(cloud: Cloud, granularity: float, magnitude: float) -> Cloud:
    pos = cloud["pos"][:, :3].astype(np.float64)
    places = (pos - pos.min(axis=0)) / granularity
    nodes = np.floor(places.max(axis=0) + _NUDGE) + 2
    if not (nodes + 2 * _BLURS).prod() <= _MOST_NODES:
        raise DataError(
            f"With a granularity of {granularity}, this cloud needs a grid of over {_MOST_NODES:,} nodes, or it has a "
            "coordinate that is not finite. Raise the granularity of the ElasticDistortion step, or crop before it."
        )
    grid = _smooth_noise(nodes.astype(int).tolist()).mul_(magnitude)
    shifts = _interpolated(grid, places)
    changes = moved(cloud, pos + shifts)
    if "normal" in cloud:
        # Where the warp takes each axis. Normals turn by the cofactors of these.
        x, y, z = (a + (_interpolated(grid, places + _NUDGE * a) - shifts) / (_NUDGE * granularity) for a in np.eye(3))
        normals = np.asarray(cloud["normal"])
        tilted = np.einsum("pa,apb->pb", normals, [np.cross(y, z), np.cross(z, x), np.cross(x, y)])
        lengths = np.linalg.norm(tilted, axis=1, keepdims=True)
        changes["normal"] = (tilted / np.where(lengths > 0, lengths, 1)).astype(normals.dtype)
    return changes


@dataclass(frozen=True)
class ElasticDistortion(PointTransform):
    """Move the points by Gaussian noise on a grid, blurred twice over three nodes along each axis and interpolated.

    Args:
        granularity: The grid's spacing, in the cloud's units, for each of the warps that follow each other.
        magnitude: The noise's deviation before the blur, for each warp. Points move by a tenth of it along each axis.
    """

    granularity: Sequence[PositiveAmount] = (0.2, 0.8)
    magnitude: Sequence[NonNegativeAmount] = (0.4, 1.6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.granularity) == len(self.magnitude) > 0:
            raise ConfigError(
                f"granularity has {len(self.granularity)} entries and magnitude {len(self.magnitude)}. "
                "Give one of each for every warp, and at least one warp."
            )

    def change(self, cloud: Cloud) -> Cloud:
        changes: Cloud = {}
        for granularity, magnitude in zip(self.granularity, self.magnitude, strict=True):
            changes = _warped(cloud | changes, granularity, magnitude)
        return changes
