"""A user's folder as a data set: clouds or images with a class each, or clouds with a label for each point."""

import copy
import dataclasses
import functools
import logging
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import default_collate

from expt._base.validation import FractionBelowOne, check_value
from expt.accepting import refuse
from expt.data.files import SPLIT_NAMES
from expt.data.folds import FoldCount, Folds, Rows
from expt.data.samples import pack_clouds
from expt.data.splits import Splits
from expt.datasets.arguments import Axis, Features, Normalisation, PointCount, Scales, built_in
from expt.datasets.features import USUAL, gap_remarks, unused_remarks
from expt.datasets.labels import (
    LABEL_SUFFIX,
    Classes,
    ClassNames,
    LabelMap,
    as_names,
    balanced_sampler,
    check_labels,
    label_file,
    numbered_classes,
    numbers_of_names,
    void_label,
)
from expt.datasets.sample_readers import CloudReader, Fit, ImageReader, ImageSize, PartsReader, PixelRange
from expt.datasets.scale import CloudSplits, points_by_class
from expt.datasets.splitting import Splitter
from expt.datasets.store import Contents, Listing, Place, Samples, Store, StoredSamples, one_of_each_kind, suffix_of
from expt.errors import ConfigError, DataError, amended
from expt.formats import EXPORT_SUFFIXES, LAS_SUFFIXES
from expt.formats.arrays import HDF5_SUFFIXES, POINTS_FILE, from_array, read_hdf5
from expt.formats.fields import NO_LABEL, Columns, how_to_name, labels as as_labels, override, to_shape
from expt.formats.geometry import NamedLabels, Shape, is_name
from expt.formats.image import extent_of, fitting_range, read_image, remarks_on
from expt.formats.limits import check_size
from expt.formats.ply import COLOURS_ARE_LABELS, LABEL_MESH, SCAN_MESH
from expt.formats.text import read_labels
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
# What cameras and scanners write, and expt does not read. A .tsv file may be a table of anything.
_OTHER_IMAGES = (".heic", ".heif", ".avif", ".jfif", ".jpe", ".jp2", ".jxl", ".dcm", ".dng")
_OTHER_CLOUDS = {".e57", ".ptx", ".glb", ".gltf", ".fbx", ".dae", ".vtk", *EXPORT_SUFFIXES} - {".tsv"}
_MOST_USUAL_CLASSES = 64  # in one cloud


def _labels_by_name(names: Sequence[str], class_names: Sequence[str] | None) -> tuple[NDArray[np.int64], list[str]]:
    classes = sorted(set(names)) if class_names is None else list(class_names)
    if unknown := sorted(set(names) - set(classes)):
        raise DataError(f"There is a class folder {unknown[0]!r}, which is not among the classes {', '.join(classes)}.")
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in names], np.int64), classes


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
    listing.check_splits({file: places[file].split for file in files})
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
    return {
        **{split: StoredSamples(store, members, {"y": labels.tolist()}) for split, members in rows.items()},
        "class_names": classes,
        "sampler": balanced_sampler(labels[rows["train"], None]) if balanced else None,
        "fingerprint": store.fingerprint(labels, *rows.values()),
    }


def _untrained_classes(data: Splits, store: Store, places: Mapping[str, Place]) -> dict[str, str]:
    """Object to training if only held-out folders have a class."""
    folders = [places[file].class_name for file in store.files]
    classes = [data.class_names[label] for label in store.labels] if len(store.labels) else folders
    trained = {name for name, file in zip(classes, store.files, strict=True) if places[file].split in (None, "train")}
    if not (untrained := sorted(filter(None, set(classes) - trained))):
        return {}
    return {
        "untrained_class": f"These classes have held-out samples but no training sample, so they would only be scored "
        f"as errors: {', '.join(untrained[:20])}. If one is spelled in two ways, rename its folder."
    }


def _remarks(reader: CloudReader, shape: Shape, uses_label: bool = False) -> list[str]:
    gaps = gap_remarks(shape, ["label"] if uses_label else [])
    return [*reader.remarks(shape), *gaps, *unused_remarks(shape, reader.features, uses_label)]


