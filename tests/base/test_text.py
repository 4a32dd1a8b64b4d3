"""Class names in the encodings that people's programs write."""

import os

import pytest

from expt._base.text import same_names
from expt.datasets.folders.listing import places_of
from expt.formats import read_shape
from expt.formats.lists import read_names

NAMES = {
    "utf-8": ["niño", "桌子"],
    "utf-8-sig": ["café", "b"],
    "utf-16": ["café", "стол"],
    "cp1252": ["bâtiment", "végétation", "cœur"],
    "latin-1": ["Bäume", "Straße", "forêt", "rivière", "señal"],
    "cp1251": ["стол", "дверь"],
    "cp932": ["椅子", "ドア"],
    "gbk": ["桌子", "窗户"],
}


@pytest.mark.parametrize("encoding", NAMES)
def test_a_list_of_names(encoding):
    assert read_names("\r\n".join(NAMES[encoding]).encode(encoding)) == NAMES[encoding]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "cp1251", "gbk"])
def test_the_names_of_folders(encoding):
    files = [os.fsdecode(f"{name}/1.xyz".encode(encoding)) for name in NAMES[encoding]]
    assert [place.class_name for place in places_of(files).values()] == NAMES[encoding]


def test_no_byte_in_a_comment_changes_a_number():
    for byte in range(128, 256):
        content = b"# %c\n1 2 3 # a%c\n4 5 6\n" % (byte, byte)
        assert read_shape("a.xyz", content).vertices.tolist() == [[1, 2, 3], [4, 5, 6]], byte


def test_a_dos_file_with_non_breaking_spaces():
    assert read_shape("a.xyz", b"1.0\xa02.0\xa03.0\r\n4\xa05\xa06\r\n\x1a").vertices.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_stored_run_with_garbled_names_has_the_same_names():
    garbled = [name.encode("cp1251").decode("latin-1") for name in NAMES["cp1251"]]
    assert same_names(garbled, NAMES["cp1251"])
    assert not same_names(NAMES["latin-1"][:2], NAMES["gbk"])
    assert not same_names(NAMES["cp1251"], NAMES["cp1251"][::-1])
    assert not same_names(NAMES["latin-1"], NAMES["latin-1"][::-1])
