"""A folder of images, with a folder for each class."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.folders.classes import folder_splits
from expt.data.folders.listing import Listing
from expt.data.folders.store import Contents, prepared
from expt.data.folds import FoldCount, Folds
from expt.data.io.image import read_image
from expt.data.pixels import extent_of, fitting_range, remarks_on
from expt.data.sample_readers import Fit, ImageReader, ImageSize, PixelRange
from expt.data.splits import Splits
from expt.data.tree import FileTree

log = logging.getLogger(__name__)


def _read(reader: ImageReader, tree: FileTree, name: str) -> Contents:
    picture = read_image(tree.read(name))
    extent = extent_of(picture)
    if reader.pixel_range == "auto" and extent and not extent.fits_type:  # it is read again, once a range is chosen
        return Contents([{"pixels": np.zeros((reader.channels, reader.size, reader.size), np.uint8)}], extent=extent)
    return Contents([{"pixels": reader.pixels_of(picture)}], remarks=remarks_on(picture, reader.range), extent=extent)


@records_arguments
class ImageFolder(Splits):
    """Each image is made a square of `size` pixels, once.

    `pixel_range` has the values that are black and white in images of more than 8 bits. For None they are 0, and
    65,535 or for floats 1. `auto` takes the training images' lowest and highest where that would clip or flatten them.
    Unless `labelled`, folders name only the splits, and the samples have no `y`.
    """

    file_reader = ImageReader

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
        pixel_range: PixelRange = "auto",
        labelled: bool = True,
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        reader = ImageReader(size, channels, fit, pixel_range)
        listing = Listing(path, reader.suffixes, pattern)
        places = listing.keep_files_in_classes(labelled)
        splitting = places, class_names, (val_fraction, test_fraction), balanced, Folds(folds, fold, group_by)
        store = prepared(listing, functools.partial(_read, reader), reader, skip_bad_files)
        arguments = folder_splits(listing, store, *splitting)
        if pixel_range == "auto" and store.extents:
            training = [store.extents[file] for file in arguments["train"].files if file in store.extents]
            if found := fitting_range(training, list(store.extents.values())):
                log.info("In images of more than 8 bits, %g is black and %g white (data.pixel_range).", *found)
                reader = dataclasses.replace(reader, pixel_range=(found[0], found[1]))
                store = prepared(listing, functools.partial(_read, reader), reader, skip_bad_files)
                arguments = folder_splits(listing, store, *splitting)
        store.report(listing.tree)
        super().__init__(**arguments, description=f"images from {listing.tree.path}")
        self.settings = {"pixel_range": reader.range and list(reader.range)}
