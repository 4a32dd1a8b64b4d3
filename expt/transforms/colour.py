"""Transforms of a cloud's `colour`, which runs from 0 to 1 until it is normalised."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from expt._base.validation import Amount, Fraction, NonNegativeAmount, PositiveAmount, Range
from expt.errors import DataError
from expt.transforms.points import Cloud, Points, PointTransform


class _ColourTransform(PointTransform):
    _clips: ClassVar[bool] = True

    def recolour(self, colour: Points) -> Points:
        raise NotImplementedError

    def change(self, cloud: Cloud) -> Cloud:
        colour = np.asarray(cloud.get("colour", ()))
        if colour.shape != (len(cloud["pos"]), 3) or colour.dtype.kind != "f" or colour.min() < 0 or colour.max() > 1:
            raise DataError(
                f"{type(self).__name__} needs a field 'colour' of shape (points, 3), from 0 to 1. Remove the step, "
                "put it before NormaliseColour, or set data.features=[colour] to learn which files have no colours."
            )
        changed = self.recolour(colour)
        return {"colour": (changed.clip(0, 1) if self._clips else changed).astype(colour.dtype)}


@dataclass(frozen=True)
class JitterColour(_ColourTransform):
    """Add Gaussian noise to each point's colour.

    Args:
        sigma: The noise's standard deviation, for colours from 0 to 1.
    """

    sigma: NonNegativeAmount = 0.02

    def recolour(self, colour: Points) -> Points:
        return colour + np.random.normal(0, self.sigma, colour.shape)


@dataclass(frozen=True)
class ShiftColour(_ColourTransform):
    """Shift the colours of a whole cloud by one random amount for each channel.

    Args:
        distance: The largest shift, for colours from 0 to 1.
    """

    distance: Fraction = 0.05

    def recolour(self, colour: Points) -> Points:
        return colour + np.random.uniform(-self.distance, self.distance, 3)


@dataclass(frozen=True)
class AutoContrast(_ColourTransform):
    """Stretch each channel of a cloud's colours towards the whole range from 0 to 1.

    Args:
        blend: How far to go, from 0 for no change to 1 for the whole range. None draws it anew each time.
    """

    blend: Fraction | None = None

    def recolour(self, colour: Points) -> Points:
        low, span = colour.min(axis=0), np.ptp(colour, axis=0)
        stretched = np.where(span > 0, (colour - low) / np.where(span > 0, span, 1), colour)
        return np.asarray(colour + (np.random.random() if self.blend is None else self.blend) * (stretched - colour))


@dataclass(frozen=True)
class HueSaturation(_ColourTransform):
    """Turn the hue and scale the saturation of a whole cloud's colours, at random.

    Args:
        hue: The largest turn, as a share of the colour circle, up to 0.5.
        saturation: The factor is drawn between 1 minus this and 1 plus this.
    """

    hue: Annotated[float, Range(at_least=0, at_most=0.5)] = 0.1
    saturation: Fraction = 0.2

    def recolour(self, colour: Points) -> Points:
        value, chroma = colour.max(axis=1), np.ptp(colour, axis=1)
        strongest, rows = colour.argmax(axis=1), np.arange(len(colour))
        lean = colour[rows, (strongest + 1) % 3] - colour[rows, (strongest + 2) % 3]
        sixths = 2 * strongest + lean / np.where(chroma > 0, chroma, 1) + 6 * np.random.uniform(-self.hue, self.hue)
        chroma = np.minimum(value, chroma * (1 + np.random.uniform(-self.saturation, self.saturation)))
        # A channel is full within a sixth of the circle from its own hue, and at its lowest beyond a third.
        away = np.abs((sixths[:, None] - np.array([0, 2, 4]) + 3) % 6 - 3)
        return np.asarray(value[:, None] - chroma[:, None] * (away - 1).clip(0, 1))


@dataclass(frozen=True)
class NormaliseColour(_ColourTransform):
    """Subtract a mean from a cloud's colours, and divide by a deviation. Put it after the other colour steps.

    Args:
        mean: The mean of red, green and blue, for colours from 0 to 1.
        std: The standard deviation of each.
    """

    mean: tuple[Amount, Amount, Amount] = (0.5, 0.5, 0.5)
    std: tuple[PositiveAmount, PositiveAmount, PositiveAmount] = (0.25, 0.25, 0.25)
    _clips: ClassVar[bool] = False

    def recolour(self, colour: Points) -> Points:
        return np.asarray((colour - np.array(self.mean)) / np.array(self.std))
