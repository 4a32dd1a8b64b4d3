"""Image files, through Pillow."""

import io
import re
import struct
import sys
import warnings
from dataclasses import dataclass
from typing import Any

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
_TURNS = dict(
    enumerate(
        [
            _T.FLIP_LEFT_RIGHT,
            _T.ROTATE_180,
            _T.FLIP_TOP_BOTTOM,
            _T.TRANSPOSE,
            _T.ROTATE_270,
            _T.TRANSVERSE,
            _T.ROTATE_90,
        ],
        2,
    )
)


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
