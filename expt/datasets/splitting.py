"""Which samples train and which are held out: by the data's own splits, then by fractions, then by folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.data.folds import Folds, Rows


def stratified_holdout(labels: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Mark evenly spaced samples of each class: at least one, where that leaves one to train on."""
    held = np.zeros(len(labels), bool)
    if not fraction:
        return held
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[members[[(2 * i + 1) * len(members) // (2 * count) for i in range(count)]]] = True
    return held


@dataclass(frozen=True)
class Splitter:
    """The keys `data.val_fraction`, `data.test_fraction` and those of cross-validation."""

    val_fraction: float
    test_fraction: float
    folding: Folds

    def rows(
        self, splits: Sequence[str | None], labels: NDArray[np.int64] | None = None, files: Sequence[str] = ()
    ) -> dict[str, Rows]:
        """The rows of `train`, and of each other split that has any.

        `splits` has what the data says of each sample. What it does not set aside is taken evenly from each class.
        """
        if labels is None:
            labels = np.zeros(len(splits), np.int64)
        names = np.array([split or "train" for split in splits], object)
        fractions = {
            "test": 0 if any(splits) else self.test_fraction,
            "val": 0 if "val" in splits else self.val_fraction,
        }
        for split, fraction in fractions.items():
            pool = np.flatnonzero(names == "train")
            names[pool[stratified_holdout(labels[pool], fraction)]] = split
        found = [split for split in ("val", "test") if split in names]
        rows = {split: np.flatnonzero(names == split) for split in ("train", *found)}
        return self.folding.applied_to(rows, labels, files)


def from_bytes(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(pixels, np.float32) / np.float32(255)


class LabelledRows:
    """Some `rows` of `values` and `labels`. Bytes are the images `x`, and floats the clouds `pos`."""

    def __init__(self, values: NDArray[Any], labels: NDArray[np.int64], rows: NDArray[np.intp]) -> None:
        self._values, self._labels, self._rows = np.asarray(values), labels, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        values, label = self._values[row := self._rows[index]], int(self._labels[row])
        if values.dtype == np.uint8:
            return {"x": from_bytes(values), "y": label}
        return {"pos": np.array(values), "y": label}
