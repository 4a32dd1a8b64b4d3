"""The label of each point of a cloud: from a file that goes with it, or else from its own fields."""

from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats import LAS_SUFFIXES
from expt.formats.arrays import POINTS_FILE
from expt.formats.columns import override
from expt.formats.fields import how_to_name
from expt.formats.geometry import Shape
from expt.formats.text import read_labels
from expt.formats.tree import FileTree

LABEL_SUFFIX = ".seg"


def label_file(tree: FileTree, name: str) -> str | None:
    """Find the label file beside a cloud or, as in ShapeNet's parts, in points_label beside points."""
    path = PurePosixPath(name)
    stems = [] if path.suffix.lower() in LAS_SUFFIXES else [str(path.with_suffix("")), name]
    if stems and path.parent.name == "points":
        stems.append(str(path.parent.with_name("points_label") / path.stem))
    return next(
        filter(tree.holds, (stem + end for stem in stems for end in (LABEL_SUFFIX, LABEL_SUFFIX.upper()))), None
    )


def _labels_from(tree: FileTree, file: str, shape: Shape) -> NDArray[np.int64]:
    try:
        labels = read_labels(tree.read(file))
    except DataError as error:
        raise DataError(f"{PurePosixPath(file).name}: {error}") from error
    if shape.kept is not None and len(labels) == len(shape.kept):
        return labels[shape.kept]
    if len(labels) != len(shape.vertices):
        raise DataError(f"it has {len(shape.vertices)} points, but {PurePosixPath(file).name} has {len(labels)} labels")
    return labels


def if_no_label(shape: Shape, name: str) -> str:
    """Give the end of a message about labels, if only its place made a column the label."""
    if not (shape.label_name or "").startswith("column "):
        return ""
    columns = override("columns", [*shape.columns[:-1], "intensity"])
    file = PurePosixPath(name).stem + LABEL_SUFFIX
    return f"; if {shape.label_name} is no label, add {columns} and put {file} beside it"


def point_labels(tree: FileTree, name: str, shape: Shape) -> NDArray[np.int64]:
    """Read the label of each point, with NO_LABEL for one that is missing."""
    if file := label_file(tree, name):
        return _labels_from(tree, file, shape)
    labels = shape.fields.get("label")
    if labels is None:
        path = PurePosixPath(name)
        file = "segment.npy" if path.name == POINTS_FILE else path.stem + LABEL_SUFFIX
        raise DataError(f"it has no labels, and no {file} lies beside it: {how_to_name(shape, 'label')}")
    if isinstance(labels, DataError):
        raise DataError(f"{labels}{if_no_label(shape, name)}")
    return labels