def _read_cloud(reader: CloudReader, tree: FileTree, name: str) -> Contents:
    shape = reader.shape(tree, name)
    return Contents([reader.sample(shape)], remarks=_remarks(reader, shape))


def _read_hdf5(reader: CloudReader, names: Sequence[str] | None, tree: FileTree, name: str) -> Contents:
    data, values, normals = read_hdf5(tree.read(name))
    check_labels(labels := as_labels(values), names)
    check_size(12 * len(data) * (reader.num_points or data.shape[1]), f"its {len(data):,} clouds would take")
    samples, remarks = [], list[str]()
    for number, cloud in enumerate(data):
        with amended(f"cloud {number + 1}: "):
            arrays = {} if normals is None else {"normal": functools.partial(np.asarray, normals[number])}
            shape = to_shape(dataclasses.replace(from_array(cloud), arrays=arrays), reader.columns, reader.named)
            samples.append(reader.sample(shape))
            remarks += _remarks(reader, shape)
    return Contents(samples, labels.tolist(), one_of_each_kind(remarks))


def _hdf5_places(listing: Listing, is_chosen: bool) -> dict[str, Place]:
    """Take each file's split from a word in its name, or else from its folder."""
    places, editions = {}, {}
    for name, place in listing.places().items():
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


def _describe(listing: Listing, reader: CloudReader, store: Store) -> str:
    features = " and ".join(f"{name}s" if name in USUAL else name for name in store.features(reader.named))
    return f"clouds{f' with {features}' if features else ''} from {listing.tree.path}"


@built_in
class CloudFolder(CloudSplits):
    """Your own point clouds or meshes, with a folder for each class. This is `data=cloud_folder`.

    A sample is a dict with `pos` (points, 3), the class number `y`, and any of the features `normal`, `colour` and `x`.

    Args:
        path: A folder or a zip archive, laid out as `CLASS/`, `CLASS/SPLIT/` or `SPLIT/CLASS/`. It may instead hold
            HDF5 files with `data` and `label`.
        num_points: How many points are taken from each cloud or mesh. None keeps all, in batches with `offsets`.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = CloudReader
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
        class_names: ClassNames | None = None,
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
        listing.leave_out_exports()
        listing.refuse_left_out(_OTHER_CLOUDS)
        class_names = as_names(class_names)
        if many := [name for name in listing.files if suffix_of(name) in HDF5_SUFFIXES]:
            if not labelled:
                raise ConfigError("HDF5 files hold their labels, which a task need not use. Drop data.labelled.")
            if others := sorted(set(listing.files) - set(many)):
                log.warning("Left out %d file(s) beside the HDF5 files, such as %s", len(others), others[0])
            listing.files, class_names = many, class_names or listing.listed_classes()
            places = _hdf5_places(listing, pattern != "*")
            store = listing.stored(_read_hdf5, [reader, class_names], skip_bad_files)
        else:
            places = listing.keep_files_in_classes(labelled)
            store = listing.stored(_read_cloud, [reader], skip_bad_files)
        arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        store.standardise(feature_scales, arguments["train"].rows)
        collate = default_collate if num_points else pack_clouds
        super().__init__(**arguments, collate=collate, description=_describe(listing, reader, store))
        self.folder = listing.tree.path
        self.settings, self.untrainable = store.settings(reader.named), listing.title_error(store.labels)
        self.objections = _untrained_classes(self, store, places)


def _read_image(reader: ImageReader, tree: FileTree, name: str) -> Contents:
    picture = read_image(tree.read(name))
    extent = extent_of(picture)
    if reader.pixel_range == "auto" and extent and not extent.fits_type:  # it is read again, once a range is chosen
        return Contents([{"pixels": np.zeros((reader.channels, reader.size, reader.size), np.uint8)}], extent=extent)
    return Contents([{"pixels": reader.pixels_of(picture)}], remarks=remarks_on(picture, reader.range), extent=extent)


@built_in
class ImageFolder(Splits):
    """Your own images, with a folder for each class. This is `data=image_folder`.

    A sample is a dict with `x` (channels, size, size), from 0 to 1, and the class number `y`.

    Args:
        path: A folder or a zip archive, laid out as `CLASS/`, `CLASS/SPLIT/` or `SPLIT/CLASS/`.
        size: Each image is made a square of this many pixels, once, before any transform.
        channels: 3 for colour, or 1 for grey.
        fit: How an image becomes square. `crop` keeps its middle, `pad` adds black, and `stretch` distorts it.
        pixel_range: The two values that are black and white in images of more than 8 bits. For None they are 0, and
            65,535 or for floats 1. `auto` takes the training images' lowest and highest where that would clip or
            flatten them.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = ImageReader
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
        class_names: ClassNames | None = None,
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
        places, class_names = listing.keep_files_in_classes(labelled), as_names(class_names)
        listing.refuse_left_out(_OTHER_IMAGES)
        splitter = Splitter(val_fraction, test_fraction, Folds(folds, fold, group_by))
        store = listing.prepared(_read_image, [reader], skip_bad_files)
        arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        if pixel_range == "auto" and store.extents:
            training = [store.extents[file] for file in arguments["train"].files if file in store.extents]
            if found := fitting_range(training, list(store.extents.values())):
                log.info("In images of more than 8 bits, %g is black and %g white (data.pixel_range).", *found)
                reader = dataclasses.replace(reader, pixel_range=(found[0], found[1]))
                store = listing.prepared(_read_image, [reader], skip_bad_files)
                arguments = _labelled_splits(listing, store, places, class_names, splitter, balanced)
        store.report(listing.tree)
        super().__init__(**arguments, description=f"images from {listing.tree.path}")
        self.folder = listing.tree.path
        self.settings = {"pixel_range": reader.range and list(reader.range)}
        self.objections = _untrained_classes(self, store, places)


