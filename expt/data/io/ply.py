"""The PLY format: text, or binary of either byte order."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.data.geometry import Shape
from expt.data.io.columns import finite, named_fields, text_columns
from expt.data.io.faces import Group, counted_faces, grouped_by_size, numbered_face_error, triangles_of
from expt.data.io.text import Lines, count, split_binary
from expt.errors import DataError

_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
    "float16": "f2",
    "float32": "f4",
    "float64": "f8",
    **{f"{name}{8 * size}": f"{name[0]}{size}" for name in ("int", "uint") for size in (1, 2, 4, 8)},
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CORNERS = ("vertex_indices", "vertex_index")


@dataclass(frozen=True)
class _Property:
    name: str
    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # of a list


@dataclass(frozen=True)
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.properties]

    def axes(self) -> list[int]:
        if not {"x", "y", "z"} <= set(self.names) or any(each.length_type is not None for each in self.properties):
            raise DataError(f"its vertices need x, y and z and no list, but have {', '.join(self.names)[:80]}")
        return [self.names.index(axis) for axis in "xyz"]

    def corners(self) -> int:
        for place, each in enumerate(self.properties):
            if each.name in _CORNERS and each.length_type is not None and each.type.kind in "iu":
                return place
        raise DataError("its faces have no list of whole numbers called vertex_indices")

    def cut_off(self) -> DataError:
        return DataError(f"it is cut off: the header promises {self.count} of {self.name!r}, which it does not hold")


def _header(lines: Lines) -> tuple[list[_Element], str, int]:
    """The elements that have any rows, the byte order, and the index of the line after the header."""
    start = next((i for i, text in enumerate(lines.texts[:10]) if text.lower() == "ply"), None)
    if start is None:
        raise DataError("it does not start with the word ply")
    elements: list[_Element] = []
    order = None
    for index in range(start + 1, len(lines.texts)):
        match lines.texts[index].lower().split():
            case ["comment" | "obj_info", *_]:
                pass
            case ["format", form, _] if form in _BYTE_ORDERS:
                order = _BYTE_ORDERS[form]
            case ["element", name, number] if order and name not in [each.name for each in elements]:
                elements.append(_Element(name, count(lines, index, number)))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append(_Property(name, np.dtype(f"{order}{_TYPES[kind]}")))
            case ["property", "list", length, kind, name] if elements and {length, kind} <= _TYPES.keys():
                if _TYPES[length][0] == "f":
                    raise lines.error(index, "the length of a list must be a whole number")
                types = (np.dtype(f"{order}{_TYPES[each]}") for each in (kind, length))
                elements[-1].properties.append(_Property(name, *types))
            case ["end_header"] if order:
                if not any(each.name == "vertex" and each.count for each in elements):
                    raise DataError("it has no vertices")
                return [each for each in elements if each.count], order, index + 1
            case _:
                raise lines.error(index, f"expected a line of a PLY header, found {lines.texts[index][:60]!r}")
    raise DataError("it is cut off: the header has no end_header")


def _read_text(lines: Lines, elements: list[_Element], first: int) -> Shape:
    parts = {}
    for element in elements:
        parts[element.name] = element, range(first, first + element.count)
        first += element.count
        if first > len(lines.texts):
            raise element.cut_off()
    if first < len(lines.texts):
        raise lines.error(first, "there are more lines than the header counts")
    element, rows = parts["vertex"]
    vertices = lines.numbers(rows, element.axes(), np.float64, "a vertex")
    if len(lines.texts[rows[-1]].split()) < len(element.properties):
        raise lines.error(rows[-1], f"it is cut off: a vertex has {len(element.properties)} values")
    fields = named_fields(element.names, text_columns(lines, rows))
    if "face" not in parts:
        return Shape(vertices, fields=fields)
    element, rows = parts["face"]
    if any(each.length_type is not None for each in element.properties[: element.corners()]):
        raise DataError("its faces have another list before vertex_indices; save it as binary, or without that list")
    return Shape(vertices, counted_faces(lines, rows, vertices, element.corners()), fields=fields)


def _row(element: _Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int]:
    """The values of each property in the row at `at`, and where the next row starts."""
    values = []
    try:
        for each in element.properties:
            length = 1
            if each.length_type is not None:
                length = int(np.frombuffer(data, each.length_type, 1, at)[0])
                at += each.length_type.itemsize
            if not 0 <= length <= len(data):
                raise element.cut_off()
            values.append(np.frombuffer(data, each.type, length, at))
            at += length * each.type.itemsize
    except ValueError:
        raise element.cut_off() from None
    return values, at


def _even_rows(element: _Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int] | None:
    """Each property as one array, if all rows are laid out like the first. Nothing is copied."""
    first, after = _row(element, data, at)
    stride = after - at
    end = at + stride * element.count
    if end > len(data):
        return None
    columns = []
    for each, values in zip(element.properties, first, strict=True):
        if each.length_type is not None:
            if (np.ndarray(element.count, each.length_type, data, at, (stride,)) != len(values)).any():
                return None
            at += each.length_type.itemsize
        columns.append(np.ndarray((element.count, len(values)), each.type, data, at, (stride, each.type.itemsize)))
        at += values.nbytes
    return columns, end


def _read_binary(elements: list[_Element], data: memoryview) -> Shape:
    at = 0
    groups: list[Group] = []
    for element in elements:
        least = sum(
            (each.type if each.length_type is None else each.length_type).itemsize for each in element.properties
        )
        if element.count * least > len(data) - at:
            raise element.cut_off()
        if element.name == "vertex":
            names, axes = element.names, element.axes()
        if even := _even_rows(element, data, at):
            columns, at = even
            if element.name == "vertex":
                of_vertices = columns
            elif element.name == "face":
                groups = [(range(element.count), columns[element.corners()].astype(np.int64))]
            continue
        polygons = []
        for _ in range(element.count):
            values, at = _row(element, data, at)
            if element.name == "face":
                polygons.append(values[element.corners()].astype(np.int64).tolist())
        groups += grouped_by_size(range(len(polygons)), polygons)
    if bytes(data[at:]).strip(b" \t\r\n\0\x1a"):
        raise DataError(f"it holds {len(data) - at} bytes more than its header describes")
    vertices = finite(np.hstack([of_vertices[axis] for axis in axes]))
    fields = named_fields(names, lambda which: np.hstack([of_vertices[column] for column in which]))
    return Shape(vertices, triangles_of(groups, vertices, numbered_face_error), fields=fields)


def read_ply(content: bytes) -> Shape:
    parts = split_binary(content, b"end_header")
    if parts and any(re.match(r"format\s+binary", text, re.IGNORECASE) for text in parts[0].texts):
        return _read_binary(_header(parts[0])[0], parts[1])
    lines = Lines(content)
    elements, order, first = _header(lines)
    if order != "=":
        raise DataError("it is cut off after its header, or its binary data was saved as text")
    return _read_text(lines, elements, first)
