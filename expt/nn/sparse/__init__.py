"""Layers on the occupied voxels of a grid."""

from expt.nn.sparse.convolution import InverseConv3d, SpconvLinear, StridedConv3d, SubmanifoldConv3d
from expt.nn.sparse.voxels import Voxels, voxelise

__all__ = ["InverseConv3d", "SpconvLinear", "StridedConv3d", "SubmanifoldConv3d", "Voxels", "voxelise"]
