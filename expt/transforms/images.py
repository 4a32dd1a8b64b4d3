"""Transforms of images: floating-point arrays (channels, height, width), alone or as a dict's `x`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray

from expt._base.limits import MOST_MAGNITUDE, MOST_PIXELS_ACROSS
from expt._base.validation import Amount, Checked, Fraction, PositiveAmount, Range
from expt.errors import DataError
from expt.transforms.points import check_order

Pixels = NDArray[np.floating[Any]]
Aspect = Annotated[float, Range(at_least=1, limit=MOST_MAGNITUDE)]
Side = Annotated[int, Range(at_least=1, limit=MOST_PIXELS_ACROSS)]


class _ImageTransform(Checked):
    def change(self, image: Pixels) -> Pixels:
        raise NotImplementedError

    def __call__(self, sample: Any) -> Any:
        is_dict = type(sample) is dict or isinstance(sample, Mapping)
        image = np.asarray(sample.get("x", ()) if is_dict else sample)
        if image.ndim != 3 or image.dtype.kind != "f":
            raise DataError(
                "Image transforms take floating-point arrays of shape (channels, height, width), alone or as a "
                f"dict's 'x', but got {image.dtype} of shape {image.shape}. Use data/transforms=none for other data."
            )
        changed = np.ascontiguousarray(self.change(image), image.dtype)
        return {**sample, "x": changed} if is_dict else changed


def _resized(image: Pixels, height: int, width: int) -> Pixels:
    batch = torch.tensor(np.ascontiguousarray(image, np.float32))[None]
    return torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)[0].numpy()


def _random_box(image: Pixels, low: float, high: float, aspect: float) -> tuple[slice, slice]:
    """It covers between `low` and `high` of the image, and is up to `aspect` times wider or higher in proportion."""
    share = np.random.uniform(low, high)
    limit = min(math.log(aspect), -math.log(share or 1))  # so that both sides fit
    stretch = math.exp(np.random.uniform(-limit, limit))
    spans = []
    for side, part in zip(image.shape[1:], (share / stretch, share * stretch), strict=True):
        length = min(side, max(1, round(side * math.sqrt(part))))
        start = np.random.randint(side - length + 1)
        spans.append(slice(start, start + length))
    return spans[0], spans[1]


@dataclass(frozen=True)
class CropImage(_ImageTransform):
    """Pad with zeros, then cut out a square of `size` (None: the old size), at random or in the middle."""

    size: Side | None = None
    padding: Annotated[int, Range(at_least=0, limit=MOST_PIXELS_ACROSS)] = 0
    random: bool = True

    def change(self, image: Pixels) -> Pixels:
        (channels, height, width), pad = image.shape, self.padding
        padded = np.zeros((channels, height + 2 * pad, width + 2 * pad), image.dtype)
        padded[:, pad : pad + height, pad : pad + width] = image
        rows, columns = self.size or height, self.size or width
        room = padded.shape[1] - rows, padded.shape[2] - columns
        if min(room) < 0:
            raise DataError(f"Cannot crop {self.size} pixels from an image of {height} x {width}. Resize it first.")
        top, left = (np.random.randint(spare + 1) if self.random else spare // 2 for spare in room)
        return padded[:, top : top + rows, left : left + columns]


@dataclass(frozen=True)
class ZoomImage(_ImageTransform):
    """Crop between `low` and `high` of the area, and resize that to a square of `size` (None: the old size)."""

    size: Side | None = None
    low: Fraction = 0.35
    high: Fraction = 1.0
    aspect: Aspect = 4 / 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(self.low, self.high)

    def change(self, image: Pixels) -> Pixels:
        rows, columns = _random_box(image, self.low, self.high, self.aspect)
        return _resized(image[:, rows, columns], self.size or image.shape[1], self.size or image.shape[2])


@dataclass(frozen=True)
class ResizeImage(_ImageTransform):
    """Make the shorter side `size` pixels long."""

    size: Side = 224

    def change(self, image: Pixels) -> Pixels:
        return _resized(image, *(round(side * self.size / min(image.shape[1:])) for side in image.shape[1:]))


@dataclass(frozen=True)
class FlipImage(_ImageTransform):
    """The probabilities of swapping left and right, and top and bottom."""

    horizontal: Fraction = 0.5
    vertical: Fraction = 0.0

    def change(self, image: Pixels) -> Pixels:
        across, down = (-1 if np.random.random() < p else 1 for p in (self.horizontal, self.vertical))
        return image[:, ::down, ::across]


@dataclass(frozen=True)
class NormaliseImage(_ImageTransform):
    """One `mean` and `std` serve every channel. Several turn a grey image into one of that many channels."""

    mean: Sequence[Amount] = (0.5,)
    std: Sequence[PositiveAmount] = (0.25,)

    def change(self, image: Pixels) -> Pixels:
        if len({len(self.mean), len(self.std), len(image)} - {1}) > 1 or not (self.mean and self.std):
            raise DataError(
                f"NormaliseImage has {len(self.mean)} mean(s) and {len(self.std)} std(s), but the image has "
                f"{len(image)} channels. Give one of each, or one for each channel."
            )
        mean, std = (np.array(values, image.dtype)[:, None, None] for values in (self.mean, self.std))
        return (image - mean) / std


@dataclass(frozen=True)
class EraseImage(_ImageTransform):
    """With probability `p`, set a box of between `low` and `high` of the area to `value`."""

    p: Fraction = 0.25
    low: Fraction = 0.02
    high: Fraction = 0.33
    aspect: Aspect = 3.0
    value: Amount = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(self.low, self.high)

    def change(self, image: Pixels) -> Pixels:
        if np.random.random() >= self.p:
            return image
        erased, (rows, columns) = image.copy(), _random_box(image, self.low, self.high, self.aspect)
        erased[:, rows, columns] = self.value
        return erased
