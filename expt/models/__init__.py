"""Networks. Those for clouds take `pos` and optional `x` and `offsets`; those for images take `x`."""

from expt._base.compat import NUMBA_MATHS
from expt.models.pointnet import DGCNN, PointNet, PointNet2
from expt.models.pointnext import PointNeXt, PointNeXtSegmenter
from expt.models.ptv3 import PointTransformerV3
from expt.models.resnet import ResNet
from expt.models.spunet import SpUNet
from expt.models.terrainnet import TerrainNet
from expt.models.vit import ViT

# What the first step imports. A launcher does that once, before it forks its jobs.
IMPORT_AHEAD = NUMBA_MATHS, "expt.ops.cpu.mlp.pooled"

__all__ = [
    "DGCNN",
    "PointNeXt",
    "PointNeXtSegmenter",
    "PointNet",
    "PointNet2",
    "PointTransformerV3",
    "ResNet",
    "SpUNet",
    "TerrainNet",
    "ViT",
]
