"""A folder of clouds with a label for each point, from a file beside the cloud or from its own fields."""

import copy
import dataclasses
import functools
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne, check_value
from expt.data.files import SPLIT_NAMES
from expt.data.samples import pack_clouds
from expt.data.splits import FoldCount, Folds, Splits
from expt.datasets.features import Features, Scales, gap_remarks, unused_remarks
from expt.datasets.folders.classes import (
    Samples,
    StoredSamples,
    balanced_sampler,
    check_labels,
    describe,
    numbered_classes,
    settings_of,
)
from expt.datasets.folders.store import Contents, Listing, check_splits, places_of, stored, suffix_of
from expt.datasets.label_map import Classes, LabelMap
from expt.datasets.sample_readers import PREPROCESSING, Axis, Normalisation, PartsReader
from expt.datasets.scale import CloudSplits, points_by_class
from expt.datasets.splitting import Splitter
from expt.errors import ConfigError, DataError
from expt.formats import LAS_SUFFIXES
from expt.formats.arrays import POINTS_FILE
from expt.formats.fields import NO_LABEL, Columns, how_to_name, override
from expt.formats.geometry import Shape
from expt.formats.ply import COLOURS_ARE_LABELS, LABEL_MESH, SCAN_MESH
from expt.formats.text import read_labels
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
LABEL_SUFFIX = ".seg"
_MOST_USUAL_CLASSES = 64  # in one cloud


def label_file(tree: FileTree, name: str) -> str | None:
    """Find the label file beside a cloud or, as in ShapeNet's parts, in points_label beside points."""
    path = PurePosixPath(name)
    stems = [] if path.suffix.lower() in LAS_SUFFIXES else [str(path.with_suffix("")), name]
    if stems and path.parent.name == "points":
        stems.append(str(path.parent.with_name("points_label") / path.stem))
    return next(
        filter(tree.holds, (stem + end for stem in stems for end in (LABEL_SUFFIX, LABEL_SUFFIX.upper()))), None
    )


def _labels_from(tree: FileTree, file: str, shape: Shape) -> NDArray[np.int64]:
    try:
        labels = read_labels(tree.read(file))
    except DataError as error:
        raise DataError(f"{PurePosixPath(file).name}: {error}") from error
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


def point_labels(tree: FileTree, name: str, shape: Shape) -> NDArray[np.int64]:
    """Read the label of each point, with NO_LABEL for one that is missing."""
    if file := label_file(tree, name):
        return _labels_from(tree, file, shape)
    labels = shape.fields.get("label")
    if labels is None:
        path = PurePosixPath(name)
        file = "segment.npy" if path.name == POINTS_FILE else path.stem + LABEL_SUFFIX
        raise DataError(f"it has no labels, and no {file} lies beside it: {how_to_name(shape, 'label')}")
    if isinstance(labels, DataError):
        raise DataError(f"{labels}{_if_no_label(shape, name)}")
    return labels


def _read(
    reader: PartsReader, names: Sequence[str] | None, ignored: int, codes: LabelMap | None, tree: FileTree, name: str
) -> Contents:
    shape, file = reader.shape(tree, name), label_file(tree, name)
    if name.endswith(LABEL_MESH):
        shape = dataclasses.replace(shape, fields={**shape.fields, "colour": DataError(COLOURS_ARE_LABELS)})
    if name.endswith(SCAN_MESH) and not (file or "label" in shape.fields):
        raise DataError("it is a mesh of ScanNet, whose labels are in another file; use data=scannet")
    labels = point_labels(tree, name, shape)
    labels = Classes(codes).numbers(labels, ignored) if codes else np.where(labels == NO_LABEL, ignored, labels)
    distinct, doubt = np.setdiff1d(labels, [ignored]), "" if file else _if_no_label(shape, name)
    check_labels(distinct, names, f"; if it marks points without a label, set task.ignore_index to it{doubt}")
    if doubt and not names and len(distinct) > _MOST_USUAL_CLASSES:
        raise DataError(
            f"its last column has no name, and {len(distinct)} values, which is many for labels; if they are labels, "
            f"add {override('columns', shape.columns)}{doubt}"
        )
    remarks = [*reader.remarks(shape), *gap_remarks(shape, [] if file else ["label"])]
    remarks += unused_remarks(shape, reader.features, uses_label=not file)
    return Contents([reader.sample(shape) | {"y": labels}], distinct.tolist(), remarks)


def _mention_categories(files: Sequence[str], tree: FileTree) -> None:
    paths = (path for path in map(PurePosixPath, files) if path.parent.name == "points" and len(path.parts) > 2)
    categories = {path.parts[-3]: path for path in paths if path.parts[-3].lower() not in SPLIT_NAMES}
    if len(categories) > 1:
        first = min(categories)
        log.warning(
            "%s has %d categories. ShapeNet numbers the parts of each from 1, but here one number is one class in all "
            "of them. To train on one category, add %s",
            *(tree.path, len(categories), shlex.quote(f'data.pattern="*{first}/points/*"')),
        )


class _ScoredOnEveryPoint(StoredSamples):
    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        return sample | {"inverse": np.arange(len(sample["y"])), "original_y": sample["y"].copy()}


