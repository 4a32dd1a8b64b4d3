"""Small pictures of a batch's clouds, for TensorBoard."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from expt.log.media import Array, stretched

_MOST_POINTS = 30_000
_TURN, _TILT = np.deg2rad(30), np.deg2rad(25)
_RIGHT = np.array([np.cos(_TURN), np.sin(_TURN), 0])
_UP = np.array([-np.sin(_TURN) * np.sin(_TILT), np.cos(_TURN) * np.sin(_TILT), np.cos(_TILT)])
_VIEW = np.stack([_RIGHT, _UP, np.cross(_RIGHT, _UP)], axis=1)  # to right, up, and towards the viewer
_POINT_BLUE, _GREY = (0.15, 0.45, 0.9), (0.7, 0.7, 0.7)


def _label_colours(labels: Array) -> Array:
    distinct, places = np.unique(labels, return_inverse=True)
    palette = [colorsys.hsv_to_rgb(label * 0.382 % 1, 0.85, 0.95) if label >= 0 else _GREY for label in distinct]
    return np.array(palette)[places]


def _cloud_tile(seen: Array, colours: Array, reach: float, edge: int) -> Image.Image:
    order = np.argsort(seen[:, 2], kind="stable")  # the nearest are drawn last
    shaded = (255 * colours * (0.5 + 0.5 * stretched(seen[:, 2:])))[order]
    dot = 3 if len(seen) < 4096 else 2
    columns, rows = ((seen[order, :2] * [1, -1] / reach + 1) / 2 * (edge - dot)).astype(int).T
    pixels, (down, across) = np.full((edge, edge, 3), 245, np.uint8), np.indices((dot, dot)).reshape(2, -1)
    pixels[rows[:, None] + down, columns[:, None] + across] = shaded[:, None]
    return Image.fromarray(pixels)


def cloud_tiles(samples: Sequence[Mapping[str, Array]], edge: int) -> list[Image.Image] | None:
    """Paint clouds to one scale, in the colours of their labels or else their own. Other samples give None."""
    if "pos" not in samples[0] or samples[0]["pos"].ndim != 2 or samples[0]["pos"].shape[1] < 3:
        return None
    views = [sample["pos"][:, :3] @ _VIEW for sample in samples]
    low, high = np.concatenate(views).min(axis=0), np.concatenate(views).max(axis=0)
    tiles, reach = [], (high - low)[:2].max() * 0.52 or 1
    for sample, seen in zip(samples, views, strict=True):
        colours = np.broadcast_to(_POINT_BLUE, seen.shape)
        if "y" in sample and sample["y"].shape == (len(seen),) and sample["y"].dtype.kind in "iu":
            colours = _label_colours(sample["y"])
        elif "colour" in sample and sample["colour"].shape == seen.shape:
            colours = stretched(sample["colour"])
        some = slice(None, None, 1 + len(seen) // _MOST_POINTS)
        tiles.append(_cloud_tile((seen - (low + high) / 2)[some], colours[some], reach, edge))
    return tiles
