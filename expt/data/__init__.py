"""Data sets, and the readers behind them."""

from typing import TYPE_CHECKING

from expt._base.lazy import lazy_exports

if TYPE_CHECKING:
    from expt.data.fashion_mnist import FashionMNIST
    from expt.data.folders.clouds import CloudFolder
    from expt.data.folders.images import ImageFolder
    from expt.data.folders.parts import Parts
    from expt.data.modelnet.splits import ModelNet
    from expt.data.packing import pack_clouds
    from expt.data.sample_readers import sample_reader
    from expt.data.shapes import GeneratedShapes
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "fashion_mnist": ["FashionMNIST"],
            "folders.clouds": ["CloudFolder"],
            "folders.images": ["ImageFolder"],
            "folders.parts": ["Parts"],
            "modelnet.splits": ["ModelNet"],
            "packing": ["pack_clouds"],
            "sample_readers": ["sample_reader"],
            "shapes": ["GeneratedShapes"],
        },
    )

__all__ = [
    "CloudFolder",
    "FashionMNIST",
    "GeneratedShapes",
    "ImageFolder",
    "ModelNet",
    "Parts",
    "pack_clouds",
    "sample_reader",
]