class LabelledClouds(CloudSplits):
    """Clouds with a label for each point, of which the held-out ones are scored on every point.

    `rows` are those of each split among `samples`, whose files lie in `folder`. `arguments` go to Splits.
    """

    def __init__(self, folder: Path, samples: Samples, rows: Mapping[str, NDArray[np.intp]], **arguments: Any) -> None:
        scored = {split: _ScoredOnEveryPoint(samples, members) for split, members in rows.items()}
        train = StoredSamples(samples, rows["train"])
        super().__init__(train, scored.get("val"), scored.get("test"), collate=pack_clouds, **arguments)
        self.folder, self._scored_train = folder, scored["train"]

    def as_scored(self) -> Splits:
        scored = copy.copy(self)
        scored.datasets = self.datasets | {"train": self._scored_train}
        return scored


@records_arguments
class Parts(LabelledClouds):
    """Your own clouds with a label for each point. This is `data=parts` and `data=scenes`.

    A sample is a whole cloud: a dict with `pos` (points, 3), `y` (points,) and any features. Batches have `offsets`.
    Validation and test score every original point, whatever the transforms drop.

    Args:
        path: A folder or a zip archive of clouds, with or without `train`, `val` and `test` folders.
        features: The fields that the model gets beside the coordinates, such as `["colour", "intensity"]`. `auto` takes
            those of `normal` and `colour` that every file has.
        normalise: `sphere` centres each cloud and scales it to the unit sphere. `centre` only centres it, and keeps the
            units.
        up: The files' vertical axis, which is turned to z.
        columns: The names of the columns of tables without a header, such as `[x, y, z, r, g, b, _, label]`, where `_`
            skips one. `{label: NAME}` takes the labels from another field.
        ignore_index: The label of points that do not count. It must be the task's.
        val_fraction: The share of the training files that is held out for validation, if there is no `val` folder.
        test_fraction: The share of the files that is set aside for testing, if there are no split folders at all.
        class_names: The classes, in order. None finds them in the data.
        pattern: Use only the files whose path within `path` matches this glob.
        skip_bad_files: Whether to leave out the files that cannot be read, in place of failing.
        balanced: Whether to draw training samples so that each class weighs the same.
        feature_scales: A pair of mean and deviation for each feature column other than normals and colours. `auto`
            takes those of the training split.
        label_map: For each class's name, the labels that stand for it in the files, such as `{floor: [1], furniture:
            [5, 7]}`. Other labels are ignored. With None, a label is its own class number.
        folds: For cross-validation, the number of folds that the training and validation samples are dealt into.
        fold: The fold that is held out for validation, counted from 0. It goes together with `folds`.
        group_by: Keeps related files in one fold. `prefix` groups them by the name up to its first underscore, `folder`
            by their folder, and a regular expression by what it finds in the path.

    Raises:
        ConfigError: Both `label_map` and `class_names` are given.
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = PartsReader
    preprocessing_arguments = PREPROCESSING
    draws_splits = True
    location_argument = "path"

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
        class_names: Sequence[str] | None = None,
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
        check_value("feature_scales", feature_scales, Scales)
        listing.leave_out_exports()
        names, places = class_names or listing.listed_classes(), places_of(listing.files)
        settings = reader, names, ignore_index, label_map
        store = stored(listing, functools.partial(_read, *settings), settings, skip_bad_files)
        if not len(store.labels):
            raise DataError(f"Every point in {listing.tree.path} has the ignored label. Check task.ignore_index.")
        if not names and len(used := np.unique(store.labels)) < used[-1]:
            log.warning(
                "The labels run to %d, so there are %d classes, of which only %d have points. If one label marks "
                "points that are not to count, set task.ignore_index to it.",
                *(used[-1], used[-1] + 1, len(used)),
            )
        splits = {file: places[file].split for file in store.files}
        check_splits(listing.tree, splits)
        splitter = Splitter(val_fraction, test_fraction, Folds(folds, fold, group_by))
        rows = splitter.rows(list(splits.values()), files=store.files)
        store.standardise(feature_scales, rows["train"])
        _mention_categories(store.files, listing.tree)
        if any(suffix_of(file) in LAS_SUFFIXES for file in store.files):
            log.warning("Here each LAS file is one sample. To learn from all of a survey, by windows, use data=lidar.")
        labels = (store[row]["y"] for row in rows["train"])
        super().__init__(
            listing.tree.path,
            store,
            rows,
            class_names=numbered_classes(store.labels, names),
            sampler=balanced_sampler(y[y != ignore_index] for y in labels) if balanced else None,
            description=describe(listing, reader, store),
            fingerprint=store.fingerprint(*rows.values()),
        )
        self.settings = settings_of(reader, store)
        self._store, self._training_rows, self._ignored = store, rows["train"], ignore_index

    def summary_lines(self) -> dict[str, str]:
        counts, total = np.zeros(len(self.class_names), np.int64), 0
        for labels in (self._store.field("y", row) for row in self._training_rows):
            counts += np.bincount(labels[labels != self._ignored], minlength=len(counts))
            total += len(labels)
        return {"train points": points_by_class(self.class_names, counts.tolist(), total - int(counts.sum()))}
