"""From an image of any depth to 8 bits, and which of its values are then black and white."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from expt.errors import DataError
from expt.formats.image import Picture

_FEWEST_LEVELS = 32  # of 256, that a data set's images must span at their type's own scale


class Extent(NamedTuple):
    low: float
    high: float
    white: float  # by the type

    @property
    def fits_type(self) -> bool:
        return self.low >= 0 and self.high <= self.white


def extent_of(picture: Picture) -> Extent | None:
    """Measure the values of an image of more than 8 bits."""
    if picture.deep is None:
        return None
    if not len(values := picture.deep[np.isfinite(picture.deep)]):
        raise DataError("none of its pixels is a finite number")
    return Extent(float(values.min()), float(values.max()), picture.white)


def fitting_range(training: Sequence[Extent], others: Sequence[Extent]) -> list[float] | None:
    """Return the range of the training images, if their type's own would clip or flatten them."""
    if not (extents := training or others):
        return None
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    span = max(each.high / each.white for each in extents) - min(each.low / each.white for each in extents)
    if all(each.fits_type for each in (*training, *others)) and not (training and 0 < 256 * span < _FEWEST_LEVELS):
        return None
    return [low, high if high > low else low + max(1, abs(low))]


def _override(low: float, high: float) -> str:
    return f"'data.pixel_range=[{low:.7g},{high:.7g}]'"


def _bulk(values: NDArray[Any]) -> tuple[float, float]:
    """Find where nearly all values lie, as a few dead or hot pixels say nothing."""
    some = values[:: 1 + len(values) // 256, :: 1 + values.shape[1] // 256].astype(np.float64)
    some = some[np.isfinite(some)]
    low, high = np.percentile(some, [1, 99]) if len(some) else (0, 0)
    return float(low), float(high)


def is_flattened(picture: Picture, pixel_range: Sequence[float] | None) -> bool:
    if picture.deep is None:
        return False
    (low, high), (black, white) = _bulk(picture.deep), pixel_range or (0, picture.white)
    return 0 < 255 * (high - low) < 2 * (white - black)


def remarks_on(picture: Picture, pixel_range: Sequence[float] | None) -> list[str]:
    remarks = [picture.remark] if picture.remark else []
    if picture.deep is None:
        return remarks
    (low, high), (black, white) = _bulk(picture.deep), pixel_range or (0, picture.white)
    scale = f"as {black:g} is black and {white:g} white"
    if is_flattened(picture, pixel_range):
        remarks.append(
            f"its values, nearly all from {low:g} to {high:g}, are flattened to almost one shade, {scale}; "
            f"set the range, such as with {_override(low, high)}"
        )
    elif max(black - low, high - white) > (white - black) / 20:
        remarks.append(
            f"its values, nearly all from {low:g} to {high:g}, are clipped, {scale}; "
            f"to train on a wider range, add {_override(min(low, black), max(high, white))}"
        )
    if missing := int((~np.isfinite(picture.deep)).sum()):
        remarks.append(f"{missing} pixel(s) that are not finite numbers were made black")
    return remarks


def _scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 256):  # so that a large image is never held in float64
        with np.errstate(invalid="ignore"):
            rows = values[start : start + 256].astype(np.float64)
        rows[~np.isfinite(rows)] = black
        scaled[start : start + 256] = ((rows - black) * 255 / (white - black)).round().clip(0, 255)
    return scaled


def eight_bit(picture: Picture, channels: int, pixel_range: Sequence[float] | None) -> Image.Image:
    """Convert to grey or RGB. Pillow alone would clip deep values, and show what lies under transparent pixels."""
    image = picture.image
    if pixel_range is None and (extent := extent_of(picture)) and not extent.fits_type:
        raise DataError(
            f"its pixels run from {extent.low:g} to {extent.high:g}, where 0 is black and {extent.white:g} white; "
            f"save it on that scale, or train with {_override(extent.low, extent.high)}"
        )
    if picture.deep is not None and (pixel_range or image.mode not in ("RGB", "RGBA")):
        values = _scaled(picture.deep, *(pixel_range or (0, picture.white)))
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        if picture.image.mode == "RGBA":
            image.putalpha(picture.image.getchannel("A"))
    try:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return (image.convert("RGB") if image.mode == "LAB" else image).convert("L" if channels == 1 else "RGB")
    except (ValueError, TypeError, OSError) as error:
        raise DataError(f"its {image.mode} colours cannot be converted ({error}); save it as RGB") from error
