"""ScanNet's label meshes, which paint each vertex by its label. A model that saw those colours would copy them."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.fields import Parsed
from expt.formats.ply_header import Element

SCAN_MESH, LABEL_MESH = "_vh_clean_2.ply", "_vh_clean_2.labels.ply"
COLOURS_ARE_LABELS = (
    "it is a label mesh of ScanNet, whose colours show the labels and must not reach a model; "
    "the true colours are in the scan's _vh_clean_2.ply"
)
_CHANNELS = ["red", "green", "blue"]
_PROPERTIES = ["x", "y", "z", *_CHANNELS, "alpha", "label"]
_LEGEND = {1: (174, 199, 232), 2: (152, 223, 138)}  # wall and floor, which tell such a mesh that was saved anew


def _has_one_colour_a_label(labels: NDArray[Any], colours: NDArray[Any]) -> bool:
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.array_equal(colours, colours[first][inverse])


def _follows_legend(labels: NDArray[Any], colours: NDArray[Any]) -> bool:
    matches = [(colours[labels == label] == colour).all() for label, colour in _LEGEND.items() if label in labels]
    return bool(matches) and all(matches)


def _refuse() -> NoReturn:
    raise DataError(COLOURS_ARE_LABELS)


def without_label_colours(parsed: Parsed, vertex: Element) -> Parsed:
    """It goes by the content, as a file may be renamed. Other clouds with one colour for each class keep them."""
    names = vertex.names
    label = next((name for name in ("label", "scalar_label") if name in names), None)
    if label is None or not set(_CHANNELS) <= set(names):
        return parsed
    try:
        labels, colours = parsed.read([names.index(label)])[:, 0], parsed.read(list(map(names.index, _CHANNELS)))
    except DataError:  # which the field will report, if it is used
        return parsed
    is_as_released = names == _PROPERTIES and vertex.properties[-1].type.str[1:] == "u2"
    if not (_follows_legend(labels, colours) or (is_as_released and _has_one_colour_a_label(labels, colours))):
        return parsed
    hidden = ["_" if name in (*_CHANNELS, "alpha") else name for name in names]
    return dataclasses.replace(parsed, names=hidden, arrays={"colour": _refuse})
