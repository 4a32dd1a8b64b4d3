"""Class names in the encodings that people's programs write."""

import os

import pytest

from expt.datasets.folders.listing import places_of
from expt.formats import read_shape
from expt.formats.text import read_names

NAMES = {
    "utf-8": ["niño", "桌子"],
    "utf-8-sig": ["café", "b"],
    "utf-16": ["café", "стол"],
}


@pytest.mark.parametrize("encoding", NAMES)
def test_a_list_of_names(encoding):
    assert read_names("\r\n".join(NAMES[encoding]).encode(encoding)) == NAMES[encoding]


@pytest.mark.parametrize("encoding", ["utf-8"])
def test_the_names_of_folders(encoding):
    files = [os.fsdecode(f"{name}/1.xyz".encode(encoding)) for name in NAMES[encoding]]
    assert [place.class_name for place in places_of(files).values()] == NAMES[encoding]


def test_no_byte_in_a_comment_changes_a_number():
    for byte in range(128, 256):
        content = b"# %c\n1 2 3 # a%c\n4 5 6\n" % (byte, byte)
        assert read_shape("a.xyz", content).vertices.tolist() == [[1, 2, 3], [4, 5, 6]], byte
