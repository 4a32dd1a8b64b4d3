"""The OFF mesh format, with colours, normals, polygons, no keyword, and ModelNet40's `OFF700 664 0`."""

import re

import numpy as np

from expt.data.geometry import Shape
from expt.data.io.columns import Fields, named_fields, text_columns
from expt.data.io.faces import counted_faces
from expt.data.io.text import Lines
from expt.errors import DataError

_KEYWORD = re.compile(r"(?:ST)?(?P<colours>C?)(?P<normals>(?-i:N)?)(?P<dimensions>4?(?-i:n)?)OFF", re.IGNORECASE)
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
    if not (counts := _COUNTS.fullmatch(text)):
        raise lines.error(at, f"expected OFF and the numbers of vertices and faces, found {lines.texts[at][:60]!r}")
    return int(counts[1]), int(counts[2]), at + 1


def _fields(lines: Lines, rows: range) -> Fields:
    """The keyword says what follows a vertex's coordinates: N a normal, then C a colour."""
    keyword = _KEYWORD.match(lines.texts[0])
    names = ["x", "y", "z"]
    if keyword:
        names += ["nx", "ny", "nz"] * bool(keyword["normals"]) + ["r", "g", "b"] * bool(keyword["colours"])
    return named_fields(names, text_columns(lines, rows))


def read_off(content: bytes) -> Shape:
    if re.match(rb"\s*\w*OFF\s+BINARY", content):
        raise DataError("binary OFF cannot be read; save it as text")
    lines = Lines(content)
    vertex_count, face_count, first = _header(lines)
    surplus = len(lines.texts) - first - vertex_count - face_count
    if surplus < 0:
        raise DataError(
            f"it is cut off: the header promises {vertex_count} vertices and {face_count} faces, "
            f"but {len(lines.texts) - first} lines follow"
        )
    if not vertex_count:
        raise DataError("it has no vertices")
    rows = range(first, first + vertex_count)
    vertices = lines.numbers(rows, range(3), np.float64, "a vertex: x y z")
    faces = range(first + vertex_count, first + vertex_count + face_count)
    remark = f"{surplus} line(s) after the last face that the header counts were left out" if surplus else None
    return Shape(vertices, counted_faces(lines, faces, vertices), remark, _fields(lines, rows))
