"""What the page keeps of one file: an even share of its points, and the counts of all of them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from expt.clouds.predictor import PredictedPoints
from expt.tasks.metrics import IoU

Key = TypeVar("Key", bound=Hashable)
SLACK = 1.25  # how far a limit may be passed between two cuts, so that the cuts take linear time in all
# A file may have a field of its own that is called "label" or "pos".
Column = tuple[Literal["own", "field"], str]


class Reservoir(Generic[Key]):
    """At most `limit` rows of a table that comes in parts. Each row has the same chance, and they keep their order.

    Each row draws a number, and the lowest stay. So the result does not depend on the parts' sizes, and a reservoir
    can shrink later to what it would have been with a lower limit.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._random = limit, np.random.default_rng(0)
        self._highest, self._held = 1.0, 0
        self._draws: list[NDArray[np.float64]] = []
        self._parts: dict[Key, list[NDArray[Any]]] = {}

    def __len__(self) -> int:
        return min(self._held, self._limit)

    def add(self, columns: dict[Key, NDArray[Any]]) -> None:
        """Add some rows. A column that any part lacks is left out."""
        earlier = self._parts if self._draws else {name: [] for name in columns}
        self._parts = {name: parts for name, parts in earlier.items() if name in columns}
        draws = self._random.random(len(next(iter(columns.values()))))
        rows = np.flatnonzero(draws <= self._highest)
        self._draws.append(draws[rows])
        for name, parts in self._parts.items():
            parts.append(columns[name][rows])
        self._held += len(rows)
        if self._held > SLACK * self._limit:
            self.shrink(self._limit)

    def shrink(self, limit: int) -> None:
        self._limit = min(self._limit, limit)
        if self._held <= self._limit:
            return
        draws = np.concatenate(self._draws)
        rows = np.sort(np.argpartition(draws, self._limit - 1)[: self._limit])
        self._draws, self._highest, self._held = [draws[rows]], draws[rows].max(), len(rows)
        for parts in self._parts.values():
            parts[:] = [np.concatenate(parts)[rows]]

    def columns(self) -> dict[Key, NDArray[Any]]:
        self.shrink(self._limit)
        return {name: np.concatenate(parts) if parts[1:] else parts[0] for name, parts in self._parts.items()}


def fair_limit(sizes: Sequence[int], budget: int) -> int:
    """The most that each may keep: small ones stay whole, and the others share the rest of `budget` equally."""
    left = budget
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return budget


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """A field as float32 if that loses nothing. Fields come as float64, and are most of what is held."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values) else values


def _columns(chunk: PredictedPoints) -> Iterator[tuple[Column, NDArray[Any]]]:
    yield ("own", "pos"), chunk.pos
    for name, classes in {"label": chunk.labels, "prediction": chunk.predicted}.items():
        if classes is not None:
            yield ("own", name), classes.astype(np.int32)
    if chunk.confidence is not None:
        yield ("own", "confidence"), chunk.confidence
    for name, values in chunk.fields.items():
        if name == "colour" and values.shape[1:] == (3,):
            yield ("own", name), np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
        elif values.ndim == 1:
            yield ("field", name), _narrowed(values)
        else:
            yield from ((("field", f"{name}[{at}]"), _narrowed(each)) for at, each in enumerate(values.T))


class Cloud:
    """Takes a file's points chunk by chunk, and keeps at most `limit` of them. A label may add to the `classes`."""

    def __init__(self, name: str, classes: int, limit: int) -> None:
        self.name, self.total = name, 0
        self.kept = Reservoir[Column](limit)
        self.verdict: tuple[str, float] | None = None  # a classifier's class and score
        # By label and by prediction. Row 0 and column 0 count the points that have none.
        self._counts = np.zeros((classes + 1, classes + 1), np.int64)

    def add(self, chunk: PredictedPoints) -> None:
        if not len(chunk.pos):
            return
        none = np.full(len(chunk.pos), -1)
        rows, columns = (1 + (none if each is None else each) for each in (chunk.labels, chunk.predicted))
        size = max(len(self._counts), int(rows.max()) + 1, int(columns.max()) + 1)
        self._counts = np.pad(self._counts, (0, size - len(self._counts)))
        np.add.at(self._counts, (rows, columns), 1)
        self.total += len(chunk.pos)
        self.kept.add(dict(_columns(chunk)))

    @property
    def classes(self) -> int:
        return len(self._counts) - 1

    def counts(self) -> dict[str, list[int]]:
        """The points by label, prediction and error, as far as the file allows. First come those without a class."""
        right, scored = np.trace(self._counts[1:, 1:]), self._counts[1:, 1:].sum()
        counts = {
            "label": self._counts.sum(axis=1),
            "prediction": self._counts.sum(axis=0),
            "error": np.array([self.total - scored, right, scored - right]),
        }
        return {name: each.tolist() for name, each in counts.items() if each[1:].any()}

    def scores(self, ignore_index: int) -> dict[str, Any] | None:
        """The scores of the labelled points, as `expt evaluate` defines them."""
        confusion = torch.from_numpy(self._counts[1:, 1:]).double()
        if not confusion.any():
            return None
        iou = IoU(ignore_index).score(confusion)
        return {
            "accuracy": float(confusion.trace() / confusion.sum()),
            "miou": float(iou.nanmean()),
            "iou": [None if each.isnan() else float(each) for each in iou],
        }
