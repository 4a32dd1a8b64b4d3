"""Pickling a data set for spawned loader workers, so that they map its large arrays and do not each copy them.

torch already does that for tensors.
"""

import contextlib
import io
import mmap
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGE = 2**20  # bytes


def _mapped(kind: type[Any], path: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    """Copy-on-write, so a worker's changes stay its own, as in a forked one."""
    with Path(path).open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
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
    """An array that lies in no file is written once to a temporary one, which lasts as long as this object."""

    def __init__(self) -> None:
        self._written: dict[int, tuple[NDArray[Any], str]] = {}  # the array is kept, so that its id stays its own
        self._files = contextlib.ExitStack()

    def _reduced(self, array: Any) -> Any:
        if type(array) not in (np.ndarray, np.memmap) or array.nbytes < _LARGE or array.dtype.hasobject:
            return NotImplemented
        if place := _place_in_file(array):
            return _mapped, (type(array), *place, array.shape, array.dtype, array.strides)
        if id(array) not in self._written:
            file = self._files.enter_context(tempfile.NamedTemporaryFile(prefix="expt-"))  # noqa: SIM115
            array.tofile(file.name)
            self._written[id(array)] = array, file.name
        return _mapped, (type(array), self._written[id(array)][1], 0, array.shape, array.dtype, None)

    def pickled(self, value: Any) -> bytes:
        class Pickler(ForkingPickler):
            reducer_override = staticmethod(self._reduced)

        Pickler(content := io.BytesIO()).dump(value)
        return content.getvalue()
