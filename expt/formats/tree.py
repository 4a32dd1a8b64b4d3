"""The files of a folder or of a zip archive, behind one interface. Archives are never unpacked."""

import bz2
import contextlib
import copy
import functools
import io
import lzma
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from expt.data.files import file_stamps, is_litter
from expt.errors import DataError
from expt.formats import limits
from expt.formats.limits import check_ratio, check_size

_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
ZIP_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
# Files that are not what their names say, by their first bytes.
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


def _member_name(member: zipfile.ZipInfo) -> str:
    """Read a name as one on disk is read. Many tools write UTF-8 without saying so, and some write backslashes."""
    name = member.filename
    if not member.flag_bits & _IS_UTF8 and name == member.orig_filename:  # then zipfile has presumed DOS' code page
        name = name.encode("cp437").decode(errors="surrogateescape")
    return name.replace("\\", "/").removeprefix("./")


@functools.lru_cache(maxsize=1)
def _open_archive(path: Path, process: int, modified: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Open an archive once for each process, as forked ones would share a read position."""
    archive = zipfile.ZipFile(path)
    members = {_member_name(member): member for member in archive.infolist()}
    return archive, {name: member for name, member in members.items() if not name.endswith("/")}


def unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Unpack no more than the archive announces. zipfile holds to that within one read only for deflated files."""
    check_size(member.file_size, "it unpacks to")
    check_ratio(member.file_size, member.compress_size)
    if member.flag_bits & _IS_ENCRYPTED:
        raise DataError("it is protected by a password; unpack the archive, and name the folder")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        raise DataError("it is packed by a method that Python lacks, such as Deflate64; unpack the archive first")
    if member.compress_type == zipfile.ZIP_BZIP2:  # of which a few bytes can hold gigabytes
        packed = copy.copy(member)
        packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
        del packed.CRC  # that of the unpacked file
        with archive.open(packed) as raw, bz2.open(raw) as trial:
            trial.seek(member.file_size)
            if trial.read(1):
                raise zipfile.BadZipFile("it holds more than it announces")
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_LZMA:
            return file.read(member.file_size + 1)
        shutil.copyfileobj(file, content := io.BytesIO(), 4096)
        return content.getvalue()


@contextlib.contextmanager
def _from_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"it cannot be read ({error.strerror})") from error


def open_file(path: Path) -> BinaryIO:
    with _from_disk():
        if not stat.S_ISREG(path.stat().st_mode):
            raise DataError("it is not a regular file")
        return path.open("rb")


def read_file(path: Path) -> bytes:
    with _from_disk(), open_file(path) as file:
        check_size(os.fstat(file.fileno()).st_size)
        return file.read()


class FileTree:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_archive = not path.is_dir()

    def _archive(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        return _open_archive(self.path, os.getpid(), self.path.stat().st_ctime_ns)

    def stamps(self, top_only: bool = False) -> dict[str, tuple[int, ...]]:
        """List each file's relative name, with its size and other numbers that change when its content does."""
        if not self.is_archive:
            return file_stamps(self.path, top_only)
        try:
            _, members = self._archive()
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or self.path}: {error.strerror}.") from error
        except ZIP_ERRORS as error:
            with self.path.open("rb") as file:
                start = file.read(512)
            cause = "a web page, not a zip archive" if is_web_page(start) else "cut off, or not a zip archive"
            raise DataError(f"{self.path} is {cause}. Copy or download it again.") from error
        sizes = (member.file_size for member in members.values())  # a file past the limit is refused on its own
        check_ratio(sum(size for size in sizes if size <= limits.MOST_BYTES), self.path.stat().st_size, str(self.path))
        return {
            name: (member.file_size, member.CRC)
            for name, member in sorted(members.items())
            if not any(map(is_litter, name.split("/")))
        }

    def holds(self, name: str) -> bool:
        return name in self._archive()[1] if self.is_archive else (self.path / name).is_file()

    def folder_of(self, name: str) -> PurePosixPath:
        """Give a file's whole folder path, as the folder that tells what a file is may lie above the tree."""
        return PurePosixPath(self.path.absolute().as_posix(), name).parent

    def beside(self, name: str) -> list[str]:
        """List the names in the folder of the file `name`."""
        folder = name[: name.rfind("/") + 1]
        with _from_disk():
            if self.is_archive:
                names = [each.removeprefix(folder) for each in self._archive()[1] if each.startswith(folder)]
            else:
                names = [path.name for path in (self.path / folder).iterdir()]
        return sorted(folder + each for each in names if "/" not in each and not is_litter(each))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open a file, which may have any size unless it lies in an archive."""
        with io.BytesIO(self.read(name)) if self.is_archive else open_file(self.path / name) as file:
            yield file

    def read(self, name: str) -> bytes:
        if not self.is_archive:
            return read_file(self.path / name)
        try:
            archive, members = self._archive()
            return unpack(archive, members[name])
        except ZIP_ERRORS as error:
            raise DataError(f"the archive is damaged there ({error})") from error


def topmost(names: Iterable[str], file_name: str) -> str | None:
    """Find the shortest of the paths that end in this file name."""
    return min((name for name in names if PurePosixPath(name).name == file_name), key=len, default=None)


def is_web_page(start: bytes) -> bool:
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def truer_cause(error: DataError, suffix: str, content: bytes) -> DataError:
    """Say what a file that could not be read really is, if its first bytes tell."""
    if suffix in _OWN_STARTS and content.startswith(_OWN_STARTS[suffix]):
        return error
    kind = next((kind for start, kind in _IMPOSTORS.items() if re.match(start, content[:256])), None)
    return error if kind is None else DataError(f"it is {kind}")
