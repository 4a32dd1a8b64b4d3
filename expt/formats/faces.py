"""Polygons, as the mesh formats list them, into triangles."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from expt.errors import DataError
from expt.formats.geometry import Coordinates, Indices, triangulate
from expt.formats.text import Lines

# Polygons with equal numbers of corners: where each stands in the file, and its vertices.
Group = tuple[Sequence[int], Indices]


def numbered_face_error(index: int, cause: str) -> DataError:
    return DataError(f"face {index + 1}: {cause}")


def triangles_of(
    groups: Iterable[Group], vertices: Coordinates, error: Callable[[int, str], DataError], first: int = 0
) -> Indices | None:
    """None if there are only points and edges. The file numbers its vertices from `first`."""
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
    """From lines that give a number of corners in `column`, and then their indices."""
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
