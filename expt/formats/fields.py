"""From what a format's reader has found to a Shape: the points that have a position, and their fields."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.text import if_garbled, is_garbled
from expt.errors import DataError
from expt.formats import columns as naming
from expt.formats.columns import AXES, LABEL_NAMES, TRIPLES, Columns, ReadColumns, as_word, field_name, override
from expt.formats.geometry import Coordinates, Indices, Shape

NO_LABEL = np.iinfo(np.int64).min  # of a point whose label is missing
Load = Callable[[], NDArray[Any]]

_ARRAY_NAMES = {
    "normal": ("normals", "normal"),
    "colour": ("colours", "colors", "colour", "color", "rgb"),
    "label": (*LABEL_NAMES, "y"),
}
_FEW_FIELDS = 4
_WIDTHS = {"normal": (3, 4), "colour": (3, 4), "label": (1,)}
# Taken only where no name of LABEL_NAMES is there, and then only if there is just one.
_LIKE_A_LABEL = re.compile(r"(sem_?|semantic_?)?(labels?|class|classification|seg|segment|part)(_?id|\d*)|semantics?")


def point_error(index: int, cause: str) -> DataError:
    return DataError(f"point {index + 1}: {cause}")


def floats(values: NDArray[Any]) -> Coordinates:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs, and long doubles
        return values.astype(np.float64)


def as_declared(values: Coordinates, types: Sequence[np.dtype[Any]]) -> NDArray[Any]:
    """Turn numbers from text into bytes, if the header says so: a colour of 1 is then nearly black."""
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
    """Convert normals. One that could not be estimated becomes zero."""
    numbers = floats(values)
    if not (is_finite := np.isfinite(numbers)).all():
        numbers[~is_finite.all(axis=1)] = 0
    return numbers


def colours(values: NDArray[Any]) -> Coordinates:
    """Scale colours to 1: bytes from 255, others from the first of 1, 255 and 65,535 that holds them. NaN is black."""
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


_CONVERSIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "normal": normals,
    "colour": colours,
    "label": point_labels,
}


@dataclass(frozen=True)
class Parsed:
    """A file as its format has it. Columns and arrays are read only when they are needed."""

    read: ReadColumns
    width: int
    names: Sequence[str] | None = None  # of all columns, in lower case
    vertices: Coordinates | None = None  # if they have been read already
    triangles: Indices | None = None
    arrays: Mapping[str, Load] = field(default_factory=dict)  # further fields, each with a row for each point
    remarks: Sequence[str] = ()  # to which reading a field may add
    passed_over: Sequence[str] = ()  # what the file has, but not for each point
    presumed: Sequence[str] | None = None  # what the format makes of columns whose values leave a doubt
    is_scan: bool = False  # then one coordinate that is not finite marks a point as empty
    error: Callable[[int, str], DataError] = point_error  # says where a point stands in the file


def _guessed_names(parsed: Parsed) -> tuple[list[str], DataError | None]:
    """Name the columns by their values, and give the error of those that are left in doubt."""
    unknown = [*AXES, *[""] * (parsed.width - 3)]
    if parsed.width not in (4, 6, 7, 9, 10):
        return unknown, None
    try:
        extra = floats(parsed.read(range(3, parsed.width)))
    except DataError as error:
        example = override("columns", [name or "_" for name in unknown])
        return unknown, DataError(f"{error}; name its columns, with _ for one to skip, as in {example}")
    first, *others = choices = naming.readings(extra)
    if others and [*AXES, *first] != parsed.presumed:
        agreed = [name if name == other and name in naming.NORMAL else "" for name, other in zip(*choices, strict=True)]
        return [*AXES, *agreed], naming.ambiguity_error(extra, choices)
    return [*AXES, *first], None


def _names(parsed: Parsed, columns: Columns | None, remarks: list[str]) -> tuple[list[str], DataError | None]:
    if columns is None or isinstance(columns, Mapping):
        return _guessed_names(parsed) if parsed.names is None else (list(parsed.names), None)
    if parsed.names is None:
        if (names := naming.fitting_names(columns, parsed.width, parsed.width)) is None:
            raise naming.misfit_error(columns, parsed.width)
        return names, None
    names, is_followed = naming.renamed(parsed.names, columns)
    if not is_followed:
        remarks.append(f"it names its own columns ({', '.join(parsed.names)[:80]}), which go before data.columns")
    return names, None


def _located(parsed: Parsed, vertices: Coordinates) -> NDArray[np.bool_] | None:
    """Mark the points that have a position, unless all have. Cameras and scanners write NaN where they saw nothing."""
    if (is_finite := np.isfinite(vertices)).all():
        return None
    is_located: NDArray[np.bool_] = np.asarray(is_finite.all(axis=1))
    is_empty = ~is_located if parsed.is_scan else np.asarray(np.isnan(vertices).all(axis=1))
    finite(vertices if parsed.triangles is not None else np.where(is_empty[:, None], 0, vertices), error=parsed.error)
    if not is_located.any():
        raise DataError("all its points are NaN")
    return is_located


class _Sources:
    """The file's fields by name, of which each is handed out once."""

    def __init__(self, parsed: Parsed, names: Sequence[str]) -> None:
        self._read, self._arrays = parsed.read, dict(parsed.arrays)
        self._columns: dict[str, int] = {}
        for at, name in enumerate(names):
            if name != "_":
                self._columns[name if name and name not in self._columns else f"column {at + 1}"] = at
        for axis in AXES:
            del self._columns[axis]

    def left(self) -> list[str]:
        return [*self._columns, *self._arrays]

    def take(self, *titles: str) -> Load:
        if titles[0] in self._arrays:
            return self._arrays.pop(titles[0])
        return functools.partial(self._read, [self._columns.pop(title) for title in titles])

    def called(self, name: str) -> str | None:
        readable = (title for title in self.left() if not is_garbled(title))
        return next((title for title in readable if field_name(title) == field_name(name)), None)

    def usual(self, name: str) -> Sequence[str]:
        """Find the titles of the normals, the colours or the labels, if there are any."""
        arrays = [(title,) for title in _ARRAY_NAMES[name] if title in self._arrays]
        spellings: Sequence[tuple[str, ...]] = TRIPLES.get(name) or [(title,) for title in LABEL_NAMES]
        found = arrays + [titles for titles in spellings if set(titles) <= self._columns.keys()]
        if name == "label" and not found:
            found = [(title,) for title in self.left() if _LIKE_A_LABEL.fullmatch(field_name(title))]
            return found[0] if len(found) == 1 else ()
        return found[0] if found else ()


