"""What the page keeps of one file: some of its points, and the counts of all of them."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from expt.clouds.predictor import PredictedPoints
from expt.tasks.metrics import IoU
from expt.viewer.thinning import Reservoir

# A file may have a field of its own that is called "label" or "pos".
Column = tuple[Literal["own", "field"], str]


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Fields come as float64, and are most of what is held. Few of them need more than float32."""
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
    """Takes a file's points chunk by chunk, and keeps at most `limit` of them.

    Args:
        classes: How many the run names. Higher numbers in the chunks add to them.
    """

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
        """For each way to sort the points that the file allows. The first count is of the points without a class."""
        right, scored = np.trace(self._counts[1:, 1:]), self._counts[1:, 1:].sum()
        counts = {
            "label": self._counts.sum(axis=1),
            "prediction": self._counts.sum(axis=0),
            "error": np.array([self.total - scored, right, scored - right]),
        }
        return {name: each.tolist() for name, each in counts.items() if each[1:].any()}

    def scores(self, ignore_index: int) -> dict[str, Any] | None:
        """Over the labelled points, as `expt evaluate` defines them."""
        confusion = torch.from_numpy(self._counts[1:, 1:]).double()
        if not confusion.any():
            return None
        iou = IoU(ignore_index).score(confusion)
        return {
            "accuracy": float(confusion.trace() / confusion.sum()),
            "miou": float(iou.nanmean()),
            "iou": [None if each.isnan() else float(each) for each in iou],
        }