def _words_of(error: NamedLabels, names: Sequence[str] | None) -> NDArray[np.str_]:
    """The labels as names. Words among numbers are spoiled numbers, unless all are the `names` of classes."""
    distinct = set(np.unique(error.words).tolist()) - {""}
    if 2 * sum(map(is_name, distinct)) <= len(distinct) and not distinct <= set(names or ()):
        raise error
    return error.words


def _labels_from(tree: FileTree, file: str, shape: Shape, names: Sequence[str] | None) -> NDArray[Any]:
    labels: NDArray[Any]
    with amended(f"{PurePosixPath(file).name}: "):
        try:
            labels = read_labels(tree.read(file))
        except NamedLabels as error:
            labels = _words_of(error, names)
            has_title = len(labels) == 1 + len(shape.vertices if shape.kept is None else shape.kept)
            labels = labels[int(has_title) :]
    if shape.kept is not None and len(labels) == len(shape.kept):
        return labels[shape.kept]
    if len(labels) != len(shape.vertices):
        raise DataError(f"it has {len(shape.vertices)} points, but {PurePosixPath(file).name} has {len(labels)} labels")
    return labels


def _if_no_label(shape: Shape, name: str) -> str:
    """Give the end of a message about labels, if only its place made a column the label."""
    if not (shape.label_name or "").startswith("column "):
        return ""
    columns = override("columns", [*shape.columns[:-1], "intensity"])
    file = PurePosixPath(name).stem + LABEL_SUFFIX
    return f"; if {shape.label_name} is no label, add {columns} and put {file} beside it"


def _written_labels(tree: FileTree, name: str, shape: Shape, names: Sequence[str] | None) -> NDArray[Any]:
    """Read the label of each point as the file has it, a number or a name."""
    if file := label_file(tree, name):
        return _labels_from(tree, file, shape, names)
    with amended("", _if_no_label(shape, name)):
        try:
            labels = shape.labels()
        except NamedLabels as error:
            return _words_of(error, names)
    if labels is None:
        path = PurePosixPath(name)
        file = "segment.npy" if path.name == POINTS_FILE else path.stem + LABEL_SUFFIX
        raise DataError(f"it has no labels, and no {file} lies beside it: {how_to_name(shape, 'label')}")
    return labels


