"""Transforms of clouds, images and batches.

None changes its input. They draw from NumPy's global generator, which the engine seeds for each sample.
"""

from expt.transforms.airborne import (
    AddBanks,
    AddStrays,
    BlankFeatures,
    CropWindow,
    StretchPlan,
    ThinToDensity,
    WarpTerrain,
)
from expt.transforms.buildings import AddBuildings
from expt.transforms.colour import AutoContrast, HueSaturation, JitterColour, NormaliseColour, ShiftColour
from expt.transforms.elastic import ElasticDistortion
from expt.transforms.features import AddHeight, DropFeatures
from expt.transforms.geometric import (
    AlignAxes,
    AlignFloor,
    Centre,
    Flip,
    Jitter,
    Rotate,
    Scale,
    SwapAxes,
    Translate,
    UnitSphere,
)
from expt.transforms.grid import GridSample
from expt.transforms.images import CropImage, EraseImage, FlipImage, NormaliseImage, ResizeImage, ZoomImage
from expt.transforms.local_shape import AddLocalShape
from expt.transforms.mix3d import Mix3D
from expt.transforms.mixing import CutMix, Mixup
from expt.transforms.selection import (
    CropBox,
    CropCylinder,
    CropPoints,
    DropPoints,
    FarthestSubsample,
    RandomSubsample,
    Shuffle,
    VoxelSubsample,
)
from expt.transforms.wrappers import CoordFeatLabel, Sometimes

__all__ = [
    "AddBanks",
    "AddBuildings",
    "AddHeight",
    "AddLocalShape",
    "AddStrays",
    "AlignAxes",
    "AlignFloor",
    "AutoContrast",
    "BlankFeatures",
    "Centre",
    "CoordFeatLabel",
    "CropBox",
    "CropCylinder",
    "CropImage",
    "CropPoints",
    "CropWindow",
    "CutMix",
    "DropFeatures",
    "DropPoints",
    "ElasticDistortion",
    "EraseImage",
    "FarthestSubsample",
    "Flip",
    "FlipImage",
    "GridSample",
    "HueSaturation",
    "Jitter",
    "JitterColour",
    "Mix3D",
    "Mixup",
    "NormaliseColour",
    "NormaliseImage",
    "RandomSubsample",
    "ResizeImage",
    "Rotate",
    "Scale",
    "ShiftColour",
    "Shuffle",
    "Sometimes",
    "StretchPlan",
    "SwapAxes",
    "ThinToDensity",
    "Translate",
    "UnitSphere",
    "VoxelSubsample",
    "WarpTerrain",
    "ZoomImage",
]
