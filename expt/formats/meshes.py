"""The mesh formats OFF, OBJ and STL, and what they share with PLY: lists of polygons, and rows that are wrapped."""

import codecs
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from expt._base.text import is_garbled
from expt.errors import DataError
from expt.formats.fields import AXES, COLOUR, NORMAL, Load, Parsed, finite
from expt.formats.geometry import Coordinates, Indices, triangulate
from expt.formats.text import Lines, count

# Polygons with equal numbers of corners: where each stands in the file, and its vertices.
Group = tuple[Sequence[int], Indices]
# One number; a count and as many more; such a list, of which only the count is kept; what is left of the line.
Item = Literal["number", "list", "unused list", "rest"]
_OFF_KEYWORD = re.compile(r"(?P<fields>(?:ST|C|(?-i:N)){0,3})(?P<dimensions>4?(?-i:n)?)OFF", re.IGNORECASE)
_OFF_COUNTS = re.compile(r"([0-9]{1,18})\s+([0-9]{1,18})(?:\s+[0-9]+)?")
_CORNER = re.compile(r"(?<!\S)([-+]?[0-9]{1,18})(?:/[-+]?[0-9]*(?:/([-+]?[0-9]*))?)?(?!\S)")
_STL_HEADER, _FACET = 84, 50


def _face_error(index: int, cause: str) -> DataError:
    return DataError(f"face {index + 1}: {cause}")


def triangles_of(
    groups: Iterable[Group], vertices: Coordinates, error: Callable[[int, str], DataError] = _face_error, first: int = 0
) -> Indices | None:
    """Turn polygons into triangles, or None if all are points and edges. The file numbers vertices from `first`."""
    parts = []
    for places, polygons in groups:
        if (outside := (polygons < 0) | (polygons >= len(vertices))).any():
            cause = f"a face names a vertex outside {first} to {len(vertices) - 1 + first}"
            raise error(places[int(outside.any(axis=1).argmax())], cause)
        if polygons.shape[1] >= 3:
            parts.append(triangulate(vertices, polygons))
    return np.concatenate(parts) if parts else None


def grouped_by_size(places: Sequence[int], polygons: Sequence[Sequence[int]]) -> list[Group]:
    members: dict[int, list[int]] = {}
    for number, polygon in enumerate(polygons):
        members.setdefault(len(polygon), []).append(number)
    return [
        ([places[i] for i in numbers], np.array([polygons[i] for i in numbers], np.int64))
        for _, numbers in sorted(members.items())
    ]


def counted_faces(lines: Lines, faces: range, vertices: Coordinates, column: int = 0) -> Indices | None:
    """Read faces from lines that give a number of corners in `column`, and then their indices."""
    if not faces:
        return None
    if lines.texts[faces[0]].startswith("3") and not column:
        with contextlib.suppress(DataError):  # most meshes hold only triangles, which need one pass
            table = lines.numbers(faces, range(4), np.int64, "a triangle")
            if (table[:, 0] == 3).all():
                return triangles_of([(faces, table[:, 1:])], vertices, lines.error)
    sizes = lines.numbers(faces, [column], np.int64, "a face: its number of corners, then their indices")[:, 0]
    groups = []
    for size in np.unique(sizes).tolist():
        places = (faces.start + np.flatnonzero(sizes == size)).tolist()
        if not 0 < size < len(lines.texts[places[0]]):
            raise lines.error(places[0], f"a face claims {size} corners, which its line does not hold")
        corners = range(column + 1, column + 1 + size)
        groups.append((places, lines.numbers(places, corners, np.int64, f"a face with {size} vertex indices")))
    return triangles_of(groups, vertices, lines.error)


class _Words:
    def __init__(self, lines: Lines, first: int) -> None:
        self._lines, self.line = lines, first - 1
        self._left: list[str] = []  # of the current line, the last first

    def are_spent(self) -> bool:
        return not self._left and self.line + 1 >= len(self._lines.texts)

    def _next(self) -> str:
        if self.are_spent():
            raise DataError("it is cut off: it holds fewer numbers than its header promises")
        if not self._left:
            self.line += 1
            self._left = self._lines.texts[self.line].split()[::-1]
        return self._left.pop()

    def take(self, item: Item) -> list[str]:
        if item == "rest":
            return [self._next() for _ in range(len(self._left))]
        word = self._next()
        members = [] if item == "number" else [self._next() for _ in range(count(self._lines, self.line, word))]
        return [word, *members] if item == "list" else [word]


