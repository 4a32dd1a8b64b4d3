"""Telling the files that `expt predict` wrote from data, as their labels are a model's."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from expt.accepting import refuse
from expt.datasets.labels import label_file
from expt.errors import DataError
from expt.formats import LAS_SUFFIXES
from expt.formats.tree import FileTree
from expt.runs.outputs import is_output, was_noted_before

_OWN_PLY = re.compile(rb"ply\nformat \w+ 1\.0\ncomment input [0-9a-f]{16}\n")


def is_prediction(tree: FileTree, name: str) -> bool:
    """Whether a cloud, or the label file beside it, is a prediction. Only a PLY file shows that within an archive."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in LAS_SUFFIXES:
        return is_output(tree.path / name)
    if file := label_file(tree, name):  # true labels may equal a prediction, but were there before it
        return is_output(tree.path / file) and was_noted_before(tree.path / file)
    if suffix != ".ply":
        return False
    try:
        with tree.open(name) as ply:
            return bool(_OWN_PLY.match(ply.read(128)))
    except DataError:  # which reading the cloud reports
        return False


def refuse_predictions(tree: FileTree, names: Sequence[str]) -> None:
    if names:
        refuse(
            "predicted_labels",
            f"{len(names)} cloud(s) in {tree.path}, such as {names[0]}, or their labels were written by expt predict, "
            "so their classes are a model's, and scores on them mean little. Move them out of that folder.",
        )
