"""The PLY format: text, or binary of either byte order."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats import meshes
from expt.formats.fields import Parsed, ReadColumns, as_declared, finite, floats
from expt.formats.limits import check_count
from expt.formats.pcd import channels_of
from expt.formats.text import Lines, count, split_binary

_SIZED = {f"{name}{8 * size}": f"{name[0]}{size}" for name in ("int", "uint") for size in (1, 2, 4, 8)}
_FLOATS = {"float": "f4", "double": "f8", "float16": "f2", "float32": "f4", "float64": "f8"}
_WHOLE = {"char": 1, "short": 2, "int": 4, "long": 8, "longlong": 8}  # the format has no long, but PCL writes it
_TYPES = {
    **{name: f"i{size}" for name, size in _WHOLE.items()},
    **{f"{sign}{name}": f"u{size}" for name, size in _WHOLE.items() for sign in ("u", "unsigned_")},
    "bool": "u1",
    "half": "f2",
    **_SIZED,
    **_FLOATS,
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_KEYWORDS = ("format", "element", "property", "end_header")
_CORNERS = ("vertex_indices", "vertex_index")
SCAN_MESH, LABEL_MESH = "_vh_clean_2.ply", "_vh_clean_2.labels.ply"
COLOURS_ARE_LABELS = (
    "it is a label mesh of ScanNet, whose colours show the labels and must not reach a model; "
    "the true colours are in the scan's _vh_clean_2.ply"
)
_CHANNELS = ["red", "green", "blue"]
_PROPERTIES = ["x", "y", "z", *_CHANNELS, "alpha", "label"]
_LEGEND = {1: (174, 199, 232), 2: (152, 223, 138)}  # wall and floor, which tell such a mesh that was saved anew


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
    """Whether a header's line is a remark without `comment`, as old exporters write, and not just mistyped."""
    is_typed = len(words) > 1 and words[1] in (*_TYPES, "list")
    return not is_typed and not difflib.get_close_matches(words[0], _KEYWORDS, cutoff=0.8)


def _read_header(lines: Lines) -> Header:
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


def _has_one_colour_a_label(labels: NDArray[Any], colours: NDArray[Any]) -> bool:
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.array_equal(colours, colours[first][inverse])


def _refuse() -> NoReturn:
    raise DataError(COLOURS_ARE_LABELS)


def _without_label_colours(parsed: Parsed, vertex: Element) -> Parsed:
    """Withhold the colours of ScanNet's label meshes, which a model would copy its labels from.

    It goes by the content, as a file may be renamed. Other clouds with one colour for each class keep them.
    """
    names = vertex.names
    label = next((name for name in ("label", "scalar_label") if name in names), None)
    if label is None or not set(_CHANNELS) <= set(names):
        return parsed
    try:
        labels, colours = parsed.read([names.index(label)])[:, 0], parsed.read(list(map(names.index, _CHANNELS)))
    except DataError:  # which the field will report, if it is used
        return parsed
    matches = [(colours[labels == code] == colour).all() for code, colour in _LEGEND.items() if code in labels]
    is_as_released = names == _PROPERTIES and vertex.properties[-1].type.str[1:] == "u2"
    follows_legend = bool(matches) and all(matches)
    if not (follows_legend or (is_as_released and _has_one_colour_a_label(labels, colours))):
        return parsed
    hidden = ["_" if name in (*_CHANNELS, "alpha") else name for name in names]
    return dataclasses.replace(parsed, names=hidden, arrays={"colour": _refuse})


def _packed_colours(read: ReadColumns, at: int, kind: np.dtype[Any]) -> NDArray[np.uint8]:
    """Unpack the colours of a file that was converted from PCD field by field."""
    if (values := read([at])).dtype != kind and not np.isfinite(values).all():
        raise DataError("its packed colours were lost when they were written as text; save it as binary")
    return channels_of(values.astype(kind.newbyteorder("<")))


def _parsed(header: Header, read: ReadColumns, **found: Any) -> Parsed:
    vertex = next(each for each in header.elements if each.name == "vertex")
    passed_over = [
        f"{element.name} properties ({', '.join(names)})"
        for element in header.elements
        if element.name in ("face", "tristrips")
        and (names := [each.name for each in element.properties if each.length_type is None or element.name != "face"])
    ]
    parsed = Parsed(read, len(vertex.names), vertex.names, is_scan=header.is_grid, passed_over=passed_over, **found)
    if packed := next((name for name in ("rgb", "rgba") if name in vertex.names and "red" not in vertex.names), None):
        at, names = vertex.names.index(packed), ["_" if name == packed else name for name in vertex.names]
        colours = functools.partial(_packed_colours, read, at, vertex.properties[at].type)
        return dataclasses.replace(parsed, names=names, arrays={"colour": colours})
    return _without_label_colours(parsed, vertex)


