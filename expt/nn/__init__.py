"""The layers that the built-in point networks are made of. Each takes dense batches and packed ones."""

from expt.nn.edges import EdgeConvolution
from expt.nn.hierarchy import FeaturePropagation, GlobalPooling, InvertedResidual, SetAbstraction
from expt.nn.mlp import SharedMLP, dense_head
from expt.nn.points import Points

__all__ = [
    "EdgeConvolution",
    "FeaturePropagation",
    "GlobalPooling",
    "InvertedResidual",
    "Points",
    "SetAbstraction",
    "SharedMLP",
    "dense_head",
]
