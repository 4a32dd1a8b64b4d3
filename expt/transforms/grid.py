"""Sampling on the grid of the networks on voxels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from expt._base.validation import PositiveAmount
from expt.nn import voxelise
from expt.transforms.points import Cloud, PointTransform
from expt.transforms.selection import taken


@dataclass(frozen=True)
class GridSample(PointTransform):
    """Keep one point of each voxel that `expt.nn.voxelise` finds, in shuffled order.

    `VoxelSubsample` lays its grid from the cloud's corner, so its points leave holes in a network's voxels of the same
    size. These fill them all, as long as no later step moves them.

    Args:
        size: A voxel's edge, in the cloud's units.
        random: Whether the choice is drawn anew each time. With False it depends on the cloud alone, as validation
            needs.
    """

    size: PositiveAmount = 0.02
    random: bool = True

    def change(self, cloud: Cloud) -> Cloud:
        generator: Any = np.random if self.random else np.random.RandomState(0)
        order = generator.permutation(len(cloud["pos"]))
        voxel_of_point = voxelise(torch.from_numpy(cloud["pos"][order, :3]), self.size)[1].numpy()
        return taken(cloud, generator.permutation(order[np.unique(voxel_of_point, return_index=True)[1]]))
