"""Labelled clouds or images of one size, held in an array."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import Range

PointCount = Annotated[int, Range(at_least=2, at_most=1_000_000)]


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
