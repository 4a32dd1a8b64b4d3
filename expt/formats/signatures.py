"""Files that are not what their names say, known by their first bytes."""

import re

from expt.errors import DataError

_IMPOSTORS = {
    rb"version https://git-lfs": "only Git LFS's pointer to the file; fetch that with git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page; download the file itself",
    rb"\x1f\x8b\x08": "packed by gzip; unpack it",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    rb"(?s)PK\x03\x04.{26}(\[Content_Types\]|_rels/|xl/|docProps/|mimetype)": "a workbook; save the sheet as CSV",
    rb"PK\x03\x04": "a zip archive; unpack it or, if numpy.savez wrote it, end its name in .npz",
    rb"LASF": "a LAS or LAZ file; end its name in .las or .laz",
    rb"\x93NUMPY": "a single NumPy array; end its name in .npy",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded; save its arrays with numpy.savez",
    rb"(?s).{4}ftyp(hei|mif1|avi[fs])": "an HEIF or AVIF image; convert it to JPEG or PNG",
}
_OWN_STARTS = {".npz": b"PK", ".npy": b"\x93NUMPY", ".las": b"LASF", ".laz": b"LASF"}


def truer_cause(error: DataError, suffix: str, content: bytes) -> DataError:
    """For a file that could not be read."""
    if suffix in _OWN_STARTS and content.startswith(_OWN_STARTS[suffix]):
        return error
    kind = next((kind for start, kind in _IMPOSTORS.items() if re.match(start, content[:256])), None)
    return error if kind is None else DataError(f"it is {kind}")
