"""Pointcept's prepared data: a folder for each cloud, with coord.npy and a file for each of its other fields."""

import functools
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.fields import Parsed
from expt.formats.npy import array_of, from_arrays
from expt.formats.tree import FileTree

POINTS_FILE = "coord.npy"
_FIELD_FILE = re.compile(r"(color|normal|strength|instance|segment\d*)\.npy")


def field_files(names: Iterable[str]) -> list[str]:
    """Those of `names` that are no clouds, but belong to the coord.npy beside them."""
    paths = [PurePosixPath(name) for name in names if name.endswith(".npy")]
    folders = {path.parent for path in paths if path.name == POINTS_FILE}
    folders &= {path.parent for path in paths if _FIELD_FILE.fullmatch(path.name)}
    return [str(path) for path in paths if path.parent in folders and path.name != POINTS_FILE]


def _array(tree: FileTree, name: str) -> NDArray[Any]:
    try:
        return array_of(tree.read(name))
    except DataError as error:
        raise DataError(f"{PurePosixPath(name).name}: {error}") from error


def read_array_folder(tree: FileTree, name: str) -> Parsed | None:
    """None if the file `name` is not the coord.npy of such a folder."""
    if PurePosixPath(name).name != POINTS_FILE or not (others := field_files(tree.beside(name))):
        return None
    arrays = {PurePosixPath(each).stem.lower(): functools.partial(_array, tree, each) for each in others}
    return from_arrays({**arrays, "points": functools.partial(_array, tree, name)})
