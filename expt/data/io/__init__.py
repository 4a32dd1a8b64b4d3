"""Readers turn a file's bytes into a Shape. They raise DataError with the cause; callers add the name."""

from collections.abc import Callable, Sequence
from pathlib import PurePath

from expt.data.geometry import Shape
from expt.data.io.columns import explain_columns
from expt.data.io.npy import read_npy, read_npz
from expt.data.io.obj import read_obj
from expt.data.io.off import read_off
from expt.data.io.pcd import read_pcd
from expt.data.io.ply import read_ply
from expt.data.io.stl import read_stl
from expt.data.io.table import read_table
from expt.errors import DataError

# In order of preference, where ModelNet has one shape in several formats.
READERS: dict[str, Callable[[bytes], Shape]] = {
    ".off": read_off,
    ".npy": read_npy,
    **dict.fromkeys([".xyz", ".pts", ".txt", ".csv"], read_table),
    ".ply": read_ply,
    ".obj": read_obj,
    ".stl": read_stl,
    ".pcd": read_pcd,
    ".npz": read_npz,
}


def read_shape(name: str, content: bytes, columns: Sequence[str] | None = None) -> Shape:
    """`columns` names the columns of a table or an array that does not name them itself."""
    suffix = PurePath(name).suffix.lower()
    if suffix not in READERS:
        raise DataError(f"its name does not end in one of {', '.join(READERS)}")
    if not content or content.isspace():
        raise DataError("the file is empty")
    read = READERS[suffix]
    return explain_columns(read_table(content, columns) if read is read_table else read(content), columns)
