"""The layers that the built-in point networks are made of. They take dense batches and packed ones, or voxels."""

from expt.nn.edges import EdgeConvolution
from expt.nn.hierarchy import FeaturePropagation, GlobalPooling, InvertedResidual, SetAbstraction
from expt.nn.mlp import SharedMLP, dense_head
from expt.nn.points import Points
from expt.nn.sparse import InverseConv3d, SpconvLinear, StridedConv3d, SubmanifoldConv3d, Voxels, voxelise

__all__ = [
    "EdgeConvolution",
    "FeaturePropagation",
    "GlobalPooling",
    "InverseConv3d",
    "InvertedResidual",
    "Points",
    "SetAbstraction",
    "SharedMLP",
    "SpconvLinear",
    "StridedConv3d",
    "SubmanifoldConv3d",
    "Voxels",
    "dense_head",
    "voxelise",
]
