"""Pictures for trackers: a confusion matrix, and a batch's first samples, so that users see what their model sees."""

import colorsys
import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 64, 140])
_MOST_LABELLED, _MOST_CELLS = 100, 1024  # across


def font_for_names() -> ImageFont.FreeTypeFont:
    """Pillow's own font has no accents. This one comes with Matplotlib, which is too slow to import for it."""
    package = importlib.util.find_spec("matplotlib")
    assert package is not None
    bundled = Path(str(package.origin)).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(bundled, 12)  # where a distribution has moved it, Pillow finds it by its name


def _pooled(matrix: torch.Tensor) -> NDArray[np.float64]:
    """Where there are more classes than pixels, neighbouring classes share a row and a column."""
    block = -(-len(matrix) // _MOST_CELLS)
    if block == 1:
        return matrix.to_dense().numpy()
    cells, size = matrix.to_sparse().coalesce(), -(-len(matrix) // block)
    places = tuple(cells.indices() // block)
    return cells.values().new_zeros(size, size).index_put_(places, cells.values(), accumulate=True).numpy()


def confusion_picture(matrix: torch.Tensor, class_names: Sequence[str]) -> Image.Image:
    """Rows are true classes, shaded by their share of the row. The matrix may be sparse."""
    counts = _pooled(matrix)
    classes = len(counts)
    shares = np.nan_to_num(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)).clip(0, 1)
    colours = (_WHITE + np.sqrt(shares)[..., None] * (_BLUE - _WHITE)).astype(np.uint8)
    cell = 40 if classes <= 16 else 22 if classes <= _MOST_LABELLED else max(1, 1000 // classes)
    grid = Image.fromarray(colours).resize((classes * cell,) * 2, Image.Resampling.NEAREST)
    if classes > _MOST_LABELLED:
        return grid

    font, small = font_for_names(), ImageFont.load_default(12 if classes <= 16 else 9)
    names = [" ".join(name.split())[:24] for name in class_names]
    margin = 34 + max(int(font.getlength(name)) for name in names)
    picture = Image.new("RGB", (margin + grid.width + 8,) * 2, "white")
    picture.paste(grid, (margin, margin))

    def axis(title: str, flipped: bool) -> Image.Image:
        strip = Image.new("RGB", (grid.width, margin), "white")
        ImageDraw.Draw(strip).text((grid.width / 2, 4), title, "grey", font, "mt")
        strip = strip.rotate(-90 if flipped else 90, expand=True)
        for index, name in enumerate(names):
            place = (5 if flipped else margin - 5, (index + 0.5) * cell)
            ImageDraw.Draw(strip).text(place, name, "black", font, "lm" if flipped else "rm")
        return strip.rotate(90, expand=True) if flipped else strip

    picture.paste(axis("true", flipped=False), (0, margin))
    picture.paste(axis("predicted", flipped=True), (margin, 0))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((margin - 1, margin - 1, margin + grid.width, margin + grid.width), outline="grey")
    for row, column in zip(*np.nonzero(counts), strict=True):
        centre = (margin + (column + 0.5) * cell, margin + (row + 0.5) * cell)
        draw.text(centre, f"{counts[row, column]:.4g}", "white" if shares[row, column] > 0.35 else "black", small, "mm")
    return picture


Array = NDArray[Any]
_SHOWN, _ACROSS, _TILE, _CAPTION, _GAP = 8, 4, 224, 22, 6
_MOST_POINTS = 30_000
_TURN, _TILT = np.deg2rad(30), np.deg2rad(25)
_RIGHT = np.array([np.cos(_TURN), np.sin(_TURN), 0])
_UP = np.array([-np.sin(_TURN) * np.sin(_TILT), np.cos(_TURN) * np.sin(_TILT), np.cos(_TILT)])
_VIEW = np.stack([_RIGHT, _UP, np.cross(_RIGHT, _UP)], axis=1)  # to right, up, and towards the viewer
_POINT_BLUE, _GREY = (0.15, 0.45, 0.9), (0.7, 0.7, 0.7)


def _stretched(values: Array) -> Array:
    """From 0 to 1, whatever normalisation the transforms applied."""
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _label_colours(labels: Array) -> Array:
    distinct, places = np.unique(labels, return_inverse=True)
    palette = [colorsys.hsv_to_rgb(label * 0.382 % 1, 0.85, 0.95) if label >= 0 else _GREY for label in distinct]
    return np.array(palette)[places]


def _cloud_tile(seen: Array, colours: Array, reach: float) -> Image.Image:
    order = np.argsort(seen[:, 2], kind="stable")  # the nearest are drawn last
    shaded = (255 * colours * (0.5 + 0.5 * _stretched(seen[:, 2:])))[order]
    dot = 3 if len(seen) < 4096 else 2
    columns, rows = ((seen[order, :2] * [1, -1] / reach + 1) / 2 * (_TILE - dot)).astype(int).T
    pixels, (down, across) = np.full((_TILE, _TILE, 3), 245, np.uint8), np.indices((dot, dot)).reshape(2, -1)
    pixels[rows[:, None] + down, columns[:, None] + across] = shaded[:, None]
    return Image.fromarray(pixels)


def _cloud_tiles(samples: Sequence[Mapping[str, Array]]) -> list[Image.Image]:
    """All to one scale. The colours are those of the points' labels, or else their own."""
    views = [sample["pos"][:, :3] @ _VIEW for sample in samples]
    low, high = np.concatenate(views).min(axis=0), np.concatenate(views).max(axis=0)
    tiles = []
    for sample, seen in zip(samples, views, strict=True):
        colours = np.broadcast_to(_POINT_BLUE, seen.shape)
        if "y" in sample and sample["y"].shape == (len(seen),) and sample["y"].dtype.kind in "iu":
            colours = _label_colours(sample["y"])
        elif "colour" in sample and sample["colour"].shape == seen.shape:
            colours = _stretched(sample["colour"])
        some = slice(None, None, 1 + len(seen) // _MOST_POINTS)
        tiles.append(_cloud_tile((seen - (low + high) / 2)[some], colours[some], (high - low)[:2].max() * 0.52 or 1))
    return tiles


def _image_tiles(images: Array) -> list[Image.Image]:
    """With other than three channels, the first."""
    pixels = (255 * _stretched(images[:, [0, 1, 2] if images.shape[1] == 3 else [0, 0, 0]])).astype(np.uint8)
    size = [max(1, side * _TILE // max(images.shape[2:])) for side in images.shape[2:]]
    return [
        Image.fromarray(each.transpose(1, 2, 0)).resize((size[1], size[0]), Image.Resampling.NEAREST) for each in pixels
    ]


def _caption(label: Array | None, class_names: Sequence[str]) -> str:
    if label is None or not class_names:
        return ""
    if label.ndim == 0 and label.dtype.kind in "iu" and 0 <= label < len(class_names):
        return class_names[int(label)]
    if label.shape == (len(class_names),) and label.dtype.kind == "f":
        return ", ".join(f"{label[i]:.0%} {class_names[i]}" for i in np.argsort(-label)[:2] if label[i] > 0)
    return ""


def _first_samples(batch: Any) -> list[dict[str, Array]]:
    if isinstance(batch, list | tuple):
        batch = dict(zip(("x", "y"), batch, strict=False))
    if not isinstance(batch, Mapping):
        return []
    fields = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim}
    inputs = fields.get("pos", fields.get("x"))
    if inputs is None or inputs.is_complex() or inputs.layout != torch.strided:
        return []
    ends = [0, *fields["offsets"].tolist()] if "offsets" in fields else None

    def part(value: torch.Tensor, number: int) -> Array:
        own = value[ends[number] : ends[number + 1]] if ends and len(value) == ends[-1] else value[number]
        return (own.float().nan_to_num(0, 0, 0) if own.is_floating_point() else own).numpy(force=True)

    count = len(ends) - 1 if ends else len(inputs)
    wanted = [
        name for name in ("pos", "colour", "x", "y") if name in fields and len(fields[name]) in (count, len(inputs))
    ]
    return [{name: part(fields[name], number) for name in wanted} for number in range(min(count, _SHOWN))]


def samples_picture(batch: Any, class_names: Sequence[str]) -> Image.Image | None:
    """None if the batch holds neither clouds nor images."""
    samples = _first_samples(batch)
    if samples and "pos" in samples[0] and samples[0]["pos"].ndim == 2 and samples[0]["pos"].shape[1] >= 3:
        tiles = _cloud_tiles(samples)
    elif samples and "x" in samples[0] and samples[0]["x"].ndim == 3:
        tiles = _image_tiles(np.stack([sample["x"] for sample in samples]).astype(np.float32))
    else:
        return None
    across, down, font = min(_ACROSS, len(tiles)), -(-len(tiles) // _ACROSS), font_for_names()
    width, height = _TILE + _GAP, _TILE + _CAPTION
    picture = Image.new("RGB", (across * width - _GAP, down * height), "white")
    for (row, column), tile, sample in zip(itertools.product(range(down), range(across)), tiles, samples, strict=False):
        caption = " ".join(_caption(sample.get("y"), class_names).split())[:34]
        picture.paste(tile, (column * width, row * height))
        ImageDraw.Draw(picture).text((column * width + 2, row * height + _TILE + 2), caption, "black", font)
    return picture
