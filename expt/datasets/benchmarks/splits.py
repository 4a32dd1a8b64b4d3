"""From a benchmark's files, each with its split, to the data sets."""

import functools
import hashlib
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import check_value
from expt.data.splits import Folds, Splits
from expt.datasets.benchmarks.layout import BenchmarkFiles, BenchmarkReader, Layout, labels_in
from expt.datasets.features import USUAL, Scales, fit_scales, standardised
from expt.datasets.folders.classes import Samples
from expt.datasets.folders.parts import LabelledClouds
from expt.datasets.folders.store import Contents, ReadContents, stored
from expt.datasets.sample_readers import PREPROCESSING
from expt.errors import DataError
from expt.formats.fields import NO_LABEL
from expt.formats.limits import within_memory
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
_SPLITS = ("train", "val", "test")
_PROBES = 32  # of the files that are read on demand, so many stand for all


def _read(reader: BenchmarkReader, ignored: int, tree: FileTree, name: str) -> Contents:
    shape = reader.shape_in_data_set(tree, name)
    if (labels := labels_in(shape)) is None:
        raise DataError(f"it has no labels: {reader.if_unlabelled}")
    sample = reader.sample(shape) | {"y": np.where(labels == NO_LABEL, ignored, labels)}
    return Contents([sample], remarks=reader.remarks(shape))


def _spaced(rows: Sequence[int]) -> Sequence[int]:
    return rows[:: -(-len(rows) // _PROBES)]


class _OnDemand:
    """Takes a Store's place for files that are quick to read and too large to copy."""

    def __init__(self, listing: BenchmarkFiles, read: ReadContents) -> None:
        self._tree, self._read, self.files = listing.tree, read, listing.files
        self._sizes = [listing.stamps[name][0] for name in self.files]
        self.scales: Sequence[Sequence[float]] | None = None
        self.fields = list(self._unscaled(0))

    def _unscaled(self, row: int) -> dict[str, Any]:
        try:
            with within_memory():
                return self._read(self._tree, self.files[row]).samples[0]
        except DataError as error:
            raise DataError(f"{self._tree.path / self.files[row]}: {error}.") from error

    def __getitem__(self, row: int) -> dict[str, Any]:
        sample = self._unscaled(row)
        return sample if self.scales is None else sample | {"x": standardised(sample["x"], self.scales)}

    def standardise(self, scales: Scales, training_rows: NDArray[np.intp]) -> None:
        if "x" in self.fields:
            probes = (self._unscaled(row)["x"] for row in _spaced(training_rows.tolist()))
            self.scales = fit_scales(list(probes)) if scales == "auto" else scales

    def fingerprint(self, *arrays: NDArray[Any]) -> str:
        digest = hashlib.sha256(json.dumps([self._sizes, [array.tolist() for array in arrays]]).encode())
        for row in _spaced(range(len(self.files))):
            for values in self._unscaled(row).values():
                digest.update(values.tobytes())
        return digest.hexdigest()


class _NoTrainingSamples:
    """Stands in where only the held-out part of a benchmark is at hand, which is enough to score a run."""

    def __init__(self, error: DataError) -> None:
        self._error = error

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> NoReturn:
        raise self._error


class Benchmark(LabelledClouds):
    """The data of a benchmark. `splits` has each used file's split, and those in `drawn` are not its own."""

    layout: ClassVar[Layout]
    is_cached: ClassVar[bool] = True
    preprocessing_arguments = PREPROCESSING

    def __init__(
        self,
        listing: BenchmarkFiles,
        splits: Mapping[str, str],
        reader: BenchmarkReader,
        *,
        ignore_index: int,
        feature_scales: Scales,
        skip_bad_files: bool,
        folding: Folds,
        drawn: Collection[str] = (),
    ) -> None:
        check_value("feature_scales", feature_scales, Scales)
        if not splits:
            raise DataError(f"{listing.tree.path} holds no sample of {self.layout.title} with labels. Check data.path.")
        listing.files, read = sorted(splits), functools.partial(_read, reader, ignore_index)
        settings = reader, ignore_index
        store = stored(listing, read, settings, skip_bad_files) if self.is_cached else _OnDemand(listing, read)
        names = np.array([splits[file] for file in store.files])
        rows = {split: np.flatnonzero(names == split) for split in _SPLITS if split in names}
        if folding.folds and "train" in rows:
            if "val" in rows and "val" not in drawn and "test" not in rows:  # it is what the benchmark reports
                rows["test"] = rows.pop("val")
            rows, drawn = folding.applied_to(rows, files=store.files), ["val"]
        untrainable = DataError(
            f"{listing.tree.path} holds no training samples of {self.layout.title}, only held-out ones such as "
            f"{store.files[0]}. That is enough for `expt evaluate`; to train, name the folder of the whole data set."
        )
        if "train" not in rows and reader.named and feature_scales == "auto":
            raise untrainable
        trained = rows.get("train", np.zeros(1, np.intp))
        store.standardise(feature_scales, trained)
        features = [*(name for name in USUAL if name in store.fields), *reader.named]
        super().__init__(
            listing.tree.path,
            self.completed(store, listing.tree),
            rows | {"train": trained},
            class_names=self.layout.class_names,
            description=f"{self.layout.title} with {' and '.join(features) or 'no features'} from {listing.tree.path}",
            fingerprint=store.fingerprint(*(rows.get(split, np.zeros(0, np.intp)) for split in _SPLITS)),
        )
        if "train" not in rows:
            self.datasets["train"] = _NoTrainingSamples(untrainable)
        self.published_splits, self.settings = self.datasets.keys() - set(drawn), {"features": features}
        if store.scales is not None:
            self.settings["feature_scales"] = list(map(list, store.scales))

    def completed(self, samples: Samples, tree: FileTree) -> Samples:
        """The samples with any field that belongs to a whole cloud."""
        return samples

    def as_scored(self) -> Splits:
        scored = super().as_scored()
        if isinstance(self.datasets["train"], _NoTrainingSamples):
            del scored.datasets["train"]
        return scored