def one_row_a_line(lines: Lines, first: int, tables: Sequence[tuple[int, Sequence[Item]]]) -> Lines:
    """Regroup the words from the line `first` on, as some programs wrap rows, or write several in one line.

    Each of `tables` has a number of rows, and what a row holds. No word may be left over.
    """
    words, texts, origins = _Words(lines, first), lines.texts[:first], list(range(first))
    for rows, items in tables:
        for _ in range(rows):
            texts.append(" ".join(word for item in items for word in words.take(item)))
            origins.append(words.line)
    if not words.are_spent():
        raise lines.error(words.line, "more numbers follow than the header counts")
    return lines.regrouped(texts, origins)


def _off_header(lines: Lines) -> tuple[int, int, int]:
    """Read the numbers of vertices and faces, and find the first vertex's line."""
    if not lines.texts:
        raise DataError("it holds nothing but comments")
    at, text = 0, lines.texts[0]
    if keyword := _OFF_KEYWORD.match(text):
        if keyword["dimensions"]:
            kind = "n-dimensional" if "n" in keyword["dimensions"] else "4-D"
            raise lines.error(0, f"{keyword[0]} is a {kind} mesh, and only 3-D meshes can be read")
        text = text[keyword.end() :].strip()
        if not text and len(lines.texts) > 1:
            at, text = 1, lines.texts[1]
    if len(text.split()) == 1 and _OFF_COUNTS.fullmatch(apart := " ".join([text, *lines.texts[at + 1 : at + 3]])):
        at, text = at + 2, apart
    if not (counts := _OFF_COUNTS.fullmatch(text)):
        raise lines.error(at, f"expected OFF and the numbers of vertices and faces, found {lines.texts[at][:60]!r}")
    return int(counts[1]), int(counts[2]), at + 1


def _off_rows(lines: Lines, names: list[str], vertex_count: int, face_count: int, first: int) -> Parsed:
    surplus = len(lines.texts) - first - vertex_count - face_count
    if surplus < 0:
        raise DataError(
            f"it is cut off: the header promises {vertex_count} vertices and {face_count} faces, "
            f"but {len(lines.texts) - first} lines follow"
        )
    rows = range(first, first + vertex_count)
    vertices = lines.numbers(rows, range(3), np.float64, "a vertex: x y z")
    triangles = counted_faces(lines, range(rows.stop, rows.stop + face_count), vertices)
    remarks = [f"{surplus} line(s) after the last face that the header counts were left out"] if surplus else []
    width = max(len(names), min(len(lines.texts[row].split()) for row in (rows[0], rows[-1])))
    further = ["_" if "r" in names else ""] * (width - len(names))  # after a colour comes its opacity
    return Parsed(lines.columns(rows), width, names + further, vertices, triangles, remarks=remarks)


def _off_names(fields: str) -> list[str]:
    """Name a vertex's numbers by the letters before OFF: N is a normal, and C a colour."""
    if fields.startswith("NC"):  # MeshLab's own keyword, and its own order
        return [*AXES, *COLOUR, "_", *NORMAL]
    return [*AXES, *(NORMAL if "N" in fields else ()), *(COLOUR if "C" in fields else ())]


def read_off(content: bytes) -> Parsed:
    """Read OFF, also with colours, normals, polygons, no keyword, or ModelNet40's `OFF700 664 0`."""
    if re.match(rb"\s*\w*OFF\s+BINARY", content):
        raise DataError("binary OFF cannot be read; save it as text")
    lines = Lines(content)
    vertex_count, face_count, first = _off_header(lines)
    if not vertex_count:
        raise DataError("it has no vertices")
    keyword = _OFF_KEYWORD.match(lines.texts[0])
    names = _off_names(fields := keyword["fields"].upper() if keyword else "")
    try:
        return _off_rows(lines, names, vertex_count, face_count, first)
    except DataError as error:
        cause = error

    number: list[Item] = ["number"]
    width = len(names) + (2 if "ST" in fields else 0)  # ST is a place in a texture
    widths = [width, width + 1] if "C" in fields else [width]
    vertex_layouts: list[list[Item]] = [*(number * each for each in widths), [*number * 3, "rest"]]
    face_layouts: list[list[Item]] = [["list"], ["list", "rest"]]  # a face's colour runs to the end of its line
    for vertex, face in itertools.product(vertex_layouts, face_layouts):
        with contextlib.suppress(DataError):
            rows = one_row_a_line(lines, first, [(vertex_count, vertex), (face_count, face)])
            return _off_rows(rows, names, vertex_count, face_count, first)
    if len(lines.texts) - first > vertex_count + face_count:  # its rows are wrapped, so the lines are not at fault
        rows = one_row_a_line(lines, first, [(vertex_count, vertex_layouts[0]), (face_count, face_layouts[1])])
        _off_rows(rows, names, vertex_count, face_count, first)
    raise cause