def point_labels(tree: FileTree, name: str, shape: Shape, names: Sequence[str] | None = None) -> NDArray[np.int64]:
    """Read the label of each point, with NO_LABEL for one that is missing. A name becomes its place in `names`."""
    labels = _written_labels(tree, name, shape, names)
    if labels.dtype.kind == "U" and not names:
        raise DataError(f"its labels are names, such as {max(labels[:1000].tolist())!r}; list them in a classes.txt")
    return numbers_of_names(labels, names or ()) if labels.dtype.kind == "U" else labels


def _read_parts(
    reader: PartsReader, names: Sequence[str] | None, ignored: int, codes: LabelMap | None, tree: FileTree, name: str
) -> Contents:
    shape, file = reader.shape(tree, name), label_file(tree, name)
    if name.endswith(LABEL_MESH):
        shape = shape.with_field("colour", DataError(COLOURS_ARE_LABELS))
    if name.endswith(SCAN_MESH) and not (file or "label" in shape.fields):
        raise DataError("it is a mesh of ScanNet, whose labels are in another file; use data=scannet")
    labels = _written_labels(tree, name, shape, names)
    if labels.dtype.kind == "U":
        if not names:
            return Contents([], label_names=list(filter(None, np.unique(labels).tolist())))
        labels, codes = numbers_of_names(labels, names), None
    labels = Classes(codes).numbers(labels, ignored) if codes else np.where(labels == NO_LABEL, ignored, labels)
    distinct, doubt = np.setdiff1d(labels, [ignored]), "" if file else _if_no_label(shape, name)
    check_labels(distinct, names, f"; if it marks points without a label, set task.ignore_index to it{doubt}")
    if doubt and not names and len(distinct) > _MOST_USUAL_CLASSES:
        raise DataError(
            f"its last column has no name, and {len(distinct)} values, which is many for labels; if they are labels, "
            f"add {override('columns', shape.columns)}{doubt}"
        )
    return Contents([reader.sample(shape) | {"y": labels}], distinct.tolist(), _remarks(reader, shape, not file))


def _refuse_merged_parts(store: Store, tree: FileTree, are_named: bool) -> None:
    """Refuse ShapeNet's layout with several categories, each of which numbers its own parts."""
    labels: dict[str, set[int]] = {}
    for row, path in enumerate(map(PurePosixPath, store.files)):
        folders = [part for part in path.parts[:-1] if part.lower() not in SPLIT_NAMES]
        synset = next((part for part in folders if re.fullmatch(r"0\d{7}", part)), None)
        if category := synset or (folders[-2] if folders[1:][-1:] == ["points"] and not are_named else None):
            labels.setdefault(category, set()).update(np.unique(store.field("y", row)).tolist())
    counted = set(store.labels.tolist())
    counts = Counter(label for each in labels.values() for label in each & counted)
    if shared := sorted(label for label, count in counts.items() if count > 1):
        one = shlex.quote(f'data.pattern="*{min(labels)}/*"')
        refuse(
            "merged_parts",
            f"{tree.path} has {len(labels)} categories, and the label {shared[0]} is in several. ShapeNet numbers the "
            "parts of each category anew, but here one number is one class in all of them. Use data=shapenet_part, or "
            f"train on one category with {one}",
        )


class _ScoredOnEveryPoint(StoredSamples):
    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        return sample | {"inverse": np.arange(len(sample["y"])), "original_y": sample["y"].copy()}


class LabelledClouds(CloudSplits):
    """Clouds with a label for each point, of which the held-out ones are scored on every point.

    `rows` are those of each split among `samples`, and `whole` is as for StoredSamples. `arguments` go to Splits.
    """

    location_argument = "path"

    def __init__(
        self, samples: Samples, rows: Mapping[str, Rows], whole: Mapping[str, Any] | None = None, **arguments: Any
    ) -> None:
        scored = {split: _ScoredOnEveryPoint(samples, members, whole) for split, members in rows.items()}
        train = StoredSamples(samples, rows["train"], whole)
        super().__init__(train, scored.get("val"), scored.get("test"), collate=pack_clouds, **arguments)
        self._scored_train = scored["train"]

    def as_scored(self) -> Splits:
        scored = copy.copy(self)
        scored.datasets = self.datasets | {"train": self._scored_train}
        return scored


