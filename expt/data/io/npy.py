"""NumPy's array formats, read without unpickling and without trusting the header's size."""

import io
import lzma
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from expt.data.geometry import Shape
from expt.data.io.columns import LABEL_NAMES, field_or_error, finite, named_fields, unnamed_fields
from expt.data.io.faces import numbered_face_error, triangles_of
from expt.data.limits import check_size
from expt.errors import DataError

_POINT_KEYS = ("pos", "xyz", "coord", "coords", "vertices", "point_cloud", "pointcloud", "data")
_FIELD_KEYS = {
    "normal": ("normals", "normal"),
    "colour": ("colours", "colors", "colour", "color", "rgb"),
    "label": (*LABEL_NAMES, "y"),
}


def read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    npy = np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            is_first = npy.read_magic(file) == (1, 0)
            shape, by_column, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"it is not a NumPy array file ({error})") from error
    kinds = {dtype[name].kind for name in dtype.names} if dtype.names else {dtype.kind}
    if dtype.hasobject or not kinds & set("fiub") or not shape or min(shape) < 1:
        raise DataError(f"expected an array of numbers, found {dtype} of shape {shape}")
    promised = math.prod(shape) * dtype.itemsize
    if promised <= size - file.tell():
        check_size(promised, "an array in it has")
        if len(content := file.read(promised)) == promised:
            return np.frombuffer(content, dtype).reshape(shape, order="F" if by_column else "C")
    raise DataError(f"it is cut off: the header promises an array of shape {shape}")


def shape_from_array(array: NDArray[Any]) -> Shape:
    if array.dtype.names:
        return _shape_from_records(array.reshape(-1), array.dtype.names)
    if array.ndim != 2 or array.shape[1] < 3:
        raise DataError(f"expected numbers of shape (points, 3 or more), found {array.dtype} of shape {array.shape}")
    if array.shape[1] > 16 and array.shape[0] in (3, 4, 6, 7, 9, 10):
        raise DataError(f"its shape {array.shape} has a column for each point; save it transposed")
    return Shape(finite(array[:, :3]), fields=unnamed_fields(array.shape[1], lambda which: array[:, which]))


def _shape_from_records(records: NDArray[Any], all_titles: Sequence[str]) -> Shape:
    titles = [title for title in all_titles if records.dtype[title].kind in "fiu"]
    names = [title.lower() for title in titles]
    if not {"x", "y", "z"} <= set(names):
        raise DataError(f"expected the fields x, y and z, found {', '.join(all_titles)[:60]}")

    def read(which: Sequence[int]) -> NDArray[Any]:
        return np.column_stack([records[titles[each]] for each in which])

    return Shape(finite(read([names.index(axis) for axis in "xyz"])), fields=named_fields(names, read))


def read_npy(content: bytes) -> Shape:
    return shape_from_array(read_array(io.BytesIO(content), len(content)))


def _points_key(keys: Collection[str]) -> str:
    if "points" in keys:
        return "points"
    found = [key for key in _POINT_KEYS if key in keys] or list(keys)
    if len(found) != 1:
        raise DataError(f"it is not clear which array holds the points: {', '.join(found)[:80]}; call one 'points'")
    return found[0]


def _shape_from_archive(archive: zipfile.ZipFile) -> Shape:
    members = {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}

    def read(key: str) -> NDArray[Any]:
        with archive.open(members[key]) as file:
            return read_array(file, members[key].file_size)

    def of_points(key: str, widths: Collection[int]) -> NDArray[Any]:
        array = read(key)
        if array.dtype.names or len(array) != len(shape.vertices) or array.size // len(array) not in widths:
            raise DataError(f"{key!r} has shape {array.shape}, but there are {len(shape.vertices)} points")
        return array.reshape(len(array), -1)[:, :3]

    shape = shape_from_array(read(_points_key(members)))
    fields = dict(shape.fields)
    for field, keys in _FIELD_KEYS.items():
        if key := next((key for key in keys if key in members), None):
            fields[field] = field_or_error(field, of_points, key, (1,) if field == "label" else (3, 4))
    if "faces" not in members:
        return Shape(shape.vertices, fields=fields)
    faces = read("faces")
    if faces.ndim != 2 or faces.dtype.kind not in "iu":
        raise DataError(f"expected 'faces' of whole numbers (faces, corners), found {faces.dtype} of {faces.shape}")
    groups = [(range(len(faces)), faces.astype(np.int64))]
    return Shape(shape.vertices, triangles_of(groups, shape.vertices, numbered_face_error), fields=fields)


def read_npz(content: bytes) -> Shape:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _shape_from_archive(archive)
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError) as error:
        raise DataError(f"it is cut off, or not an NPZ file ({error})") from error
