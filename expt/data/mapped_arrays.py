"""Pickling a data set for spawned loader workers, so that they map its large arrays and do not each copy them.

torch already does that for tensors.
"""

import functools
import io
import mmap
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_LARGE = 2**20  # bytes


def _map(path: str) -> mmap.mmap:
    """Copy-on-write, so a worker's changes stay its own, as in a forked one."""
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


class _File(str):
    """Its path, which arrives as its mapping. Each mapping holds a descriptor, of which macOS grants 256."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, (str(self),)


def _view(kind: type[Any], content: mmap.mmap, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, content, offset, strides).view(kind)


def _place_in_file(array: NDArray[Any]) -> tuple[str, int] | None:
    """Of a view of a memory-mapped file that holds what the array holds."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename and root.mode != "c" and Path(root.filename).exists()):
        return None
    return str(root.filename), root.offset + array.ctypes.data - root.ctypes.data


class MappedArrays:
    """The arrays that lie in no file are written once to a temporary one, which lasts as long as this object."""

    def __init__(self) -> None:
        self._written: dict[int, tuple[NDArray[Any], int]] = {}  # the array is kept, so that its id stays its own
        self._file_at = functools.cache(_File)  # pickle sends one object once

    @functools.cached_property
    def _scratch(self) -> IO[bytes]:
        return tempfile.NamedTemporaryFile(prefix="expt-")

    def _reduced(self, array: Any) -> Any:
        if type(array) not in (np.ndarray, np.memmap) or array.nbytes < _LARGE or array.dtype.hasobject:
            return NotImplemented
        if place := _place_in_file(array):
            return _view, (type(array), self._file_at(place[0]), place[1], array.shape, array.dtype, array.strides)
        if id(array) not in self._written:
            self._written[id(array)] = array, self._scratch.seek(-self._scratch.tell() % mmap.PAGESIZE, io.SEEK_CUR)
            array.tofile(self._scratch)
            self._scratch.flush()
        offset = self._written[id(array)][1]
        return _view, (type(array), self._file_at(self._scratch.name), offset, array.shape, array.dtype, None)

    def pickled(self, value: Any) -> bytes:
        class Pickler(ForkingPickler):
            reducer_override = staticmethod(self._reduced)

        Pickler(content := io.BytesIO()).dump(value)
        return content.getvalue()
