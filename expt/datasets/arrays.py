"""Labelled clouds or images of one size, held in an array."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import Range

PointCount = Annotated[int, Range(at_least=2, at_most=1_000_000)]


class LabelledClouds:
    """The `rows` of `points` (clouds, points, 3) and `labels`, as dicts of `pos` and `y`."""

    def __init__(self, points: NDArray[np.float32], labels: NDArray[np.int64], rows: NDArray[np.intp]) -> None:
        self._points, self._labels, self._rows = np.asarray(points), labels, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._rows[index]
        return {"pos": np.array(self._points[row]), "y": int(self._labels[row])}


def from_bytes(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(pixels, np.float32) / np.float32(255)


class LabelledImages:
    """The `rows` of `pixels` (images, channels, height, width) and `labels`, as dicts of `x` and `y`."""

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[np.int64], rows: NDArray[np.intp]) -> None:
        self._pixels, self._labels, self._rows = np.asarray(pixels), labels, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._rows[index]
        return {"x": from_bytes(self._pixels[row]), "y": int(self._labels[row])}
