"""The OFF mesh format, with colours, normals, polygons, no keyword, and ModelNet40's `OFF700 664 0`."""

import contextlib
import itertools
import re

import numpy as np

from expt.errors import DataError
from expt.formats.columns import AXES, COLOUR, NORMAL
from expt.formats.faces import counted_faces
from expt.formats.fields import Parsed
from expt.formats.text import Lines
from expt.formats.wrapping import Item, one_row_a_line

_KEYWORD = re.compile(r"(?P<fields>(?:ST|C|(?-i:N)){0,3})(?P<dimensions>4?(?-i:n)?)OFF", re.IGNORECASE)
_COUNTS = re.compile(r"([0-9]{1,18})\s+([0-9]{1,18})(?:\s+[0-9]+)?")


def _header(lines: Lines) -> tuple[int, int, int]:
    """The numbers of vertices and faces, and the index of the first vertex's line."""
    if not lines.texts:
        raise DataError("it holds nothing but comments")
    at, text = 0, lines.texts[0]
    if keyword := _KEYWORD.match(text):
        if keyword["dimensions"]:
            kind = "n-dimensional" if "n" in keyword["dimensions"] else "4-D"
            raise lines.error(0, f"{keyword[0]} is a {kind} mesh, and only 3-D meshes can be read")
        text = text[keyword.end() :].strip()
        if not text and len(lines.texts) > 1:
            at, text = 1, lines.texts[1]
    if len(text.split()) == 1 and _COUNTS.fullmatch(apart := " ".join([text, *lines.texts[at + 1 : at + 3]])):
        at, text = at + 2, apart
    if not (counts := _COUNTS.fullmatch(text)):
        raise lines.error(at, f"expected OFF and the numbers of vertices and faces, found {lines.texts[at][:60]!r}")
    return int(counts[1]), int(counts[2]), at + 1


def _read_rows(lines: Lines, names: list[str], vertex_count: int, face_count: int, first: int) -> Parsed:
    surplus = len(lines.texts) - first - vertex_count - face_count
    if surplus < 0:
        raise DataError(
            f"it is cut off: the header promises {vertex_count} vertices and {face_count} faces, "
            f"but {len(lines.texts) - first} lines follow"
        )
    rows = range(first, first + vertex_count)
    vertices = lines.numbers(rows, range(3), np.float64, "a vertex: x y z")
    triangles = counted_faces(lines, range(rows.stop, rows.stop + face_count), vertices)
    remarks = [f"{surplus} line(s) after the last face that the header counts were left out"] * bool(surplus)
    width = max(len(names), min(len(lines.texts[row].split()) for row in (rows[0], rows[-1])))
    return Parsed(
        lines.columns(rows),
        width,
        names + ["_" if "r" in names else ""] * (width - len(names)),
        vertices,
        triangles,
        remarks=remarks,
    )


def read_off(content: bytes) -> Parsed:
    if re.match(rb"\s*\w*OFF\s+BINARY", content):
        raise DataError("binary OFF cannot be read; save it as text")
    lines = Lines(content)
    vertex_count, face_count, first = _header(lines)
    if not vertex_count:
        raise DataError("it has no vertices")
    # The keyword says what follows a vertex's coordinates: N a normal, then C a colour, then ST a place in a texture.
    keyword = _KEYWORD.match(lines.texts[0])
    fields = keyword["fields"].upper() if keyword else ""
    normals, colours, texture = (each in fields for each in ("N", "C", "ST"))
    names = [*AXES, *NORMAL * normals, *COLOUR * colours]
    if fields.startswith("NC"):  # MeshLab's own keyword, and its own order
        names = [*AXES, *COLOUR, "_", *NORMAL]
    try:
        return _read_rows(lines, names, vertex_count, face_count, first)
    except DataError as error:
        cause = error
    width = len(names) + 2 * texture
    number: list[Item] = ["number"]
    vertex_layouts: list[list[Item]] = [number * width, *[number * (width + 1)] * colours, [*number * 3, "rest"]]
    face_layouts: list[list[Item]] = [["list"], ["list", "rest"]]  # a face's colour runs to the end of its line
    for vertex, face in itertools.product(vertex_layouts, face_layouts):
        with contextlib.suppress(DataError):
            rows = one_row_a_line(lines, first, [(vertex_count, vertex), (face_count, face)])
            return _read_rows(rows, names, vertex_count, face_count, first)
    if len(lines.texts) - first > vertex_count + face_count:  # its rows are wrapped, so the lines are not at fault
        rows = one_row_a_line(lines, first, [(vertex_count, vertex_layouts[0]), (face_count, face_layouts[1])])
        _read_rows(rows, names, vertex_count, face_count, first)
    raise cause
