"""A folder of point clouds or meshes, with a folder for each class, or of HDF5 files."""

import dataclasses
import functools
import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne, check_value
from expt.data.files import SPLIT_NAMES
from expt.data.folds import FoldCount, Folds
from expt.data.samples import pack_clouds
from expt.datasets.arrays import PointCount
from expt.datasets.features import USUAL, Features, Scales, unused_remarks
from expt.datasets.folders.classes import check_labels, classification_splits
from expt.datasets.folders.listing import Listing, Place, places_of, suffix_of
from expt.datasets.folders.store import Contents, Store, one_of_each_kind, stored
from expt.datasets.sample_readers import PREPROCESSING, Axis, CloudReader, Normalisation
from expt.datasets.scale import CloudSplits
from expt.datasets.splitting import Splitter
from expt.errors import ConfigError, DataError
from expt.formats.arrays import HDF5_SUFFIXES, from_array, read_hdf5
from expt.formats.columns import Columns
from expt.formats.fields import labels as as_labels, to_shape
from expt.formats.limits import check_size
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)


def _read(reader: CloudReader, tree: FileTree, name: str) -> Contents:
    shape = reader.shape(tree, name)
    remarks = [*reader.remarks(shape), *unused_remarks(shape, reader.features, uses_label=False)]
    return Contents([reader.sample(shape)], remarks=remarks)


def _read_many(reader: CloudReader, names: Sequence[str] | None, tree: FileTree, name: str) -> Contents:
    data, values, normals = read_hdf5(tree.read(name))
    check_labels(labels := as_labels(values), names)
    check_size(12 * len(data) * (reader.num_points or data.shape[1]), f"its {len(data):,} clouds would take")
    samples, remarks = [], list[str]()
    for number, cloud in enumerate(data):
        try:
            arrays = {} if normals is None else {"normal": functools.partial(np.asarray, normals[number])}
            shape = to_shape(dataclasses.replace(from_array(cloud), arrays=arrays), reader.columns, reader.named)
            samples.append(reader.sample(shape))
            remarks += [*reader.remarks(shape), *unused_remarks(shape, reader.features, uses_label=False)]
        except DataError as error:
            raise DataError(f"cloud {number + 1}: {error}") from error
    return Contents(samples, labels.tolist(), one_of_each_kind(remarks))


def _hdf5_places(listing: Listing, is_chosen: bool) -> dict[str, Place]:
    """Take each file's split from a word in its name, or else from its folder."""
    places, editions = {}, {}
    for name, place in places_of(listing.files).items():
        words = re.findall(r"[a-z]+", PurePosixPath(name).stem.lower())
        places[name] = Place(next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), place.split), None)
        editions[place.class_name, *(word for word in words if word not in SPLIT_NAMES)] = name
    if len(editions) > 1 and not is_chosen:
        first, second, *_ = editions.values()
        raise DataError(
            f"{listing.tree.path} holds {first} and {second}, which may be two versions of the same clouds. "
            f"Choose the files with data.pattern, such as 'data.pattern=\"*{PurePosixPath(first).name[-12:]}\"', "
            "or all of them with 'data.pattern=\"*.*\"'."
        )
    return places


def settings_of(reader: CloudReader, store: Store) -> dict[str, Any]:
    features: dict[str, Any] = {"features": [*(name for name in USUAL if name in store.fields), *reader.named]}
    return features if store.scales is None else features | {"feature_scales": list(map(list, store.scales))}


def describe(listing: Listing, reader: CloudReader, store: Store) -> str:
    features = " and ".join(f"{name}s" if name in USUAL else name for name in settings_of(reader, store)["features"])
    return f"clouds{f' with {features}' if features else ''} from {listing.tree.path}"


