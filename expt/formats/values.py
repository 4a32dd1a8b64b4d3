"""A file's numbers as coordinates, normals, colours and labels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.geometry import Coordinates

NO_LABEL = np.iinfo(np.int64).min  # of a point whose label is missing


def point_error(index: int, cause: str) -> DataError:
    return DataError(f"point {index + 1}: {cause}")


def floats(values: NDArray[Any]) -> Coordinates:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs, and long doubles
        return values.astype(np.float64)


def as_declared(values: Coordinates, types: Sequence[np.dtype[Any]]) -> NDArray[Any]:
    """Numbers from text as bytes, if the header says so: a colour of 1 is then nearly black."""
    are_bytes = all(each == np.uint8 for each in types) and (values == values.round().clip(0, 255)).all()
    return values.astype(np.uint8) if are_bytes else values


def finite(
    values: NDArray[Any], value: str = "a coordinate", error: Callable[[int, str], DataError] = point_error
) -> Coordinates:
    numbers = floats(values)
    if not (is_finite := np.isfinite(numbers)).all():
        raise error(int(is_finite.reshape(len(numbers), -1).all(axis=1).argmin()), f"{value} is not a finite number")
    return numbers


def normals(values: NDArray[Any]) -> Coordinates:
    """One that could not be estimated is zero."""
    numbers = floats(values)
    if not (is_finite := np.isfinite(numbers)).all():
        numbers[~is_finite.all(axis=1)] = 0
    return numbers


def colours(values: NDArray[Any]) -> Coordinates:
    """Bytes run to 255, and other numbers to the first of 1, 255 and 65,535 that holds them all. None is black."""
    numbers = normals(values)
    if numbers.min() < 0 or numbers.max() > 65535:
        raise DataError(f"its colours run from {numbers.min():g} to {numbers.max():g}; save them from 0 to 1 or to 255")
    if values.dtype.kind == "f" and 1 < numbers.max() < 1.5:  # as filters and rounding overshoot
        return np.minimum(numbers, 1)
    tops = (255,) if values.dtype == np.uint8 else (1, 255, 65535)
    return numbers / next(top for top in tops if numbers.max() <= top)


def labels(values: NDArray[Any]) -> NDArray[np.int64]:
    numbers = finite(values, "a label").reshape(-1)
    if len(broken := np.flatnonzero((numbers != numbers.round()) | (np.abs(numbers) > 2**32))):
        raise point_error(int(broken[0]), f"the label {numbers[broken[0]]:g} is not a class number")
    return numbers.astype(np.int64)


def point_labels(values: NDArray[Any]) -> NDArray[np.int64]:
    numbers = floats(values).reshape(-1)
    is_missing = ~np.isfinite(numbers)
    return np.where(is_missing, NO_LABEL, labels(np.where(is_missing, 0, numbers)))
