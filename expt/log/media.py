"""What trackers show beside numbers: a callback's media, a confusion matrix, and a batch's first samples."""

import importlib.util
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from expt._base.hooks import sample_painters
from expt.dist.collectives import unsharded
from expt.errors import ConfigError

Media = dict[str, Any]  # plain data for a checkpoint to hold, with one of the keys `pixels`, `counts` and `text`
_BINS = 64
_CHANNELS = (1, 3, 4)
_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 64, 140])
_MOST_LABELLED, _MOST_CELLS = 100, 1024  # across
Array = NDArray[Any]
_SHOWN, _ACROSS, _TILE, _CAPTION, _GAP = 8, 4, 224, 22, 6


def _as_tensor(values: Any) -> Tensor:
    return unsharded(values).detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _as_grid(images: Tensor) -> Tensor:
    """Lay (images, height, width, channels) out as one picture."""
    across = math.ceil(math.sqrt(len(images)))
    tiles: Tensor = torch.nn.functional.pad(images, (0, 0, 0, 1, 0, 1, 0, -len(images) % across))
    return tiles.reshape(-1, across, *tiles.shape[1:]).transpose(1, 2).flatten(0, 1).flatten(1, 2)[:-1, :-1]


def image(name: str, value: Any) -> Media:
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = Image.open(png)
    given = _as_tensor(value.convert("RGB") if isinstance(value, Image.Image) else value)
    images = given[(None,) * (4 - given.ndim)] if given.ndim > 1 else given
    if images.ndim != 4 or not images.numel() or not {images.shape[1], images.shape[3]} & set(_CHANNELS):
        raise ConfigError(
            f"The image {name!r} has shape {tuple(given.shape)}. Give (height, width), (channels, height, width) or a "
            "batch of those, with 1, 3 or 4 channels."
        )
    if images.shape[1] in _CHANNELS and not (isinstance(value, Image.Image) and images.shape[3] == 3):
        images = images.movedim(1, 3)
    if images.dtype != torch.uint8:
        images = images.double().nan_to_num(0, 0, 0)
        if (low := images.min()) < 0 or images.max() > 1:
            images = (images - low) / (images.max() - low).clamp(min=1e-30)
        images = (255 * images).round().byte()
    grid = _as_grid(images)
    return {"pixels": (grid.expand(-1, -1, 3) if grid.shape[2] == 1 else grid[..., :3]).contiguous()}


def histogram(values: Any) -> Media:
    """The histogram of the finite values."""
    numbers = _as_tensor(values).double().flatten().numpy()
    numbers = numbers[np.isfinite(numbers)]
    counts, edges = np.histogram(numbers, _BINS)
    sums = {"sum": float(numbers.sum()), "sum_squares": float(np.square(numbers).sum())}
    return {"counts": counts.tolist(), "edges": edges.tolist(), **sums}


def picture_of(media: Media) -> Image.Image:
    return Image.fromarray(media["pixels"].numpy())


def font_for_names() -> ImageFont.FreeTypeFont:
    """A font with accents, which Pillow's own lacks. It comes with Matplotlib, which is too slow to import for it."""
    package = importlib.util.find_spec("matplotlib")
    assert package is not None
    bundled = Path(str(package.origin)).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(bundled, 12)  # where a distribution has moved it, Pillow finds it by its name


def _pooled(matrix: torch.Tensor) -> NDArray[np.float64]:
    """The matrix as an array, in which neighbouring classes share a cell if there are more than pixels."""
    block = -(-len(matrix) // _MOST_CELLS)
    if block == 1:
        return matrix.to_dense().numpy()
    cells, size = matrix.to_sparse().coalesce(), -(-len(matrix) // block)
    places = tuple(cells.indices() // block)
    return cells.values().new_zeros(size, size).index_put_(places, cells.values(), accumulate=True).numpy()


def confusion_picture(matrix: torch.Tensor, class_names: Sequence[str]) -> Image.Image:
    """A picture of a confusion matrix, which may be sparse. Rows are true classes, shaded by shares of the row."""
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


def stretched(values: Array) -> Array:
    """The values from 0 to 1, whatever normalisation the transforms applied."""
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _image_tiles(images: Array) -> list[Image.Image]:
    """Enlarge or shrink images to a tile's size. Of other than three channels, the first is shown."""
    pixels = (255 * stretched(images[:, [0, 1, 2] if images.shape[1] == 3 else [0, 0, 0]])).astype(np.uint8)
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
    """A picture of a batch's first samples, if they are images or one of the `sample_painters` knows them."""
    if not (samples := _first_samples(batch)):
        return None
    tiles = next(filter(None, (paint(samples, _TILE) for paint in sample_painters)), None)
    if tiles is None and "x" in samples[0] and samples[0]["x"].ndim == 3:
        tiles = _image_tiles(np.stack([sample["x"] for sample in samples]).astype(np.float32))
    if tiles is None:
        return None
    across, down, font = min(_ACROSS, len(tiles)), -(-len(tiles) // _ACROSS), font_for_names()
    width, height = _TILE + _GAP, _TILE + _CAPTION
    picture = Image.new("RGB", (across * width - _GAP, down * height), "white")
    for (row, column), tile, sample in zip(itertools.product(range(down), range(across)), tiles, samples, strict=False):
        caption = " ".join(_caption(sample.get("y"), class_names).split())[:34]
        picture.paste(tile, (column * width, row * height))
        ImageDraw.Draw(picture).text((column * width + 2, row * height + _TILE + 2), caption, "black", font)
    return picture
