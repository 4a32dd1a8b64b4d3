"""The STL format: text, or binary of either byte order."""

import codecs

import numpy as np

from expt.errors import DataError
from expt.formats.columns import AXES
from expt.formats.fields import Parsed
from expt.formats.geometry import Coordinates
from expt.formats.text import Lines
from expt.formats.values import finite

_HEADER, _FACET = 84, 50


def _binary(content: bytes) -> Coordinates:
    if len(content) < _HEADER:
        raise DataError("it is cut off within its header")
    room = (len(content) - _HEADER) // _FACET
    counts = {order: int(np.frombuffer(content, f"{order}u4", 1, 80)[0]) for order in "<>"}
    if 0 < counts["<"] < room and not content[_HEADER + counts["<"] * _FACET :].strip(b"\0 "):
        room = counts["<"]  # some writers fill up their last block
    order = next((order for order, count in counts.items() if count == room), None)
    if order is None:
        cause = "it is cut off: " if counts["<"] > room else ""
        raise DataError(f"{cause}the header promises {counts['<']} triangles, but there is room for {room}")
    if not room:
        raise DataError("it has no triangles")
    corners = np.ndarray((room, 3, 3), f"{order}f4", content, _HEADER + 12, (_FACET, 12, 4))
    return finite(corners.reshape(-1, 3))


def _text(content: bytes) -> Coordinates:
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
    is_text = b"\0" not in content[: _HEADER + _FACET] or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    vertices = _text(content) if is_text else _binary(content)
    return Parsed(lambda which: vertices[:, which], 3, AXES, vertices, np.arange(len(vertices)).reshape(-1, 3))
