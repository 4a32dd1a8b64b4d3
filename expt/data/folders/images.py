"""A folder of images, with a folder for each class."""

import functools
from collections.abc import Sequence
from typing import Literal

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.folders.classes import folder_splits
from expt.data.folders.listing import Listing
from expt.data.folders.store import Contents, stored
from expt.data.sample_readers import Fit, ImageReader, ImageSize
from expt.data.splits import Splits
from expt.data.tree import FileTree


def _read(reader: ImageReader, tree: FileTree, name: str) -> Contents:
    return Contents([{"pixels": reader.pixels(tree.read(name))}])


@records_arguments
class ImageFolder(Splits):
    """Each image is made a square of `size` pixels, once."""

    def __init__(
        self,
        path: str,
        size: ImageSize = 224,
        channels: Literal[1, 3] = 3,
        fit: Fit = "crop",
        val_fraction: FractionBelowOne = 0.1,
        test_fraction: FractionBelowOne = 0.1,
        class_names: Sequence[str] | None = None,
        pattern: str = "*",
        skip_bad_files: bool = False,
        balanced: bool = False,
    ) -> None:
        reader = ImageReader(size, channels, fit)
        listing = Listing(path, reader.suffixes, pattern)
        places = listing.keep_files_in_classes()
        store = stored(listing, functools.partial(_read, reader), reader, skip_bad_files)
        super().__init__(
            **folder_splits(listing, store, places, class_names, (val_fraction, test_fraction), balanced),
            description=f"images from {listing.tree.path}",
        )
