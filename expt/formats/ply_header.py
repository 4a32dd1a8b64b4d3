"""A PLY file's header: its elements and their properties."""

import difflib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from expt.errors import DataError
from expt.formats.text import Lines, count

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
_KEYWORDS = ("format", "element", "property", "end_header")
_CORNERS = ("vertex_indices", "vertex_index")


@dataclass(frozen=True)
class Property:
    name: str
    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # of a list


@dataclass(frozen=True)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [each.name if each.length_type is None else "_" for each in self.properties]

    def axes(self) -> list[int]:
        if not {"x", "y", "z"} <= set(self.names):
            raise DataError(f"its vertices need x, y and z, but have {', '.join(self.names)[:80]}")
        return [self.names.index(axis) for axis in "xyz"]

    def corners(self) -> int:
        for place, each in enumerate(self.properties):
            if each.name in _CORNERS and each.length_type is not None and each.type.kind in "iu":
                return place
        raise DataError("its faces have no list of whole numbers called vertex_indices")

    def cut_off(self) -> DataError:
        return DataError(f"it is cut off: the header promises {self.count} of {self.name!r}, which it does not hold")


@dataclass(frozen=True)
class Header:
    elements: list[Element]  # those that have any rows
    is_text: bool
    end: int  # the index of the line after it
    is_grid: bool  # a camera's, as PCL and range scanners write one
    has_prose: bool


def _is_prose(words: list[str]) -> bool:
    """Old exporters write their remarks without `comment`. A line that is only mistyped must not pass for one."""
    is_typed = len(words) > 1 and words[1] in (*_TYPES, "list")
    return not is_typed and not difflib.get_close_matches(words[0], _KEYWORDS, cutoff=0.8)


def read_header(lines: Lines) -> Header:
    start = next((i for i, text in enumerate(lines.texts[:10]) if text.lower() == "ply"), None)
    if start is None:
        raise DataError("it does not start with the word ply")
    elements: list[Element] = []
    order, is_grid, has_prose = None, False, False
    for index in range(start + 1, len(lines.texts)):
        match lines.texts[index].lower().split():
            case ["comment" | "obj_info", *words]:
                is_grid = is_grid or words[:1] == ["num_cols"]
            case ["format", form, *_] if form in _BYTE_ORDERS:
                order = _BYTE_ORDERS[form]
            case ["element", name, number] if order and name not in [each.name for each in elements]:
                elements.append(Element(name, count(lines, index, number)))
            case ["property", kind, name, *more] if elements and kind in _TYPES and "property" not in more:
                elements[-1].properties.append(Property(" ".join([name, *more]), np.dtype(f"{order}{_TYPES[kind]}")))
            case ["property", "list", length, kind, name] if elements and {length, kind} <= _TYPES.keys():
                if _TYPES[length][0] == "f":
                    raise lines.error(index, "the length of a list must be a whole number")
                types = (np.dtype(f"{order}{_TYPES[each]}") for each in (kind, length))
                elements[-1].properties.append(Property(name, *types))
            case ["end_header"] if order:
                if not any(each.name == "vertex" and each.count for each in elements):
                    raise DataError("it has no vertices")
                is_grid = is_grid or any(each.name == "camera" for each in elements)
                filled = [each for each in elements if each.count and (each.properties or each.name == "vertex")]
                return Header(filled, order == "=", index + 1, is_grid, has_prose)
            case words if _is_prose(words):
                has_prose = True
            case _:
                raise lines.error(index, f"expected a line of a PLY header, found {lines.texts[index][:60]!r}")
    raise DataError("it is cut off: the header has no end_header")
