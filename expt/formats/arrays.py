"""Arrays in NumPy's formats, in Pointcept's folders and in HDF5. Nothing is unpickled, and no size is trusted."""

import contextlib
import dataclasses
import functools
import io
import math
import re
import tokenize
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.fields import AXES, LABEL_NAMES, Load, Parsed, check_not_transposed, finite
from expt.formats.geometry import NamedLabels
from expt.formats.limits import MOST_COLUMNS, check_count, check_ratio, check_size
from expt.formats.meshes import triangles_of
from expt.formats.tree import ZIP_ERRORS, FileTree, unpack

_POINT_KEYS = ("pos", "xyz", "coord", "coords", "vertices", "point_cloud", "pointcloud", "data")
POINTS_FILE = "coord.npy"
_FIELD_FILE = re.compile(r"(color|normal|strength|instance|segment\d*)\.npy")
HDF5_SUFFIXES = (".h5", ".hdf5")
_BEST_RATIO = 1100  # gzip reaches about 1,030


def array_of(content: bytes) -> NDArray[Any]:
    npy, file = np.lib.format, io.BytesIO(content)
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            is_first = npy.read_magic(file) == (1, 0)
            shape, by_column, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"it is not a NumPy array file ({error})") from error
    kinds = {dtype[name].kind for name in dtype.names} if dtype.names else {dtype.kind}
    if dtype.hasobject:
        raise DataError(f"expected an array of numbers, found {dtype}, which is never unpickled; save plain arrays")
    no_numbers = DataError(f"expected an array of numbers, found {dtype} of shape {shape}")
    if not kinds & set("fiubSU") or not shape or min(shape) < 1 or not dtype.itemsize:
        raise no_numbers
    if (promised := math.prod(shape) * dtype.itemsize) > len(content) - file.tell():
        raise DataError(f"it is cut off: the header promises an array of shape {shape}")
    check_size(promised, "an array in it has")
    array = np.frombuffer(file.read(promised), dtype).reshape(shape, order="F" if by_column else "C")
    if not kinds & set("fiub"):
        raise no_numbers if dtype.names else NamedLabels.of(_words(array), no_numbers)
    return array


def _words(array: NDArray[Any]) -> NDArray[np.str_]:
    return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array


def from_array(array: NDArray[Any]) -> Parsed:
    if array.dtype.names:
        return _from_records(array.reshape(-1), array.dtype.names)
    table = array[0] if array.ndim == 3 and len(array) == 1 else array  # a batch of one
    if table.ndim != 2 or table.shape[1] < 3:
        remedy = "; save each cloud in a file of its own, or a camera's grid reshaped" if table.ndim == 3 else ""
        raise DataError(
            f"expected numbers of shape (points, 3 or more), found {array.dtype} of shape {array.shape}{remedy}"
        )
    check_not_transposed(table.shape)
    check_count(len(table))
    if table.shape[1] > MOST_COLUMNS:
        raise DataError(f"it has {table.shape[1]:,} columns, more than the limit of {MOST_COLUMNS:,}; save fewer")
    return Parsed(lambda which: table[:, which], table.shape[1])


def _from_records(records: NDArray[Any], all_titles: Sequence[str]) -> Parsed:
    titles = [title for title in all_titles if records.dtype[title].kind in "fiu"]
    names = [title.lower() for title in titles]
    if not set(AXES) <= set(names):
        raise DataError(f"expected the fields x, y and z, found {', '.join(all_titles)[:60]}")
    check_count(len(records))
    parsed = Parsed(lambda which: np.column_stack([records[titles[each]] for each in which]), len(names), names)
    texts = [title for title in all_titles if records.dtype[title].kind in "SU" and title.lower() in LABEL_NAMES]

    def as_names(title: str) -> NoReturn:
        raise NamedLabels.of(_words(records[title]), DataError(f"its {title} is text, and not a class number"))

    return dataclasses.replace(parsed, arrays={title.lower(): functools.partial(as_names, title) for title in texts})


def read_npy(content: bytes) -> Parsed:
    return from_array(array_of(content))


def _points_key(keys: Collection[str]) -> str:
    if "points" in keys:
        return "points"
    found = [key for key in _POINT_KEYS if key in keys] or (["positions"] if "positions" in keys else list(keys))
    if len(found) != 1:
        raise DataError(f"it is not clear which array holds the points: {', '.join(found)[:80]}; call one 'points'")
    return found[0]


