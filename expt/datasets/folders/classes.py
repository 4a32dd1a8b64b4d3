"""Folders of clouds, meshes or images with a class for each sample, and the names of classes."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import WeightedRandomSampler, default_collate

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne, check_value
from expt.data.files import SPLIT_NAMES
from expt.data.samples import pack_clouds
from expt.data.splits import FoldCount, Folds, Splits
from expt.datasets.features import USUAL, Features, Scales, unused_remarks
from expt.datasets.folders.store import (
    Contents,
    Listing,
    Place,
    Store,
    check_splits,
    one_of_each_kind,
    places_of,
    prepared,
    stored,
    suffix_of,
)
from expt.datasets.sample_readers import (
    PREPROCESSING,
    Axis,
    CloudReader,
    Fit,
    ImageReader,
    ImageSize,
    Normalisation,
    PixelRange,
)
from expt.datasets.scale import CloudSplits
from expt.datasets.splitting import PointCount, Splitter, from_bytes
from expt.errors import ConfigError, DataError
from expt.formats.arrays import HDF5_SUFFIXES, from_array, read_hdf5
from expt.formats.fields import Columns, labels as as_labels, to_shape
from expt.formats.image import extent_of, fitting_range, read_image, remarks_on
from expt.formats.limits import MOST_CLASSES, check_size
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
log = logging.getLogger(__name__)


class Samples(Protocol):
    """A Store, or anything else that gives samples by their row."""

    @property
    def files(self) -> Sequence[str]: ...

    def __getitem__(self, row: int, /) -> dict[str, Any]: ...


class StoredSamples:
    """Some rows of a store. `labels` has one for each of the store's samples, unless their points have."""

    def __init__(self, store: Samples, rows: NDArray[np.intp], labels: NDArray[np.int64] | None = None) -> None:
        self._store, self.rows, self._labels = store, rows, labels

    @property
    def files(self) -> list[str]:
        """The file of each sample, within data.path."""
        return [self._store.files[row] for row in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        sample = self._store[row]
        if "pixels" in sample:
            sample["x"] = from_bytes(sample.pop("pixels"))
        return sample if self._labels is None else sample | {"y": int(self._labels[row])}


def check_labels(labels: NDArray[np.int64], names: Sequence[str] | None, remedy: str = "") -> None:
    limit = MOST_CLASSES if names is None else len(names)
    if len(outside := labels[(labels < 0) | (labels >= limit)]):
        source = "" if names is None else ", the classes that are named"
        raise DataError(f"it has the label {outside[0]}, which is outside 0 to {limit - 1}{source}{remedy}")


def numbered_classes(labels: NDArray[np.int64], names: Sequence[str] | None) -> list[str]:
    """Name the classes of labels that are class numbers. Without names, the highest says how many there are."""
    return list(names or map(str, range(labels.max() + 1)))


def _labels_by_name(names: Sequence[str], class_names: Sequence[str] | None) -> tuple[NDArray[np.int64], list[str]]:
    classes = sorted(set(names)) if class_names is None else list(class_names)
    if unknown := sorted(set(names) - set(classes)):
        raise DataError(f"There is a class folder {unknown[0]!r}, which is not among the classes {', '.join(classes)}.")
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in names], np.int64), classes


def balanced_sampler(labels: Iterable[NDArray[np.int64]]) -> WeightedRandomSampler:
    """Draw with replacement, so that each class weighs the same. `labels` has an array for each sample.

    A sample's weight is its share of each class's labels, summed over the classes.
    """
    found = [np.unique(each, return_counts=True) for each in labels]
    classes, counts = (np.concatenate(column) for column in zip(*found, strict=True))
    samples = np.repeat(np.arange(len(found)), [len(own) for own, _ in found])
    weights = np.bincount(samples, counts / np.bincount(classes, counts)[classes], len(found))
    return WeightedRandomSampler(weights.tolist(), len(found))


def _labelled_splits(
    listing: Listing,
    store: Store,
    places: Mapping[str, Place],
    class_names: Sequence[str] | None,
    splitter: Splitter,
    balanced: bool,
) -> dict[str, Any]:
    """Make the arguments of Splits. A sample's class is what its file says, or else its folder. It may have none."""
    files = store.files
    check_splits(listing.tree, {file: places[file].split for file in files})
    splits, folders = [places[file].split for file in files], [places[file].class_name for file in files]
    if len(store.labels):
        labels, classes = store.labels, numbered_classes(store.labels, class_names)
    elif any(folders):
        labels, classes = _labels_by_name(list(filter(None, folders)), class_names)
    elif class_names or balanced:
        raise ConfigError("Data without labels has no classes. Drop data.class_names and data.balanced.")
    else:
        rows = splitter.rows(splits, files=files)
        datasets = {split: StoredSamples(store, members) for split, members in rows.items()}
        return datasets | {"fingerprint": store.fingerprint(*rows.values())}
    rows = splitter.rows(splits, labels, files)
    if untrained := [classes[label] for label in np.setdiff1d(labels, labels[rows["train"]])]:
        log.warning("These classes have no training sample; is one spelled in two ways? %s", ", ".join(untrained))
    return {
        **{split: StoredSamples(store, members, labels) for split, members in rows.items()},
        "class_names": classes,
        "sampler": balanced_sampler(labels[rows["train"], None]) if balanced else None,
        "fingerprint": store.fingerprint(labels, *rows.values()),
    }


def _read_cloud(reader: CloudReader, tree: FileTree, name: str) -> Contents:
    shape = reader.shape(tree, name)
    remarks = [*reader.remarks(shape), *unused_remarks(shape, reader.features, uses_label=False)]
    return Contents([reader.sample(shape)], remarks=remarks)


def _read_hdf5(reader: CloudReader, names: Sequence[str] | None, tree: FileTree, name: str) -> Contents:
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
            store = stored(listing, functools.partial(_read_hdf5, *settings), settings, skip_bad_files)
        else:
            places = listing.keep_files_in_classes(labelled)
            store = stored(listing, functools.partial(_read_cloud, reader), reader, skip_bad_files)
        arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        store.standardise(feature_scales, arguments["train"].rows)
        super().__init__(
            **arguments,
            collate=default_collate if num_points else pack_clouds,
            description=describe(listing, reader, store),
        )
        self.settings = settings_of(reader, store)


def _read_image(reader: ImageReader, tree: FileTree, name: str) -> Contents:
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
        store = prepared(listing, functools.partial(_read_image, reader), reader, skip_bad_files)
        arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        if pixel_range == "auto" and store.extents:
            training = [store.extents[file] for file in arguments["train"].files if file in store.extents]
            if found := fitting_range(training, list(store.extents.values())):
                log.info("In images of more than 8 bits, %g is black and %g white (data.pixel_range).", *found)
                reader = dataclasses.replace(reader, pixel_range=(found[0], found[1]))
                store = prepared(listing, functools.partial(_read_image, reader), reader, skip_bad_files)
                arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        store.report(listing.tree)
        super().__init__(**arguments, description=f"images from {listing.tree.path}")
        self.settings = {"pixel_range": reader.range and list(reader.range)}
