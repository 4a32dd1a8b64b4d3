"""Images of more than 8 bits, and damaged ones."""

import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings

import expt
from expt.data import ImageFolder, sample_reader
from expt.datasets.sample_readers import ImageReader
from tests.configs import config_of
from tests.datasets.folders import encoded, put
from tests.formats.test_formats import EDITS, SEEDED, mangled

RAMP = np.arange(64).reshape(8, 8)


def deep_colour_png(pixels):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


DEEP = {
    "dim.png": lambda values: encoded(values.astype(np.uint16)),
    "colour.png": lambda values: deep_colour_png(np.dstack([values] * 3)),
    "colour.ppm": lambda values: b"P6 8 8 65535\n" + np.dstack([values] * 3).astype(">u2").tobytes(),
    "signed.tif": lambda values: encoded((values * 16 - 1024).astype(np.int32), "TIFF"),
    "kelvin.tif": lambda values: encoded((values / 4 + 280).astype(np.float32), "TIFF"),
}


@pytest.mark.parametrize("kind", DEEP)
def test_the_training_images_set_one_range_for_all(tmp_path, kind):
    for name, values in {"train/a": RAMP, "train/b": RAMP + 192, "test/a": RAMP + 100, "test/b": RAMP + 200}.items():
        path = put(tmp_path, f"{name}/{kind}", DEEP[kind](values))
    data = ImageFolder(str(tmp_path), 8, 1, val_fraction=0)
    found = [sample["x"][0] * 255 for split in ("train", "test") for sample in data.datasets[split]]
    np.testing.assert_allclose(found, [RAMP, RAMP + 192, RAMP + 100, (RAMP + 200).clip(0, 255)], atol=1e-3)
    config = config_of("data=image_folder", "data.path=gone", "data.size=8", "data.channels=1")["data"]
    np.testing.assert_array_equal(sample_reader(config | data.settings).read(path).sample["x"][0] * 255, found[3])


def test_images_that_fill_their_types_range_keep_it(tmp_path):
    for name in "ab":
        put(tmp_path, f"{name}/1.png", encoded((RAMP * 514).astype(np.uint16)))
    data = ImageFolder(str(tmp_path), 8, 1)
    assert data.settings == {"pixel_range": None}
    np.testing.assert_allclose(data.datasets["train"][0]["x"][0] * 255, 2 * RAMP, atol=1e-3)


def test_an_image_that_its_range_flattens_or_clips_is_mentioned():
    content = DEEP["dim.png"](RAMP)
    assert "flattened" in ImageReader(8, 1, pixel_range=None).parse("a.png", content).remark
    assert "clipped" in ImageReader(8, 1, pixel_range=(0, 30)).parse("a.png", content).remark
    assert ImageReader(8, 1, pixel_range=(0, 63)).parse("a.png", content).remark is None
    np.testing.assert_allclose(ImageReader(8, 1).parse("a.png", content).sample["x"][0] * 65535, RAMP, atol=1e-3)
    with pytest.raises(expt.DataError, match=r"'data\.pixel_range=\[280,295\.75\]'"):
        ImageReader(8, 1, pixel_range=None).parse("a.tif", DEEP["kelvin.tif"](RAMP))


PLAIN = {form: encoded(RAMP.astype(np.uint8), form) for form in ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [*PLAIN, *DEEP])
@settings(SEEDED, max_examples=60)
@given(EDITS)
def test_a_mangled_image_gives_a_sound_sample_or_a_message(kind, edits):
    with contextlib.suppress(expt.DataError):
        x = ImageReader(4).parse("a.png", mangled(PLAIN.get(kind) or DEEP[kind](RAMP), edits)).sample["x"]
        assert x.shape == (3, 4, 4)
        assert ((x >= 0) & (x <= 1)).all()
