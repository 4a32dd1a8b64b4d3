"""Reading many samples in one go, from arrays and through `__getitems__`, also within torch's wrappers.

A wrapper is opened only if its `__getitem__` is torch's own, so a subclass that overrides it is read through it.
"""

import array
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

Rows = NDArray[np.int64]
_SAMPLES_FOR_AN_ARRAY = 4  # that cost as much to read as indexing one array with many


def _is_plain(dataset: Any, kind: Any) -> bool:
    own: Any = type(dataset)
    return isinstance(dataset, kind) and all(
        getattr(own, name, None) is getattr(kind, name, None) for name in ("__getitem__", "__getitems__")
    )


def _is_array(dataset: Any) -> bool:
    if type(dataset) in (np.ndarray, np.memmap):
        return bool(dataset.dtype.kind in "biufc" and dataset.dtype.isnative)
    return type(dataset) is Tensor and dataset.layout == torch.strided and not dataset.is_nested


@functools.cache
def _has_getitems(kind: type) -> bool:
    """Whether a class has a `__getitems__` that knows of its `__getitem__`, which an inherited one may not."""
    for each in kind.__mro__:
        if vars(each).keys() & {"__getitem__", "__getitems__"}:
            return callable(vars(each).get("__getitems__"))
    return False


def _parts(dataset: Any) -> Sequence[Any] | None:
    """What a wrapper wraps. None for any other data set."""
    if _is_plain(dataset, TensorDataset):
        return list(dataset.tensors)
    if _is_plain(dataset, Subset):
        return [dataset.dataset]
    if _is_plain(dataset, ConcatDataset) or _is_plain(dataset, StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return None


def _leaves(dataset: Any) -> list[Any]:
    parts = _parts(dataset)
    return [dataset] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def least_to_stack(dataset: Any) -> float:
    """From how many samples on `read_stacked` is the faster way. Infinite if it cannot read this data set."""
    leaves = _leaves(dataset)
    return _SAMPLES_FOR_AN_ARRAY * len(leaves) if all(map(_is_array, leaves)) else math.inf


def reads_many(dataset: Any) -> bool:
    """Whether `read_many` can read it, and gains by that."""
    others: list[Any] = [type(leaf) for leaf in _leaves(dataset) if not _is_array(leaf)]
    return bool(others) and all(map(_has_getitems, others))


def as_rows(indices: Sequence[Any]) -> Rows | None:
    """The indices as an array, unless a sampler has given others than whole numbers from 0."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    try:
        return np.frombuffer(array.array("Q", indices), np.int64)
    except (TypeError, OverflowError):
        return None


def _within_subset(subset: Any, rows: Rows) -> Rows:
    if isinstance(indices := subset.indices, np.ndarray | Tensor):
        inner = np.asarray(indices[rows].cpu() if isinstance(indices, Tensor) else indices[rows])
    elif (found := as_rows(listed := [indices[row] for row in rows.tolist()])) is not None:
        return found
    else:
        inner = np.array(listed)
    if inner.ndim != 1 or inner.dtype.kind not in "iu":
        raise TypeError("The indices of this Subset are not whole numbers.")
    inner = inner.astype(np.int64, copy=False)
    return inner if inner.min() >= 0 else np.where(inner < 0, inner + len(subset.dataset), inner)


def _from_parts(concat: Any, rows: Rows, read: Callable[[Any, Rows], Any]) -> tuple[list[Any], Rows]:
    """What `read` gives for each part that has some of the rows, and where each row is if those are joined."""
    starts, owners = [0, *concat.cumulative_sizes], np.searchsorted(concat.cumulative_sizes, rows, side="right")
    pieces = [read(concat.datasets[each], rows[owners == each] - starts[each]) for each in np.unique(owners).tolist()]
    return pieces, owners.argsort(kind="stable").argsort()


def _joined(pieces: Sequence[Any], places: Tensor) -> Any:
    first = pieces[0]
    if any(type(piece) is not type(first) for piece in pieces):
        raise TypeError("The parts of this ConcatDataset give samples of different forms.")
    if isinstance(first, dict):
        return {name: _joined([piece[name] for piece in pieces], places) for name in first}
    if isinstance(first, list):
        return [_joined(column, places) for column in zip(*pieces, strict=True)]
    return torch.cat(list(pieces))[places]


def read_stacked(dataset: Any, rows: Rows) -> Any:
    """What stacking the samples at `rows` would give, with one indexing of each array."""
    if isinstance(dataset, Tensor):
        return dataset.index_select(0, torch.from_numpy(rows).to(dataset.device))
    if isinstance(dataset, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(dataset[rows]))
    if isinstance(dataset, Subset):
        return read_stacked(dataset.dataset, _within_subset(dataset, rows))
    if isinstance(dataset, ConcatDataset):
        pieces, places = _from_parts(dataset, rows, read_stacked)
        return _joined(pieces, torch.from_numpy(places))
    columns = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets
    if isinstance(columns, dict):
        return {name: read_stacked(column, rows) for name, column in columns.items()}
    return [read_stacked(column, rows) for column in columns]


def read_many(dataset: Any, rows: Rows) -> Any:
    """The samples at `rows`, with one call of each `__getitems__`. That may give a whole batch instead of a list."""
    if (parts := _parts(dataset)) is None:
        return [dataset[row] for row in rows.tolist()] if _is_array(dataset) else dataset.__getitems__(rows.tolist())
    if isinstance(dataset, Subset):
        return read_many(dataset.dataset, _within_subset(dataset, rows))
    if isinstance(dataset, ConcatDataset):
        pieces, places = _from_parts(dataset, rows, _listed)
        samples = [sample for piece in pieces for sample in piece]
        return [samples[place] for place in places.tolist()]
    samples = list(zip(*(_listed(part, rows) for part in parts), strict=True))
    if isinstance(names := getattr(dataset, "datasets", None), dict):
        return [dict(zip(names, sample, strict=True)) for sample in samples]
    return samples


def are_samples(read: Any, count: int) -> bool:
    """Whether `read_many` has given a list of `count` samples, and not a batch."""
    return isinstance(read, list) and len(read) == count


def _listed(dataset: Any, rows: Rows) -> list[Any]:
    read = read_many(dataset, rows)
    return list(read) if are_samples(read, len(rows)) else [dataset[row] for row in rows.tolist()]
