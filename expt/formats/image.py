"""Image files, through Pillow: from any depth to 8 bits, and which of their values are then black and white."""

import io
import re
import struct
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from expt.errors import DataError
from expt.formats.limits import MOST_PIXELS
from expt.formats.tree import truer_cause

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # not all of Pillow's: some start other programs
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, LookupError, struct.error)
_T = Image.Transpose
# What sets an image upright, by its EXIF orientation.
_MIRRORS = {2: _T.FLIP_LEFT_RIGHT, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 7: _T.TRANSVERSE}
_TURNS = {3: _T.ROTATE_180, 6: _T.ROTATE_270, 8: _T.ROTATE_90, **_MIRRORS}
_FEWEST_LEVELS = 32  # of 256, that a data set's images must span at their type's own scale


@dataclass(frozen=True)
class Picture:
    """An image that is upright. Of several frames, it is the first."""

    image: Image.Image
    deep: NDArray[Any] | None = None  # (height, width, 1 or 3), if its values have more than 8 bits
    remark: str | None = None

    @property
    def white(self) -> int:
        """The value of white in `deep`, by its type."""
        return 1 if self.image.mode == "F" else 65535


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF file
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:  # as in a viewer, notes that cannot be read do not spoil the picture
        return image
    return image if turn is None else image.transpose(turn)


def _high_bytes(image: Image.Image) -> NDArray[np.uint16]:
    """Make 16-bit colours from their high bytes, where Pillow gives no more."""
    return np.asarray(_upright(image))[..., :3].astype(np.uint16) * np.uint16(257)


def _deep_colours(content: bytes) -> NDArray[np.uint16] | None:
    """Read 16-bit colours. Pillow keeps their high bytes; told that they have the other order, it keeps the low."""
    high, low = (Image.open(io.BytesIO(content), formats=_FORMATS) for _ in range(2))
    tiles: list[Any] = list(getattr(low, "tile", ()))
    if not tiles or not tiles[0][3]:
        return None
    codec, _, offset, arguments = tiles[0]
    if codec == "ppm_plain" and arguments[1] > 255:
        return _high_bytes(high)
    if high.format == "TIFF" and (tags := high.getexif()).get(ExifTags.Base.PlanarConfiguration) == 2:
        if np.max(tags.get(ExifTags.Base.BitsPerSample, 8)) <= 8:
            return None
        if codec == "raw":  # which Pillow takes for twice as many 8-bit pixels
            raise DataError("its 16-bit colours lie in separate planes, which Pillow misreads; save them interleaved")
        return _high_bytes(high)
    if codec == "ppm" and arguments[1] > 255:
        values = np.frombuffer(content, ">u2", 3 * low.width * low.height, offset).reshape(low.height, -1, 3)
        return np.asarray(np.minimum(values * np.float32(65535 / arguments[1]), 65535), np.uint16)
    layout = arguments if isinstance(arguments, str) else arguments[0]
    if not (found := re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", str(layout))):
        return None
    is_big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
    other = "RGBA" if found[1] == "LA" else f"{found[1]};16{'L' if is_big else 'B'}"
    for at, tile in enumerate(tiles):
        parts = (*tile[:3], other if isinstance(tile[3], str) else (other, *tile[3][1:]))
        tiles[at] = parts if type(tile) is tuple else type(tile)(*parts)
    low.tile = tiles
    channels = [1] if found[1] == "LA" else [0, 1, 2]
    upper, lower = (np.asarray(_upright(each))[..., channels] for each in (high, low))
    return np.asarray(upper.astype(np.uint16) << 8 | lower, np.uint16)


def _read(content: bytes) -> Picture:
    opened = Image.open(io.BytesIO(content), formats=_FORMATS)
    if opened.width * opened.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    has_more = opened.format != "MPO" and getattr(opened, "is_animated", False)  # a camera adds previews
    remark = "it has several frames or pages, of which only the first is used" if has_more else None
    image = _upright(opened)
    if image.mode.startswith("I") or image.mode == "F":
        return Picture(image, np.asarray(image)[..., None], remark)
    may_be_deep = opened.format in ("PNG", "TIFF", "PPM") and image.mode in ("RGB", "RGBA")
    return Picture(image, _deep_colours(content) if may_be_deep else None, remark)


def read_image(content: bytes) -> Picture:
    if not content:
        raise DataError("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, judged here, and of odd metadata
            return _read(content)
    except Image.DecompressionBombError:
        raise DataError(f"it has more than the limit of {MOST_PIXELS:,} pixels; scale it down or split it") from None
    except UnidentifiedImageError:
        if content.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            raise DataError(
                "it is a TIFF file that is cut off, or has pixels that Pillow cannot read, such as 64-bit floats, "
                "colours as floats or more than four bands; save one band of up to 32 bits, or RGB of 8 or 16"
            ) from None
        error = DataError(f"it is not an image in one of the formats {', '.join(_FORMATS)}, or its header is damaged")
        raise truer_cause(error, "", content) from None
    except _DAMAGE as error:
        raise DataError(f"it is cut off or damaged ({error})") from error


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
