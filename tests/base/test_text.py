"""Text is UTF-8, or what its byte-order mark says. Other bytes are harmless until a name that has them is used."""

import os
import unicodedata
import zipfile

import pytest

import expt
from expt._base.text import decode
from expt.datasets.sample_readers import CloudReader
from expt.formats import read_shape
from expt.formats.text import read_labels

POINTS = b"1 2 3\n4 5 6\n"
CODE_PAGES = {
    "cp1250": ["ściana", "podłoga"],
    "cp852": ["příčka", "stůl"],
    "cp1254": ["ağaç", "çeşme"],
    "cp1252": ["forêt", "cœur"],
    "cp1251": ["стол", "стул"],
    "gbk": ["桌子", "窗户"],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_its_mark(encoding):
    assert decode("stůl 桌子\n".encode(encoding)) == "stůl 桌子\n"


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_a_class_list_in_a_code_page_is_refused(encoding, tmp_path):
    (tmp_path / "a.xyz").write_bytes(b"1 2 3 0\n4 5 6 1\n")
    (tmp_path / "classes.txt").write_text("\n".join(CODE_PAGES[encoding]), encoding)
    with pytest.raises(expt.DataError, match=r"classes\.txt: .*save the file as UTF-8"):
        expt.data.Parts(str(tmp_path))
    (tmp_path / "classes.txt").write_bytes(b"# \xe8\n" + "\n".join(CODE_PAGES[encoding]).encode())
    assert list(expt.data.Parts(str(tmp_path)).class_names) == CODE_PAGES[encoding]


def folder_of(root, paths):
    for path in paths:
        (file := root / "data" / os.fsdecode(path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(POINTS)
    return str(root / "data")


def archive_of(root, paths):
    """Write the names' bytes without saying what their encoding is, as many tools do."""
    stand_ins = {path: chr(ord("A") + at) * len(path) for at, path in enumerate(paths)}
    with zipfile.ZipFile(file := root / "data.zip", "w") as archive:
        for name in stand_ins.values():
            archive.writestr(name, POINTS)
    for path, name in stand_ins.items():
        file.write_bytes(file.read_bytes().replace(name.encode(), path))
    return str(file)


@pytest.mark.parametrize("make", [folder_of, archive_of])
@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_class_folders_in_a_code_page_are_refused(encoding, make, tmp_path):
    path = make(tmp_path, [f"{name}/1.xyz".encode(encoding) for name in CODE_PAGES[encoding]])
    with pytest.raises(expt.DataError, match=r"data.* class folder .* is not UTF-8"):
        expt.data.CloudFolder(path)


@pytest.mark.parametrize("make", [folder_of, archive_of])
def test_names_that_are_no_classes_may_have_any_bytes(make, tmp_path):
    paths = [b"\xe8/" + name.encode() + file for name in ("stůl", "židle") for file in (b"/\xe8.xyz", b"/\xe9.xyz")]
    data = expt.data.CloudFolder(make(tmp_path, paths), val_fraction=0, test_fraction=0)
    assert (list(data.class_names), len(data.datasets["train"])) == (["stůl", "židle"], 4)


def test_a_column_in_a_code_page_is_refused_once_it_is_used():
    table = "Měření\nx,y,z,výška\n1,2,3,7\n4,5,6,8\n"
    assert read_shape("a.csv", table.encode("cp1250")).vertices.tolist() == [[1, 2, 3], [4, 5, 6]]
    for name in ("výška", "v_ka"):
        with pytest.raises(expt.DataError, match="save the file as UTF-8"):
            CloudReader(None, [name]).parse("a.csv", table.encode("cp1250"))
    for form in ("NFC", "NFD"):
        content = unicodedata.normalize(form, table).encode()
        assert CloudReader(None, ["výška"]).parse("a.csv", content).sample["x"].tolist() == [[7], [8]]


def test_no_byte_in_a_comment_or_a_title_changes_a_number():
    for byte in range(128, 256):
        content = b"%ctitle\n# %c\n1 2 3 # a%c\n4 5 6\n" % (byte, byte, byte)
        assert read_shape("a.xyz", content).vertices.tolist() == [[1, 2, 3], [4, 5, 6]], byte
    assert read_labels("Étiquette\n1\n2\n".encode("cp1252")).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "content"), [("a.xyz", "1.0\xa02.0\xa03.0\r\n4\xa05\xa06\r\n\x1a"), ("a.obj", "v 1 2 3\nv\xa04 5 6\n")]
)
def test_spaces_that_do_not_break_count_only_in_unicode(name, content):
    assert read_shape(name, content.encode()).vertices.tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(expt.DataError, match=r"line \d: .*save the file as UTF-8"):
        read_shape(name, content.encode("cp1252"))
