"""Which samples train and which are held out: by the data's own splits, then by fractions, then by folds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.accepting import refuse
from expt.data.folds import Folds, Rows

log = logging.getLogger(__name__)
_GOLDEN = 0.6180339887  # its multiples fill the unit interval evenly, however many are taken


def _held_groups(labels: NDArray[np.int64], fraction: float, groups: Rows) -> NDArray[np.bool_]:
    """Mark whole groups that bring each class near its share, and leave some of each class to train on."""
    classes, groups = (np.unique(each, return_inverse=True)[1] for each in (labels, groups))
    sizes, totals = np.bincount(groups), np.bincount(classes)
    members = np.split(classes[groups.argsort(kind="stable")], sizes.cumsum()[:-1])
    chosen, held = np.zeros(len(sizes), bool), np.zeros(len(totals), np.int64)
    spread = (np.arange(1, len(sizes) + 1) * _GOLDEN % 1).argsort()
    # The second round gives a class that has none the smallest group with some of it.
    for order, fills_gaps in ((spread, False), (spread[sizes[spread].argsort(kind="stable")], True)):
        for group in order[~chosen[order]]:
            own, counts = np.unique(members[group], return_counts=True)
            before, after = (np.square(each / totals[own] - fraction).sum() for each in (held[own], held[own] + counts))
            is_wanted = not held[own].all() if fills_gaps else after < before - 1e-12
            if is_wanted and (held[own] + counts < totals[own]).all():
                chosen[group] = True
                held[own] += counts
    if not chosen.any():
        log.warning("With data.group_by, no group can be held out: each has all the samples of a class.")
    return chosen[groups]


def stratified_holdout(labels: NDArray[np.int64], fraction: float, groups: Rows | None = None) -> NDArray[np.bool_]:
    """Mark evenly spaced samples, or whole `groups`, of each class: at least one, where that leaves one to train on."""
    held = np.zeros(len(labels), bool)
    if not (fraction and len(labels)):
        return held
    if groups is not None:
        return _held_groups(labels, fraction, groups)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[members[[(2 * i + 1) * len(members) // (2 * count) for i in range(count)]]] = True
    return held


def _check_given_splits(is_trained: NDArray[np.bool_], groups: Rows, files: Sequence[str]) -> None:
    """Hold the data's own splits to `data.group_by`, which has none to draw."""
    if len(shared := np.flatnonzero(~is_trained & np.isin(groups, groups[is_trained]))):
        refuse(
            "trained_on",
            f"By data.group_by, {len(shared):,} held-out sample(s), such as {files[shared[0]]}, are of a group that is "
            "trained on. Put each group into one split's folder, or drop the split folders to have them drawn.",
        )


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
        groups = self.folding.groups_of(files)
        for split, fraction in fractions.items():
            pool = np.flatnonzero(names == "train")
            names[pool[stratified_holdout(labels[pool], fraction, None if groups is None else groups[pool])]] = split
        if groups is not None and not (any(fractions.values()) or self.folding.folds):
            _check_given_splits(names == "train", groups, files)
        found = [split for split in ("val", "test") if split in names]
        rows = {split: np.flatnonzero(names == split) for split in ("train", *found)}
        return self.folding.applied_to(rows, labels, files)


def from_bytes(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(pixels, np.float32) / np.float32(255)


class LabelledRows:
    """Some `rows` of `values` and `labels`. Bytes are the images `x`, and floats the clouds `pos`.

    Under one `source_name` a row shows the same thing, however it was prepared.
    """

    def __init__(
        self, values: NDArray[Any], labels: NDArray[np.int64], rows: NDArray[np.intp], source_name: str | None = None
    ) -> None:
        self.source_name = source_name
        self._values, self._labels, self._rows = np.asarray(values), labels, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        values, label = self._values[row := self._rows[index]], int(self._labels[row])
        if values.dtype == np.uint8:
            return {"x": from_bytes(values), "y": label}
        return {"pos": np.array(values), "y": label}