def _join_continued(texts: list[str]) -> None:
    for index in reversed([i for i, text in enumerate(texts[:-1]) if text.endswith("\\")]):
        if texts[index].startswith(("v", "f")):  # a Windows path may end in a backslash too
            texts[index], texts[index + 1] = f"{texts[index][:-1]} {texts[index + 1]}", "continued"


def read_obj(content: bytes) -> Parsed:
    """Read the vertices, colours, normals and faces of a Wavefront file, and pass over all else."""
    lines = Lines(content)
    _join_continued(lines.texts)
    rows: dict[str, list[int]] = {"v": [], "vn": [], "f": []}
    polygons, normals_pair_up = [], True
    for index, text in enumerate(lines.texts):
        keyword, *words = text.lower().split()
        if is_garbled(keyword):  # a vertex or a face may hide behind it
            raise lines.error(index, f"expected a keyword, found {text[:60]!r}")
        if keyword not in rows:
            continue
        rows[keyword].append(index)
        if keyword == "f":
            corners = _CORNER.findall(text)
            if len(corners) != len(words) or len(words) < 3:
                raise lines.error(index, f"expected a face of three or more vertex numbers, found {text[:60]!r}")
            numbers = (int(vertex) for vertex, _ in corners)
            # Negative numbers count back from the latest vertex.
            polygons.append([number - 1 if number >= 0 else number + len(rows["v"]) for number in numbers])
            normals_pair_up = normals_pair_up and all(normal in ("", vertex) for vertex, normal in corners)
    if not rows["v"]:
        raise DataError("it has no vertices: no line starts with v")
    vertices = lines.numbers(rows["v"], [1, 2, 3], np.float64, "a vertex: v x y z")
    arrays: dict[str, Load] = {}
    if len(lines.texts[rows["v"][0]].split()) >= 7:
        arrays["colour"] = functools.partial(lines.columns(rows["v"]), [4, 5, 6])
    if normals_pair_up and len(rows["vn"]) == len(vertices):
        arrays["normal"] = functools.partial(lines.columns(rows["vn"]), [1, 2, 3])
    triangles = triangles_of(grouped_by_size(rows["f"], polygons), vertices, lines.error, 1)
    passed_over = ["normals that do not pair up with the vertices"] if rows["vn"] and "normal" not in arrays else []
    return Parsed(lambda which: vertices[:, which], 3, AXES, vertices, triangles, arrays, passed_over=passed_over)


def _binary_stl(content: bytes) -> Coordinates:
    if len(content) < _STL_HEADER:
        raise DataError("it is cut off within its header")
    room = (len(content) - _STL_HEADER) // _FACET
    counts = {order: int(np.frombuffer(content, f"{order}u4", 1, 80)[0]) for order in "<>"}
    if 0 < counts["<"] < room and not content[_STL_HEADER + counts["<"] * _FACET :].strip(b"\0 "):
        room = counts["<"]  # some writers fill up their last block
    order = next((order for order, count in counts.items() if count == room), None)
    if order is None:
        cause = "it is cut off: " if counts["<"] > room else ""
        raise DataError(f"{cause}the header promises {counts['<']} triangles, but there is room for {room}")
    if not room:
        raise DataError("it has no triangles")
    corners = np.ndarray((room, 3, 3), f"{order}f4", content, _STL_HEADER + 12, (_FACET, 12, 4))
    return finite(corners.reshape(-1, 3))


def _text_stl(content: bytes) -> Coordinates:
    lines = Lines(content)
    keywords = [text.split(None, 1)[0].lower() for text in lines.texts]
    if "solid" not in keywords:
        raise DataError("it is not STL: no line starts with solid")
    if "endsolid" not in keywords[-2:] and not lines.texts[-1].lower().startswith("end solid"):
        raise lines.error(len(keywords) - 1, "it is cut off: endsolid is missing")
    rows = [index for index, keyword in enumerate(keywords) if keyword == "vertex"]
    if not rows:
        raise DataError("it has no triangles")
    for start in range(0, len(rows), 3):
        first = rows[start]
        if rows[start : start + 3] != [first, first + 1, first + 2] or keywords[first + 3] == "vertex":
            raise lines.error(first, "a facet needs exactly three vertices")
    return lines.numbers(rows, [1, 2, 3], np.float64, "a vertex: vertex x y z")


def read_stl(content: bytes) -> Parsed:
    # Binary files may start with "solid" too. Their count of triangles holds a zero byte, which text does not.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_text = is_utf16 or b"\0" not in content[: _STL_HEADER + _FACET]
    vertices = _text_stl(content) if is_text else _binary_stl(content)
    return Parsed(lambda which: vertices[:, which], 3, AXES, vertices, np.arange(len(vertices)).reshape(-1, 3))
