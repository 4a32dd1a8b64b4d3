"""Labelled samples from a store, and the names of their classes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import WeightedRandomSampler

from expt.datasets.arrays import from_bytes
from expt.datasets.folders.listing import Listing, Place, check_splits
from expt.datasets.folders.store import Store
from expt.datasets.splitting import Splitter
from expt.errors import ConfigError, DataError
from expt.formats.limits import MOST_CLASSES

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


def classification_splits(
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