@records_arguments
class CloudFolder(CloudSplits):
    """Your own point clouds or meshes, with a folder for each class. This is `data=cloud_folder`.

    A sample is a dict with `pos` (points, 3), the class number `y`, and any of the features `normal`, `colour` and `x`.

    Args:
        path: A folder or a zip archive, laid out as `CLASS/`, `CLASS/SPLIT/` or `SPLIT/CLASS/`. It may instead hold
            HDF5 files with `data` and `label`.
        num_points: How many points are taken from each cloud or mesh. None keeps all, in batches with `offsets`.
        features: The fields that the model gets beside the coordinates, such as `["colour", "intensity"]`. `auto` takes
            those of `normal` and `colour` that every file has.
        normalise: `sphere` centres each cloud and scales it to the unit sphere. `centre` only centres it, and keeps the
            units.
        up: The files' vertical axis, which is turned to z.
        columns: The names of the columns of tables without a header, such as `[x, y, z, r, g, b, _, label]`, where `_`
            skips one. `{label: NAME}` takes the labels from another field.
        val_fraction: The share of the training files that is held out for validation, if there is no `val` folder.
        test_fraction: The share of the files that is set aside for testing, if there are no split folders at all.
        class_names: The classes, in order. None finds them in the data.
        pattern: Use only the files whose path within `path` matches this glob.
        skip_bad_files: Whether to leave out the files that cannot be read, in place of failing.
        balanced: Whether to draw training samples so that each class weighs the same.
        feature_scales: A pair of mean and deviation for each feature column other than normals and colours. `auto`
            takes those of the training split.
        labelled: False takes files without classes, for pretraining. Folders then name only the splits, and samples
            have no `y`.
        folds: For cross-validation, the number of folds that the training and validation samples are dealt into.
        fold: The fold that is held out for validation, counted from 0. It goes together with `folds`.
        group_by: Keeps related files in one fold. `prefix` groups them by the name up to its first underscore, `folder`
            by their folder, and a regular expression by what it finds in the path.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = CloudReader
    preprocessing_arguments = PREPROCESSING
    draws_splits = True
    location_argument = "path"

    def __init__(
        self,
        path: str,
        num_points: PointCount | None = 1024,
        features: Features = "auto",
        normalise: Normalisation = "sphere",
        up: Axis = "z",
        columns: Columns | None = None,
        val_fraction: FractionBelowOne = 0.1,
        test_fraction: FractionBelowOne = 0.1,
        class_names: Sequence[str] | None = None,
        pattern: str = "*",
        skip_bad_files: bool = False,
        balanced: bool = False,
        feature_scales: Scales = "auto",
        labelled: bool = True,
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        reader = CloudReader(num_points, features, normalise, up, columns)
        splitter = Splitter(val_fraction, test_fraction, Folds(folds, fold, group_by))
        listing = Listing(path, (*reader.suffixes, *HDF5_SUFFIXES), pattern)
        check_value("feature_scales", feature_scales, Scales)
        listing.leave_out_exports()
        if many := [name for name in listing.files if suffix_of(name) in HDF5_SUFFIXES]:
            if not labelled:
                raise ConfigError("HDF5 files hold their labels, which a task need not use. Drop data.labelled.")
            if others := sorted(set(listing.files) - set(many)):
                log.warning("Left out %d file(s) beside the HDF5 files, such as %s", len(others), others[0])
            listing.files, class_names = many, class_names or listing.listed_classes()
            places = _hdf5_places(listing, pattern != "*")
            settings = reader, class_names
            store = stored(listing, functools.partial(_read_many, *settings), settings, skip_bad_files)
        else:
            places = listing.keep_files_in_classes(labelled)
            store = stored(listing, functools.partial(_read, reader), reader, skip_bad_files)
        arguments = classification_splits(listing, store, places, class_names, splitter, balanced)
        store.standardise(feature_scales, arguments["train"].rows)
        super().__init__(
            **arguments,
            collate=default_collate if num_points else pack_clouds,
            description=describe(listing, reader, store),
        )
        self.settings = settings_of(reader, store)
