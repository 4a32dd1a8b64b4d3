"""What the columns beside a point's coordinates mean: by their names, or else by their values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.data.geometry import Coordinates, Shape
from expt.data.io.text import Lines
from expt.errors import DataError

Fields = dict[str, NDArray[Any] | DataError]
ReadColumns = Callable[[Sequence[int]], NDArray[Any]]

LABEL_NAMES = ("label", "labels", "class", "classification", "seg", "segment", "part", "scalar_label")
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "normal": [("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z")],
    "colour": [("r", "g", "b"), ("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue")],
    "label": [(name,) for name in LABEL_NAMES],
}
COLUMN_NAMES = ("x", "y", "z", "nx", "ny", "nz", "r", "g", "b", "label", "_")


def text_columns(
    lines: Lines, rows: Sequence[int], delimiter: str | None = None, value: str | None = "a value"
) -> ReadColumns:
    return lambda columns: lines.numbers(rows, columns, np.float64, "a number in each column", delimiter, value)


def _floats(values: NDArray[Any]) -> Coordinates:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs, and long doubles
        return values.astype(np.float64)


def finite(values: NDArray[Any], value: str = "a coordinate") -> Coordinates:
    numbers = _floats(values)
    if len(broken := np.flatnonzero(~np.isfinite(numbers).reshape(len(numbers), -1).all(axis=1))):
        raise DataError(f"point {broken[0] + 1}: {value} is not a finite number")
    return numbers


def _colours(values: NDArray[Any]) -> Coordinates:
    """Bytes run to 255. Other numbers run to the first of 1, 255 and 65,535 that holds them all."""
    numbers = finite(values, "a colour")
    if numbers.min() < 0 or numbers.max() > 65535:
        raise DataError(f"its colours run from {numbers.min():g} to {numbers.max():g}")
    tops = (255,) if values.dtype == np.uint8 else (1, 255, 65535)
    return numbers / next(top for top in tops if numbers.max() <= top)


def labels(values: NDArray[Any]) -> NDArray[np.int64]:
    numbers = finite(values, "a label").reshape(-1)
    if len(broken := np.flatnonzero((numbers != numbers.round()) | (np.abs(numbers) > 2**32))):
        raise DataError(f"point {broken[0] + 1}: the label {numbers[broken[0]]:g} is not a class number")
    return numbers.astype(np.int64)


_CONVERSIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "normal": lambda values: finite(values, "a normal"),
    "colour": _colours,
    "label": labels,
    "unnamed": _floats,
}


def field_or_error(field: str, read: Callable[..., NDArray[Any]], *arguments: Any) -> NDArray[Any] | DataError:
    try:
        return _CONVERSIONS[field](read(*arguments))
    except DataError as error:
        return error


def named_fields(names: Sequence[str], read: ReadColumns) -> Fields:
    fields: Fields = {}
    for field, spellings in _NAMES.items():
        if spelling := next((each for each in spellings if set(each) <= set(names)), None):
            fields[field] = field_or_error(field, read, [names.index(name) for name in spelling])
    return fields


def unnamed_fields(width: int, read: ReadColumns) -> Fields:
    """Even none, so that `explain_columns` knows the file for a table without names."""
    return {"unnamed": field_or_error("unnamed", read, range(3, width)) if width > 3 else np.empty(0)}


def _recognise(triple: Coordinates) -> list[str]:
    if triple.min() >= -1.02 and triple.max() <= 1.02:
        lengths = np.linalg.norm(triple, axis=1)
        if lengths.any() and ((np.abs(lengths - 1) < 0.02) | (lengths == 0)).all():
            return ["nx", "ny", "nz"]
    is_colour = triple.min() >= 0 and triple.max() <= 65535 and (triple.max() <= 1 or (triple == triple.round()).all())
    return ["r", "g", "b"] if is_colour else ["_"] * 3


def _guess_names(extra: Coordinates) -> list[str]:
    """Up to two triples, then perhaps a label."""
    triples, rest = divmod(extra.shape[1], 3)
    if triples > 2 or rest == 2:
        return []
    names = [name for start in range(0, 3 * triples, 3) for name in _recognise(extra[:, start : start + 3])]
    if names.count("r") > 1 or names.count("nx") > 1:
        names = ["_"] * len(names)
    return names + ["label"] * rest


def fitting_names(columns: Sequence[str], least: int, most: int) -> list[str]:
    """`columns`, for a file with `least` to `most` of them. Its label may be missing."""
    for names in (list(columns), [name for name in columns if name != "label"]):
        if least <= len(names) <= most:
            return names
    raise DataError(f"it has {least} columns, but data.columns names {len(columns)}")


def explain_columns(shape: Shape, columns: Sequence[str] | None) -> Shape:
    """Turn `unnamed` into fields. `columns` names all of a file's columns."""
    extra = shape.fields.get("unnamed")
    if extra is None:
        return shape
    if isinstance(extra, DataError):
        return dataclasses.replace(shape, fields={**dict.fromkeys(_NAMES, extra), **shape.fields})
    extra = extra.reshape(len(shape.vertices), extra.shape[-1])
    table = np.hstack([shape.vertices, extra])
    width = table.shape[1]
    names = ["x", "y", "z", *_guess_names(extra)] if columns is None else fitting_names(columns, width, width)
    vertices = finite(table[:, [names.index(axis) for axis in "xyz"]])
    found = named_fields(names, lambda which: table[:, which])
    named = {name: field for name, field in shape.fields.items() if name != "unnamed"}
    return Shape(vertices, shape.triangles, shape.remark, found | named)
