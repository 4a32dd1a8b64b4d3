"""The PLY format: text, or binary of either byte order."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.columns import ReadColumns
from expt.formats.faces import Group, counted_faces, grouped_by_size, numbered_face_error, triangles_of
from expt.formats.fields import Parsed
from expt.formats.limits import check_count
from expt.formats.ply_header import Element, Header, read_header
from expt.formats.ply_labels import without_label_colours
from expt.formats.text import Lines, split_binary
from expt.formats.values import as_declared, finite, floats
from expt.formats.wrapping import Item, one_row_a_line


def _parsed(header: Header, read: ReadColumns, **found: Any) -> Parsed:
    vertex = next(each for each in header.elements if each.name == "vertex")
    passed_over = [
        f"{element.name} properties ({', '.join(names)})"
        for element in header.elements
        if element.name in ("face", "tristrips")
        and (names := [each.name for each in element.properties if each.length_type is None or element.name != "face"])
    ]
    parsed = Parsed(read, len(vertex.names), vertex.names, is_scan=header.is_grid, passed_over=passed_over, **found)
    return without_label_colours(parsed, vertex)


def _items(element: Element) -> list[Item]:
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
        triangles = counted_faces(lines, face_rows, finite(vertices, error=error), face.corners())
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
        return _read_lines(one_row_a_line(lines, header.end, list(tables.values())), header)
    except DataError as error:
        raise cause or error from None


def _row(element: Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int]:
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


def _even_rows(element: Element, data: memoryview, at: int) -> tuple[list[NDArray[Any]], int] | None:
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


def _read_binary(header: Header, data: memoryview) -> Parsed:
    at = 0
    groups: list[Group] = []
    for element in header.elements:
        least = sum(
            (each.type if each.length_type is None else each.length_type).itemsize for each in element.properties
        )
        if element.count * least > len(data) - at:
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
        rows = []
        for _ in range(element.count):
            values, at = _row(element, data, at)
            if element.name == "face":
                rows.append(values[element.corners()].astype(np.int64).tolist())
            elif element.name == "vertex":
                rows.append([each[0] if len(each) else 0 for each in values])
        if element.name == "vertex":
            kinds = (each.type for each in element.properties)
            of_vertices = [
                np.array(each, kind)[:, None] for each, kind in zip(zip(*rows, strict=True), kinds, strict=True)
            ]
        else:
            groups += grouped_by_size(range(len(rows)), rows)
    if bytes(data[at:]).strip(b" \t\r\n\0\x1a"):
        raise DataError(f"it holds {len(data) - at} bytes more than its header describes")

    def read(which: Sequence[int]) -> NDArray[Any]:
        return np.hstack([of_vertices[column] for column in which])

    vertices = finite(read(axes)) if groups else floats(read(axes))
    return _parsed(header, read, vertices=vertices, triangles=triangles_of(groups, vertices, numbered_face_error))


def read_ply(content: bytes) -> Parsed:
    parts = split_binary(content, b"end_header")
    if parts and any(re.match(r"format\s+binary", text, re.IGNORECASE) for text in parts[0].texts):
        return _read_binary(read_header(parts[0]), parts[1])
    lines = Lines(content)
    if not (header := read_header(lines)).is_text:
        raise DataError("it is cut off after its header, or its binary data was saved as text")
    return _read_text(lines, header)