@built_in
class Parts(LabelledClouds):
    """Your own clouds with a label for each point. This is `data=parts` and `data=scenes`.

    A sample is a whole cloud: a dict with `pos` (points, 3), `y` (points,) and any features. Batches have `offsets`.
    Validation and test score every original point, whatever the transforms drop.

    Args:
        path: A folder or a zip archive of clouds, with or without `train`, `val` and `test` folders.
        label_map: For each class's name, the labels that stand for it in the files, such as `{floor: [1], furniture:
            [5, 7]}`. Other labels are ignored. With None, a label is its own class number.

    Raises:
        ConfigError: Both `label_map` and `class_names` are given.
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = PartsReader
    draws_splits = True

    def __init__(
        self,
        path: str,
        features: Features = "auto",
        normalise: Normalisation = "sphere",
        up: Axis = "z",
        columns: Columns | None = None,
        ignore_index: int = -1,
        val_fraction: FractionBelowOne = 0.1,
        test_fraction: FractionBelowOne = 0.1,
        class_names: ClassNames | None = None,
        pattern: str = "*",
        skip_bad_files: bool = False,
        balanced: bool = False,
        feature_scales: Scales = "auto",
        label_map: LabelMap | None = None,
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        check_value("label_map", label_map, LabelMap | None)
        if label_map is not None:
            if class_names is not None:
                raise ConfigError("data.label_map names the classes already. Remove data.class_names.")
            class_names = Classes(label_map).leaving_free(ignore_index).names
        reader = PartsReader(None, features, normalise, up, columns)
        listing = Listing(path, reader.suffixes, pattern, companions=[LABEL_SUFFIX])
        listing.leave_out_exports()
        listing.refuse_left_out(_OTHER_CLOUDS)
        names, places = as_names(class_names) or listing.listed_classes(), listing.places()
        store = listing.prepared(_read_parts, [reader, names, ignore_index, label_map], skip_bad_files)
        if store.label_names:
            if len(store.labels):
                raise DataError(
                    f"In {listing.tree.path}, the labels of {store.files[0]} are numbers, and those of others names "
                    f"such as {store.label_names[0]!r}. List the names in the order of the numbers in a classes.txt."
                )
            names = store.label_names
            store = listing.prepared(_read_parts, [reader, names, ignore_index, label_map], skip_bad_files)
        store.report(listing.tree)
        if not len(store.labels):
            raise DataError(f"Every point in {listing.tree.path} has the ignored label. Check task.ignore_index.")
        splits = {file: places[file].split for file in store.files}
        listing.check_splits(splits)
        splitter = Splitter(val_fraction, test_fraction, Folds(folds, fold, group_by))
        rows = splitter.rows(list(splits.values()), files=store.files)
        store.standardise(feature_scales, rows["train"])
        _refuse_merged_parts(store, listing.tree, bool(names))
        if any(suffix_of(file) in LAS_SUFFIXES for file in store.files):
            log.warning("Here each LAS file is one sample. To learn from all of a survey, by windows, use data=lidar.")
        labels = (store[row]["y"] for row in rows["train"])
        super().__init__(
            store,
            rows,
            class_names=numbered_classes(store.labels, names),
            sampler=balanced_sampler(y[y != ignore_index] for y in labels) if balanced else None,
            description=_describe(listing, reader, store),
            fingerprint=store.fingerprint(*rows.values()),
        )
        self.folder, self.settings = listing.tree.path, store.settings(reader.named)
        self.untrainable = listing.title_error(store.labels, ignore_index)
        self.objections = {} if names else void_label(np.unique(store.labels), listing.tree.path)
        self._store, self._training_rows, self._ignored = store, rows["train"], ignore_index

    def summary_lines(self) -> dict[str, str]:
        counts, total = np.zeros(len(self.class_names), np.int64), 0
        for labels in (self._store.field("y", row) for row in self._training_rows):
            counts += np.bincount(labels[labels != self._ignored], minlength=len(counts))
            total += len(labels)
        return {"train points": points_by_class(self.class_names, counts.tolist(), total - int(counts.sum()))}
