"""Cross-validation. A sample's fold follows from the data alone, so it is the same for every seed and setting."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from expt._base.validation import NonNegativeInt, Range, check_value
from expt.errors import ConfigError, DataError

Rows = NDArray[np.intp]
FoldCount = Annotated[int, Range(at_least=2, limit=10_000)]


def _check_fold(folds: Any, fold: Any) -> None:
    if folds is None or fold is None:
        raise ConfigError(
            "data.folds and data.fold go together. Set both, as in data.folds=5 data.fold=0; to run all five, write "
            "-m data.folds=5 'data.fold=range(5)'"
        )
    check_value("data.folds", folds, FoldCount)
    check_value("data.fold", fold, NonNegativeInt)
    if fold >= folds:
        raise ConfigError(f"data.fold is {fold}, but the {folds} folds are numbered from 0 to {folds - 1}.")


def _numbered(name: str, values: ArrayLike) -> Rows:
    """Number the distinct values by their first appearance."""
    if (values := np.asarray(values)).ndim != 1:
        raise ConfigError(f"{name} must hold one value for each sample, but has the shape {values.shape}.")
    _, firsts, numbers = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(firsts.argsort().argsort()[numbers], np.intp)


def _folds_of_groups(classes: Rows, groups: Rows, folds: int) -> Rows:
    """Deal the groups, the largest first, each to the fold that has the least of its classes so far."""
    sizes, totals = np.bincount(groups), np.bincount(classes)
    members = np.split(classes[groups.argsort(kind="stable")], sizes.cumsum()[:-1])
    shares, held, chosen = np.zeros((folds, len(totals))), np.zeros(folds, np.intp), np.zeros(len(sizes), np.intp)
    for group in (-sizes).argsort(kind="stable"):
        own, counts = np.unique(members[group], return_counts=True)
        crowding = (shares[:, own] @ (counts / totals[own])).round(12)
        chosen[group] = fold = np.lexsort([held, crowding])[0]
        shares[fold, own] += counts / totals[own]
        held[fold] += sizes[group]
    return chosen[groups]


def split_fold(
    labels: int | ArrayLike, folds: int, fold: int, groups: ArrayLike | None = None
) -> tuple[list[int], list[int]]:
    """Split samples into those to train on and those to hold out, for one fold of a cross-validation.

    Over the folds, every sample is held out exactly once, in a fold that no seed or setting changes. Leave the test
    split out of what you pass.

    Args:
        labels: The class of each sample, so that each fold gets its share of each class. Or the number of samples.
        folds: For cross-validation, the number of folds that the training and validation samples are dealt into.
        fold: The fold that is held out for validation, counted from 0. It goes together with `folds`.
        groups: For each sample, its scene or subject. A group is never divided.

    Returns:
        The indices to train on and those to hold out, as two lists for `torch.utils.data.Subset`.

    Raises:
        ConfigError: `fold` is not among the folds, or `labels` and `groups` differ in length.
        DataError: There are fewer samples, or groups, than folds.

    Example:
        train, val = expt.data.split_fold([0, 1, 0, 1, 0, 1], folds=3, fold=0)
    """
    _check_fold(folds, fold)
    classes = np.zeros(labels, np.intp) if isinstance(labels, int | np.integer) else _numbered("labels", labels)
    owners = np.arange(len(classes)) if groups is None else _numbered("groups", groups)
    if len(owners) != len(classes):
        raise ConfigError(f"There are {len(classes)} labels, but {len(owners)} groups. Give one of each for a sample.")
    if (count := len(np.unique(owners))) < folds:
        kind = "sample(s)" if groups is None else "group(s)"
        raise DataError(f"{count} {kind} cannot fill {folds} folds. Lower data.folds.")
    if groups is None:  # dealt in turn, class by class
        of_samples = classes.argsort(kind="stable").argsort() % folds
    else:
        of_samples = _folds_of_groups(classes, owners, folds)
    return np.flatnonzero(of_samples != fold).tolist(), np.flatnonzero(of_samples == fold).tolist()


@dataclass(frozen=True)
class Folds:
    """A data set's keys `data.folds`, `data.fold` and `data.group_by`."""

    folds: int | None = None
    fold: int | None = None
    group_by: str | None = None

    def __post_init__(self) -> None:
        if (self.folds, self.fold) != (None, None):
            _check_fold(self.folds, self.fold)
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise ConfigError(f"data.group_by is not folder, prefix or a regular expression: {error}.") from error

    def _group_of(self, file: str) -> str:
        if self.group_by in ("folder", "prefix"):
            path = PurePosixPath(file)
            return path.parent.name if self.group_by == "folder" else path.stem.partition("_")[0]
        if (found := re.search(self.group_by or "", file)) is None:
            raise DataError(f"data.group_by={self.group_by} finds no group in {file}. Make it match every file.")
        return found[1 if found.lastindex else 0] or ""

    def groups_of(self, files: Sequence[str]) -> Rows | None:
        """The number of each file's group, or None without `group_by`."""
        return None if self.group_by is None else _numbered("groups", list(map(self._group_of, files)))

    def applied_to(
        self, rows: Mapping[str, Rows], labels: NDArray[np.int64] | None = None, files: Sequence[str] = ()
    ) -> dict[str, Rows]:
        """Share `train` and `val` out anew. `rows` has each split's places among `labels` and `files`."""
        if self.folds is None or self.fold is None or not len(rows.get("train", ())):
            return dict(rows)
        pool = np.sort(np.concatenate([rows[split] for split in ("train", "val") if split in rows]))
        groups = self.groups_of([files[row] for row in pool] if files else ())
        train, val = split_fold(len(pool) if labels is None else labels[pool], self.folds, self.fold, groups)
        return {"train": pool[train], "val": pool[val]} | ({"test": rows["test"]} if "test" in rows else {})
