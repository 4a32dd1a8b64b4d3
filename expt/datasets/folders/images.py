"""A folder of images, with a folder for each class."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.folds import FoldCount, Folds
from expt.data.splits import Splits
from expt.datasets.folders.classes import classification_splits
from expt.datasets.folders.listing import Listing
from expt.datasets.folders.store import Contents, prepared
from expt.datasets.pixels import extent_of, fitting_range, remarks_on
from expt.datasets.sample_readers import PREPROCESSING, Fit, ImageReader, ImageSize, PixelRange
from expt.datasets.splitting import Splitter
from expt.formats.image import read_image
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)


def _read(reader: ImageReader, tree: FileTree, name: str) -> Contents:
    picture = read_image(tree.read(name))
    extent = extent_of(picture)
    if reader.pixel_range == "auto" and extent and not extent.fits_type:  # it is read again, once a range is chosen
        return Contents([{"pixels": np.zeros((reader.channels, reader.size, reader.size), np.uint8)}], extent=extent)
    return Contents([{"pixels": reader.pixels_of(picture)}], remarks=remarks_on(picture, reader.range), extent=extent)


@records_arguments
class ImageFolder(Splits):
    """Your own images, with a folder for each class. This is `data=image_folder`.

    A sample is a dict with `x` (channels, size, size), from 0 to 1, and the class number `y`.

    Args:
        path: A folder or a zip archive, laid out as `CLASS/`, `CLASS/SPLIT/` or `SPLIT/CLASS/`.
        size: Each image is made a square of this many pixels, once, before any transform.
        channels: 3 for colour, or 1 for grey.
        fit: How an image becomes square. `crop` keeps its middle, `pad` adds black, and `stretch` distorts it.
        val_fraction: The share of the training files that is held out for validation, if there is no `val` folder.
        test_fraction: The share of the files that is set aside for testing, if there are no split folders at all.
        class_names: The classes, in order. None finds them in the data.
        pattern: Use only the files whose path within `path` matches this glob.
        skip_bad_files: Whether to leave out the files that cannot be read, in place of failing.
        balanced: Whether to draw training samples so that each class weighs the same.
        pixel_range: The two values that are black and white in images of more than 8 bits. For None they are 0, and
            65,535 or for floats 1. `auto` takes the training images' lowest and highest where that would clip or
            flatten them.
        labelled: False takes files without classes, for pretraining. Folders then name only the splits, and samples
            have no `y`.
        folds: For cross-validation, the number of folds that the training and validation samples are dealt into.
        fold: The fold that is held out for validation, counted from 0. It goes together with `folds`.
        group_by: Keeps related files in one fold. `prefix` groups them by the name up to its first underscore, `folder`
            by their folder, and a regular expression by what it finds in the path.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = ImageReader
    preprocessing_arguments = PREPROCESSING
    draws_splits = True
    location_argument = "path"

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
        splitter = Splitter(val_fraction, test_fraction, Folds(folds, fold, group_by))
        store = prepared(listing, functools.partial(_read, reader), reader, skip_bad_files)
        arguments = classification_splits(listing, store, places, class_names, splitter, balanced)
        if pixel_range == "auto" and store.extents:
            training = [store.extents[file] for file in arguments["train"].files if file in store.extents]
            if found := fitting_range(training, list(store.extents.values())):
                log.info("In images of more than 8 bits, %g is black and %g white (data.pixel_range).", *found)
                reader = dataclasses.replace(reader, pixel_range=(found[0], found[1]))
                store = prepared(listing, functools.partial(_read, reader), reader, skip_bad_files)
                arguments = classification_splits(listing, store, places, class_names, splitter, balanced)
        store.report(listing.tree)
        super().__init__(**arguments, description=f"images from {listing.tree.path}")
        self.settings = {"pixel_range": reader.range and list(reader.range)}
