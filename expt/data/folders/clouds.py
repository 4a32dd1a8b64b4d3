"""A folder of point clouds or meshes, with a folder for each class, or of HDF5 files."""

import dataclasses
import functools
import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from torch.utils.data import default_collate

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.arrays import PointCount
from expt.data.folders.classes import check_labels, classification_splits, folder_splits, numbered_classes
from expt.data.folders.listing import SPLIT_NAMES, Listing, places_of, suffix_of
from expt.data.folders.store import Contents, Store, stored
from expt.data.io import columns as column_readers
from expt.data.io.hdf5 import HDF5_SUFFIXES, read_hdf5
from expt.data.io.npy import shape_from_array
from expt.data.sample_readers import Axis, CloudReader, Features, Normalisation
from expt.data.samples import pack_clouds
from expt.data.splits import Splits
from expt.data.tree import FileTree
from expt.errors import DataError

log = logging.getLogger(__name__)


def _read(reader: CloudReader, tree: FileTree, name: str) -> Contents:
    reading = reader.parse(name, tree.read(name))
    return Contents([reading.sample], remark=reading.remark)


def _read_many(reader: CloudReader, names: Sequence[str] | None, tree: FileTree, name: str) -> Contents:
    data, values, normals = read_hdf5(tree.read(name))
    check_labels(labels := column_readers.labels(values), names)
    samples = []
    for number, cloud in enumerate(data):
        try:
            shape = column_readers.explain_columns(shape_from_array(cloud), reader.columns)
            if normals is not None:
                normal = column_readers.field_or_error("normal", np.asarray, normals[number])
                shape = dataclasses.replace(shape, fields={**shape.fields, "normal": normal})
            samples.append(reader.sample(shape))
        except DataError as error:
            raise DataError(f"cloud {number + 1}: {error}") from error
    return Contents(samples, labels.tolist())


def _hdf5_splits(listing: Listing, is_chosen: bool) -> dict[str, str | None]:
    """From a word in the file's name, or else from its folder."""
    splits, editions = {}, {}
    for name, place in places_of(listing.files).items():
        words = re.findall(r"[a-z]+", PurePosixPath(name).stem.lower())
        splits[name] = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), place.split)
        editions[place.class_name, *(word for word in words if word not in SPLIT_NAMES)] = name
    if len(editions) > 1 and not is_chosen:
        first, second, *_ = editions.values()
        raise DataError(
            f"{listing.tree.path} holds {first} and {second}, which may be two versions of the same clouds. "
            f"Choose the files with data.pattern, such as 'data.pattern=\"*{PurePosixPath(first).name[-12:]}\"', "
            "or all of them with 'data.pattern=\"*.*\"'."
        )
    return splits


def found_features(store: Store) -> list[str]:
    return [name for name in ("normal", "colour") if name in store.fields]


def describe(listing: Listing, store: Store) -> str:
    features = " and ".join(f"{name}s" for name in found_features(store))
    return f"clouds{f' with {features}' if features else ''} from {listing.tree.path}"


@records_arguments
class CloudFolder(Splits):
    """Clouds of `num_points` points; for None, of all their points, in batches with `offsets`."""

    def __init__(
        self,
        path: str,
        num_points: PointCount | None = 1024,
        features: Features = "auto",
        normalise: Normalisation = "sphere",
        up: Axis = "z",
        columns: Sequence[str] | None = None,
        val_fraction: FractionBelowOne = 0.1,
        test_fraction: FractionBelowOne = 0.1,
        class_names: Sequence[str] | None = None,
        pattern: str = "*",
        skip_bad_files: bool = False,
        balanced: bool = False,
    ) -> None:
        reader, fractions = CloudReader(num_points, features, normalise, up, columns), (val_fraction, test_fraction)
        listing = Listing(path, (*reader.suffixes, *HDF5_SUFFIXES), pattern)
        if many := [name for name in listing.files if suffix_of(name) in HDF5_SUFFIXES]:
            if others := sorted(set(listing.files) - set(many)):
                log.warning("Left out %d file(s) beside the HDF5 files, such as %s", len(others), others[0])
            listing.files, names = many, class_names or listing.listed_classes()
            splits = _hdf5_splits(listing, pattern != "*")
            store = stored(listing, functools.partial(_read_many, reader, names), (reader, names), skip_bad_files)
            classes = numbered_classes(store.labels, names)
            arguments = classification_splits(listing, store, splits, store.labels, classes, fractions, balanced)
        else:
            places = listing.keep_files_in_classes()
            store = stored(listing, functools.partial(_read, reader), reader, skip_bad_files)
            arguments = folder_splits(listing, store, places, class_names, fractions, balanced)
        super().__init__(
            **arguments,
            collate=default_collate if num_points else pack_clouds,
            description=describe(listing, store),
        )
        self.settings = {"features": found_features(store)}