def _joined(axes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if any(each.ndim != 1 or each.dtype.names or each.shape != axes[0].shape for each in axes):
        raise DataError(f"its x, y and z have the shapes {', '.join(str(each.shape) for each in axes)}, not (points,)")
    check_count(len(axes[0]))
    return np.column_stack(axes)


def _from_arrays(named: Mapping[str, Load]) -> Parsed:
    """Find the points, their faces and their fields among named arrays."""
    arrays = dict(named)
    if set(AXES) <= arrays.keys() and not arrays.keys() & {"points", *_POINT_KEYS}:
        parsed = from_array(_joined([arrays.pop(axis)() for axis in AXES]))
    else:
        parsed = from_array(arrays.pop(_points_key(arrays))())
        arrays = {**parsed.arrays, **arrays}
    if "faces" not in arrays:
        return dataclasses.replace(parsed, arrays=arrays)
    faces = arrays.pop("faces")()
    if faces.ndim != 2 or faces.dtype.kind not in "iu":
        raise DataError(f"expected 'faces' of whole numbers (faces, corners), found {faces.dtype} of {faces.shape}")
    check_count(len(faces) * max(1, faces.shape[1] - 2), "triangles")
    vertices = finite(parsed.read([list(parsed.names or AXES).index(axis) for axis in AXES]))
    triangles = triangles_of([(range(len(faces)), faces.astype(np.int64))], vertices)
    return dataclasses.replace(parsed, triangles=triangles, arrays=arrays)


@contextlib.contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise DataError(f"it is cut off, or not an NPZ file ({error})") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with _unzipping():
        return array_of(unpack(archive, member))


def open_npz(content: bytes) -> dict[str, Load]:
    """Return, for each array's name, a function that reads it."""
    with _unzipping():
        archive = zipfile.ZipFile(io.BytesIO(content))
    members = archive.infolist()
    check_size(size := sum(member.file_size for member in members), "it unpacks to")
    check_ratio(size, len(content))
    return {each.filename.removesuffix(".npy"): functools.partial(_read_member, archive, each) for each in members}


def read_npz(content: bytes) -> Parsed:
    return _from_arrays({name.lower(): load for name, load in open_npz(content).items()})


def field_files(names: Iterable[str]) -> list[str]:
    """Pick the files that are no clouds, but belong to the coord.npy beside them."""
    paths = [PurePosixPath(name) for name in names if name.endswith(".npy")]
    folders = {path.parent for path in paths if path.name == POINTS_FILE}
    folders &= {path.parent for path in paths if _FIELD_FILE.fullmatch(path.name)}
    return [str(path) for path in paths if path.parent in folders and path.name != POINTS_FILE]


def _array_file(tree: FileTree, name: str) -> NDArray[Any]:
    try:
        return array_of(tree.read(name))
    except DataError as error:  # which keeps its kind
        error.args = (f"{PurePosixPath(name).name}: {error}",)
        raise


def read_array_folder(tree: FileTree, name: str) -> Parsed | None:
    """Read Pointcept's folder of a file for each field, if the file `name` is the coord.npy of one."""
    if PurePosixPath(name).name != POINTS_FILE or not (others := field_files(tree.beside(name))):
        return None
    arrays = {PurePosixPath(each).stem.lower(): functools.partial(_array_file, tree, each) for each in others}
    return _from_arrays({**arrays, "points": functools.partial(_array_file, tree, name)})


def _hdf5_array(file: Any, name: str) -> NDArray[Any]:
    import h5py

    if not isinstance(file.get(name, getlink=True), h5py.HardLink) or not isinstance(file[name], h5py.Dataset):
        raise DataError(f"it has no array called {name!r}, only {', '.join(map(str, file))[:80] or 'nothing'}")
    stored = file[name]
    if stored.external or stored.is_virtual or stored.dtype.kind not in "fiu" or not stored.shape:
        raise DataError(f"{name!r} is not an array of numbers that is stored in the file itself")
    if stored.nbytes > stored.id.get_storage_size() * (_BEST_RATIO if stored.compression else 1):
        raise DataError(f"it is cut off: it does not hold the {name!r} of shape {stored.shape} that it promises")
    check_size(stored.nbytes, f"its {name!r} has")
    check_size(math.prod(stored.chunks or ()) * stored.dtype.itemsize, f"a chunk of its {name!r} has")
    check_ratio(stored.nbytes, stored.id.get_storage_size(), f"its {name!r}")
    check_count(math.prod(stored.shape[:2]))
    return np.asarray(stored[()])


def read_hdf5(content: bytes) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """Read `data` (clouds, points, 3 or more), `label` and, if it is there, `normal`."""
    import h5py

    try:
        with h5py.File(io.BytesIO(content)) as file:
            data, labels = _hdf5_array(file, "data"), _hdf5_array(file, "label").reshape(-1)
            normals = _hdf5_array(file, "normal") if "normal" in file else None
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise DataError(f"it is not a whole HDF5 file of 'data' and 'label' ({error})") from error
    if data.ndim != 3 or data.shape[2] < 3 or 0 in data.shape or len(data) != len(labels):
        raise DataError(f"expected (n, points, 3) data with n labels, found {data.shape} and {len(labels)}")
    if normals is not None and normals.shape != (*data.shape[:2], 3):
        raise DataError(f"its 'normal' of shape {normals.shape} does not fit its 'data' of shape {data.shape}")
    return data, labels, normals
