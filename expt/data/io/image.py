"""Image files, through Pillow."""

import io
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from expt.data.limits import MOST_PIXELS
from expt.errors import DataError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # not all of Pillow's: some start other programs


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper values, and show what lies under transparent pixels."""
    if image.mode.startswith("I") or image.mode == "F":
        values, top = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        if not ((values >= 0) & (values <= top)).all():
            raise DataError(f"its pixels are not all within 0 to {top}; save it with 8 or 16 bits")
        return Image.fromarray((values * 255 / top).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_image(content: bytes, channels: int) -> Image.Image:
    """Upright, and grey or RGB. Of several frames, the first."""
    if not content:
        raise DataError("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, judged here, and of odd metadata
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            return _eight_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
    except Image.DecompressionBombError:
        raise DataError(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, struct.error) as error:
        raise DataError(f"it is cut off or damaged ({error})") from error
