"""A folder of clouds with a label for each point."""

import functools
import logging
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.folders.classes import StoredSamples, balanced_sampler, check_labels, numbered_classes
from expt.data.folders.clouds import describe, found_features
from expt.data.folders.listing import Listing, check_splits, places_of, split_rows
from expt.data.folders.store import Contents, stored
from expt.data.geometry import Shape
from expt.data.io import read_shape
from expt.data.io.lists import read_labels
from expt.data.sample_readers import Axis, Features, Normalisation, PartsReader
from expt.data.samples import pack_clouds
from expt.data.splits import Splits
from expt.data.tree import FileTree
from expt.errors import DataError

log = logging.getLogger(__name__)
_LABEL_SUFFIX = ".seg"


def _labels(shape: Shape, tree: FileTree, name: str) -> NDArray[np.int64]:
    stems = str(PurePosixPath(name).with_suffix("")), name
    beside = (stem + suffix for stem in stems for suffix in (_LABEL_SUFFIX, _LABEL_SUFFIX.upper()))
    if (file := next(filter(tree.holds, beside), None)) is None:
        labels = shape.fields.get("label")
        if isinstance(labels, np.ndarray):
            return labels
        raise labels or DataError(
            f"it has no labels: give it a column or an array called label, name its columns with data.columns, "
            f"or put {PurePosixPath(stems[0]).name}{_LABEL_SUFFIX} beside it"
        )
    try:
        labels = read_labels(tree.read(file))
    except DataError as error:
        raise DataError(f"{PurePosixPath(file).name}: {error}") from error
    if len(labels) != len(shape.vertices):
        raise DataError(f"it has {len(shape.vertices)} points, but {PurePosixPath(file).name} has {len(labels)} labels")
    return labels


def _read(reader: PartsReader, names: Sequence[str] | None, ignored: int, tree: FileTree, name: str) -> Contents:
    shape = read_shape(name, tree.read(name), reader.columns)
    labels = _labels(shape, tree, name)
    distinct = np.setdiff1d(labels, [ignored])
    check_labels(distinct, names, "; if it marks points without a label, set task.ignore_index to it")
    return Contents([reader.sample(shape) | {"y": labels}], distinct.tolist(), shape.remark)


class _ScoredOnEveryPoint(StoredSamples):
    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        return sample | {"inverse": np.arange(len(sample["y"])), "original_y": sample["y"].copy()}


@records_arguments
class Parts(Splits):
    """Whole clouds, in batches with `offsets`. A label is its own class number; `ignore_index` is no class."""

    def __init__(
        self,
        path: str,
        features: Features = "auto",
        normalise: Normalisation = "sphere",
        up: Axis = "z",
        columns: Sequence[str] | None = None,
        ignore_index: int = -1,
        val_fraction: FractionBelowOne = 0.1,
        test_fraction: FractionBelowOne = 0.1,
        class_names: Sequence[str] | None = None,
        pattern: str = "*",
        skip_bad_files: bool = False,
        balanced: bool = False,
    ) -> None:
        reader = PartsReader(None, features, normalise, up, columns)
        listing = Listing(path, reader.suffixes, pattern, companions=[_LABEL_SUFFIX])
        names, places = class_names or listing.listed_classes(), places_of(listing.files)
        settings = reader, names, ignore_index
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
        rows = split_rows(list(splits.values()), np.zeros(len(splits), np.int64), val_fraction, test_fraction)
        labels = (store[row]["y"] for row in rows["train"])
        super().__init__(
            StoredSamples(store, rows["train"]),
            *(_ScoredOnEveryPoint(store, rows[split]) if split in rows else None for split in ("val", "test")),
            class_names=numbered_classes(store.labels, names),
            collate=pack_clouds,
            sampler=balanced_sampler(y[y != ignore_index] for y in labels) if balanced else None,
            description=describe(listing, store),
            fingerprint=store.fingerprint(*rows.values()),
        )
        self.settings = {"features": found_features(store)}