def _items(element: Element) -> list[meshes.Item]:
    corners = element.corners() if element.name == "face" else None
    return [
        "number" if each.length_type is None else "list" if at == corners else "unused list"
        for at, each in enumerate(element.properties)
    ]


def _read_lines(lines: Lines, header: Header) -> Parsed:
    parts, first = {}, header.end
    for element in header.elements:
        parts[element.name] = element, range(first, first + element.count)
        first += element.count
        if first > len(lines.texts):
            raise element.cut_off()
    if first < len(lines.texts):
        raise lines.error(first, "there are more lines than the header counts")
    vertex, rows = parts["vertex"]
    axes, width = vertex.axes(), len(vertex.properties)
    table = lines.table(rows, width)
    columns, widths = lines.columns(rows, table=table), lines.widths(rows) if table is None else np.array([width])
    if (is_odd := (widths != width) if header.has_prose else (widths < width)).any():
        at = int(is_odd.argmax())
        cause = "it is cut off: " if rows[at] == len(lines.texts) - 1 and widths[at] < width else ""
        raise lines.error(rows[at], f"{cause}a vertex has {width} values, but this one has {widths[at]}")

    def read(which: Sequence[int]) -> NDArray[Any]:
        return as_declared(columns(which), [vertex.properties[each].type for each in which])

    def error(index: int, cause: str) -> DataError:
        return lines.error(rows[index], cause)

    vertices, triangles = columns(axes), None
    if "face" in parts:
        face, face_rows = parts["face"]
        triangles = meshes.counted_faces(lines, face_rows, finite(vertices, error=error), face.corners())
    return _parsed(header, read, vertices=vertices, triangles=triangles, error=error)


def _read_text(lines: Lines, header: Header) -> Parsed:
    tables = {element.name: (element.count, _items(element)) for element in header.elements}
    faces = tables["face"][1] if "face" in tables else ["list"]
    cause = None
    if "unused list" not in (*tables["vertex"][1], *faces[: faces.index("list")]):  # which would shift the columns
        try:
            return _read_lines(lines, header)
        except DataError as error:
            cause = error
    if not tables["vertex"][1]:
        raise cause or DataError("its vertices have no properties")
    try:
        return _read_lines(meshes.one_row_a_line(lines, header.end, list(tables.values())), header)
    except DataError as error:
        raise cause or error from None


def _row(element: Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int]:
    """Read the values of each property in the row at `at`, and find where the next row starts."""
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


def _even_rows(element: Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int] | None:
    """View each property as one array, if all rows are laid out like the first."""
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


def _uneven_rows(element: Element, data: memoryview, at: int) -> tuple[list[list[Any]], int]:
    rows = []
    for _ in range(element.count):
        values, at = _row(element, data, at)
        if element.name == "face":
            rows.append(values[element.corners()].astype(np.int64).tolist())
        elif element.name == "vertex":
            rows.append([each[0] if len(each) else 0 for each in values])
    return rows, at


def _read_binary(header: Header, data: memoryview) -> Parsed:
    at = 0
    groups: list[meshes.Group] = []
    for element in header.elements:
        firsts = (each.type if each.length_type is None else each.length_type for each in element.properties)
        if element.count * sum(kind.itemsize for kind in firsts) > len(data) - at:
            raise element.cut_off()
        check_count(element.count, f"of {element.name!r}")
        if element.name == "vertex":
            axes = element.axes()
        if even := _even_rows(element, data, at):
            columns, at = even
            if element.name == "vertex":
                of_vertices = columns
            elif element.name == "face":
                groups = [(range(element.count), columns[element.corners()].astype(np.int64))]
            continue
        rows, at = _uneven_rows(element, data, at)
        if element.name == "vertex":
            pairs = zip(zip(*rows, strict=True), element.properties, strict=True)
            of_vertices = [np.array(column, each.type)[:, None] for column, each in pairs]
        else:
            groups += meshes.grouped_by_size(range(len(rows)), rows)
    if bytes(data[at:]).strip(b" \t\r\n\0\x1a"):
        raise DataError(f"it holds {len(data) - at} bytes more than its header describes")

    def read(which: Sequence[int]) -> NDArray[Any]:
        return np.hstack([of_vertices[column] for column in which])

    vertices = finite(read(axes)) if groups else floats(read(axes))
    return _parsed(header, read, vertices=vertices, triangles=meshes.triangles_of(groups, vertices))


def read_ply(content: bytes) -> Parsed:
    parts = split_binary(content, b"end_header")
    if parts and any(re.match(r"format\s+binary", text, re.IGNORECASE) for text in parts[0].texts):
        return _read_binary(_read_header(parts[0]), parts[1])
    lines = Lines(content)
    if not (header := _read_header(lines)).is_text:
        raise DataError("it is cut off after its header, or its binary data was saved as text")
    return _read_text(lines, header)
