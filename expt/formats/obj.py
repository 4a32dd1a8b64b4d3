"""Wavefront OBJ: vertices, with colours if they follow, normals and faces. All else is passed over."""

import functools
import re

import numpy as np

from expt.errors import DataError
from expt.formats.columns import AXES
from expt.formats.faces import grouped_by_size, triangles_of
from expt.formats.fields import Load, Parsed
from expt.formats.text import Lines

_CORNER = re.compile(r"(?<!\S)([-+]?[0-9]{1,18})(?:/[-+]?[0-9]*(?:/([-+]?[0-9]*))?)?(?!\S)")


def _join_continued(texts: list[str]) -> None:
    for index in reversed([i for i, text in enumerate(texts[:-1]) if text.endswith("\\")]):
        if texts[index].startswith(("v", "f")):  # a Windows path may end in a backslash too
            texts[index], texts[index + 1] = f"{texts[index][:-1]} {texts[index + 1]}", "continued"


def read_obj(content: bytes) -> Parsed:
    lines = Lines(content)
    _join_continued(lines.texts)
    rows: dict[str, list[int]] = {"v": [], "vn": [], "f": []}
    polygons, normals_pair_up = [], True
    for index, text in enumerate(lines.texts):
        keyword, *words = text.lower().split()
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
    passed_over = ["normals that do not pair up with the vertices"] * bool(rows["vn"] and "normal" not in arrays)
    return Parsed(lambda which: vertices[:, which], 3, AXES, vertices, triangles, arrays, passed_over=passed_over)