def _field(name: str, title: str, load: Load, count: int, kept: NDArray[np.bool_] | None) -> tuple[NDArray[Any], int]:
    """Read and convert a field of the `kept` ones of `count` points, and count those that have no value."""
    array = load()
    if array.dtype.names or len(array) != count:
        raise DataError(f"{title!r} has shape {array.shape}, but there are {count} points")
    array = array.reshape(count, -1)
    if name in _WIDTHS:
        if array.shape[1] not in _WIDTHS[name]:
            raise DataError(f"{title!r} has {array.shape[1]} numbers a point, but a {name} has {_WIDTHS[name][0]}")
        array = array[:, :3]
    values, missing = array if kept is None else array[kept], 0
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        missing = int((~np.isfinite(values)).any(axis=1).sum())
    if missing == len(values):
        raise DataError(f"no point's {name} is a finite number")
    return _CONVERSIONS[name](values) if name in _CONVERSIONS else floats(values), missing


def to_shape(parsed: Parsed, columns: Columns | None = None, features: Collection[str] = ()) -> Shape:
    """Keep the points that have a position, and read their usual fields and any of `features` that the file has."""
    remarks: list[str] = []
    names, doubt = _names(parsed, columns, remarks)
    vertices = floats(parsed.read([names.index(axis) for axis in AXES])) if parsed.vertices is None else parsed.vertices
    if (kept := _located(parsed, vertices)) is not None:
        remarks.append(f"{(~kept).sum()} empty pixel(s) or point(s), whose position is not a number, were left out")

    sources, chosen = _Sources(parsed, names), columns if isinstance(columns, Mapping) else {}
    fields: dict[str, NDArray[Any] | DataError] = {}
    gaps, label_name = {}, None
    for name in dict.fromkeys([*chosen, *_CONVERSIONS, *features]):
        if name in _CONVERSIONS and name not in chosen:
            titles = sources.usual(name)
        else:
            titles = [title] if (title := sources.called(chosen.get(name, name))) else []
        if titles:
            label_name = titles[0] if name == "label" else label_name
            try:
                fields[name], missing = _field(name, titles[0], sources.take(*titles), len(vertices), kept)
            except DataError as error:
                fields[name], missing = error, 0
            if missing:
                gaps[name] = missing
        elif doubt:
            fields[name] = doubt
    if parsed.names is None and label_name and label_name not in parsed.arrays and names[-1] == label_name:
        label_name = f"column {len(names)}" if columns is None else label_name

    unused = [title if title.startswith("column ") else field_name(title) for title in sources.left()]
    return Shape(
        vertices if kept is None else vertices[kept],
        parsed.triangles,
        "; ".join([*parsed.remarks, *remarks]) or None,
        fields,
        gaps,
        kept,
        columns=[field_name(name) for name in names],
        unused=[name for name in unused if not (doubt and name.startswith("column "))],
        passed_over=parsed.passed_over,
        label_name=label_name,
    )


def how_to_name(shape: Shape, name: str) -> str:
    """Give the remedy for a field that was not found: the override that gives its name to what the file has."""
    if garbled := next(filter(is_garbled, shape.unused), None):
        return f"it has a field {garbled!r}{if_garbled(garbled)}"
    parts = TRIPLES[name][0] if name in TRIPLES else (name,)
    if len(shape.unused) < (len(parts) if set(shape.unused) <= set(shape.columns) else 1):
        return "it has " + ", ".join([*(each for each in shape.columns if each != "_"), *shape.unused])[:200]
    free = [at for at, each in enumerate(shape.columns) if each in shape.unused or f"column {at + 1}" in shape.unused]
    likely = next((each for each in shape.unused if _LIKE_A_LABEL.fullmatch(each)), shape.unused[-1])
    found = f"it has {', '.join(shape.unused)[:200]}"
    if name != "label" and len(shape.unused) > _FEW_FIELDS and not free:  # too many to guess among
        return found
    if len(free) < len(parts) or len(shape.columns) > 40:
        if likely.startswith("column "):
            return f"{found}; name its {len(shape.columns)} columns with data.columns"
        return f"{found}; if that is {likely}, add 'data.columns={{{as_word(name)}:{as_word(likely)}}}'"
    if name == "label" and likely in shape.columns:
        free = [shape.columns.index(likely)]
    places = dict(zip(free[-1:] if name == "label" else free, parts, strict=False))
    names = [places.get(at, each) for at, each in enumerate(shape.columns)]
    return f"{found}; say which is which, such as with {override('columns', names)}"
