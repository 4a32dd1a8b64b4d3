"""ModelNet as training, held-out and test splits."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from expt._base.constructors import records_arguments
from expt._base.validation import FractionBelowOne
from expt.data.folds import FoldCount, Folds
from expt.data.splits import Splits
from expt.datasets.arrays import LabelledClouds, PointCount, stratified_holdout
from expt.datasets.cache import cached_folder, data_root
from expt.datasets.modelnet.editions import EDITIONS, TEN_CLASSES, find_or_download
from expt.datasets.modelnet.packagings import INDEX_FILE, POINTS_FILE, list_files, prepare
from expt.datasets.sample_readers import CloudReader
from expt.errors import ConfigError, DataError
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
_CACHE_VERSION = 2  # raise it whenever the same files would give other points
_TRAIN_SIZE_IN_HDF5 = 9840  # the packaging that papers use lacks three shapes


def _prepared_folder(tree: FileTree, packaging: str, classes: int, num_points: int) -> Path:
    name = EDITIONS[classes].name

    @contextlib.contextmanager
    def with_remedy() -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(
                f"{error}\nPut a whole copy of {name} at {tree.path}, or move that away to have one downloaded."
            ) from error

    def build(folder: Path) -> None:
        with with_remedy():
            files = list_files(tree, stamps, packaging, classes)
        prepare(tree, files, num_points, folder)

    with with_remedy():
        stamps = tree.stamps()
    return cached_folder(name, [_CACHE_VERSION, str(tree.path.resolve()), num_points], stamps, build)


@records_arguments
class ModelNet(Splits):
    """ModelNet40 or ModelNet10, as clouds in the unit sphere with z up. This is `data=modelnet`.

    A sample is a dict with `pos` (points, 3) and the class number `y`.

    Args:
        classes: 40 or 10.
        root: The folder that holds the data set, or that it is downloaded into. None is `$EXPT_DATA`, or else `data` in
            expt's cache folder.
        num_points: The number of points in each cloud.
        val_fraction: The share of each training class that is held out for validation.
        packaging: Which copy to read, of `hdf5`, `resampled` and `folders`. `auto` takes one that is present.
        download: Whether to download the data set if it is not found.
        url: A mirror of the archive that would be downloaded.
        sha256: The checksum of the mirror's archive, if it differs.
        select_on_test: True holds nothing out and lets the test set pick the epoch, as most papers do. That flatters
            the test score.
        folds: For cross-validation, the number of folds that the training and validation samples are dealt into.
        fold: The fold that is held out for validation, counted from 0. It goes together with `folds`.

    Raises:
        ConfigError: `select_on_test` is combined with `folds`.
        DataError: The copy is damaged, or is missing and cannot be downloaded.
    """

    file_reader = CloudReader
    arguments_outside_id = "root", "download", "url", "sha256"

    def __init__(
        self,
        classes: Literal[10, 40] = 40,
        root: str | None = None,
        num_points: PointCount = 1024,
        val_fraction: FractionBelowOne = 0.1,
        packaging: Literal["auto", "folders", "hdf5", "resampled"] = "auto",
        download: bool = True,
        url: str | None = None,
        sha256: str | None = None,
        select_on_test: bool = False,
        folds: FoldCount | None = None,
        fold: int | None = None,
    ) -> None:
        edition, folding = EDITIONS[classes], Folds(folds, fold)
        if select_on_test and folds:
            raise ConfigError("Cross-validation holds out a fold, not the test set. Set data.select_on_test=false.")
        found, tree = find_or_download(data_root(root), classes, packaging, download, url, sha256)
        folder = _prepared_folder(tree, found, classes, num_points)
        index = json.loads((folder / INDEX_FILE).read_text())
        points = np.memmap(folder / POINTS_FILE, np.float32, "r").reshape(-1, num_points, 3)

        row_classes, in_train = np.array(index["classes"]), np.array(index["splits"]) == "train"
        wanted = np.isin(row_classes, TEN_CLASSES) | (classes == 40 or found != "hdf5")
        names = np.unique(row_classes[wanted])
        if len(names) > classes:
            raise DataError(f"{tree.path} has {len(names)} classes, so it is not {edition.name}. Check data.root.")
        labels = np.searchsorted(names, row_classes).astype(np.int64)
        train, test = np.flatnonzero(wanted & in_train), np.flatnonzero(wanted & ~in_train)
        counts, official = ((len(names), len(train), len(test)), (classes, edition.train_size, edition.test_size))
        if found == "hdf5" and classes == 40 and len(train) == _TRAIN_SIZE_IN_HDF5:
            official = classes, _TRAIN_SIZE_IN_HDF5, edition.test_size
        if counts != official:
            log.warning(
                "%s has %d classes, %d training and %d test shapes, where the whole %s has %d, %d and %d. "
                "Scores are not comparable with published ones.",
                *(tree.path, *counts, edition.name, *official),
            )
        held = stratified_holdout(labels[train], 0 if select_on_test else val_fraction)
        train, val = folding.applied_to({"train": train[~held], "val": train[held]}, labels).values()
        val = test if select_on_test else val
        if select_on_test:
            log.warning("The val split is the test set, so the test score is that of its own best epoch: too high.")
        super().__init__(
            train=LabelledClouds(points, labels, train),
            val=LabelledClouds(points, labels, val) if len(val) else None,
            test=LabelledClouds(points, labels, test),
            class_names=names.tolist(),
            description=f"{edition.name} from {tree.path}",
            fingerprint=index["sha256"],
        )
