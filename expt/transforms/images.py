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
from expt.transforms.points import LowToHigh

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
    """Draw a box that covers `low` to `high` of the image, and is up to `aspect` times wider or higher than it."""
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
    """Pad an image with zeros, and cut a square out of it.

    Args:
        size: The square's edge, in pixels. None keeps the image's old height and width.
        padding: How many pixels are added on each side first.
        random: Whether the place is random. With False it is the middle.
    """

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
class ZoomImage(_ImageTransform, LowToHigh):
    """Cut a random box out of an image, and resize it.

    Args:
        size: The edge of the square result, in pixels. None keeps the image's old height and width.
        low: The smallest share of the image's area that the box covers.
        high: The largest share.
        aspect: The box is up to this many times wider or higher, in proportion, than the image.
    """

    size: Side | None = None
    low: Fraction = 0.35
    high: Fraction = 1.0
    aspect: Aspect = 4 / 3

    def change(self, image: Pixels) -> Pixels:
        rows, columns = _random_box(image, self.low, self.high, self.aspect)
        return _resized(image[:, rows, columns], self.size or image.shape[1], self.size or image.shape[2])


@dataclass(frozen=True)
class ResizeImage(_ImageTransform):
    """Resize an image, keeping its proportions.

    Args:
        size: The new length of the shorter side, in pixels.
    """

    size: Side = 224

    def change(self, image: Pixels) -> Pixels:
        return _resized(image, *(round(side * self.size / min(image.shape[1:])) for side in image.shape[1:]))


@dataclass(frozen=True)
class FlipImage(_ImageTransform):
    """Mirror an image at random.

    Args:
        horizontal: The probability of swapping left and right.
        vertical: The probability of swapping top and bottom.
    """

    horizontal: Fraction = 0.5
    vertical: Fraction = 0.0

    def change(self, image: Pixels) -> Pixels:
        across, down = (-1 if np.random.random() < p else 1 for p in (self.horizontal, self.vertical))
        return image[:, ::down, ::across]


@dataclass(frozen=True)
class NormaliseImage(_ImageTransform):
    """Subtract a mean from an image, and divide by a deviation.

    Args:
        mean: One value for all channels, or one for each. Several turn a grey image into one of that many channels.
        std: The standard deviation, in the same form.
    """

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
class EraseImage(_ImageTransform, LowToHigh):
    """Fill a random box of an image with one value.

    Args:
        p: The probability of doing so.
        low: The smallest share of the image's area that the box covers.
        high: The largest share.
        aspect: The box is up to this many times wider or higher, in proportion, than the image.
        value: The value to fill the box with.
    """

    p: Fraction = 0.25
    low: Fraction = 0.02
    high: Fraction = 0.33
    aspect: Aspect = 3.0
    value: Amount = 0.0

    def change(self, image: Pixels) -> Pixels:
        if np.random.random() >= self.p:
            return image
        erased, (rows, columns) = image.copy(), _random_box(image, self.low, self.high, self.aspect)
        erased[:, rows, columns] = self.value
        return erased
