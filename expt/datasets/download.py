"""Fetching an archive: it appears under its name only when it is whole and its checksum is right."""

import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import requests

from expt._base.files import atomic_writer, cache_root
from expt._base.processes import exclusively
from expt._base.terminal import progress
from expt.datasets.cache import CACHE_ELSEWHERE
from expt.errors import DataError
from expt.formats.tree import is_web_page

CONNECT_SECONDS = 4
SILENCE_SECONDS = 15


@dataclass(frozen=True)
class Archive:
    name: str
    url: str
    size: int
    sha256: str
    is_gzip: bool = False  # then the checksum is that of what it unpacks to


def _receive(archive: Archive, file: BinaryIO) -> None:
    digest, unpacker = hashlib.sha256(), zlib.decompressobj(wbits=31)
    with requests.get(archive.url, stream=True, timeout=(CONNECT_SECONDS, SILENCE_SECONDS)) as response:
        if not response.ok:
            raise DataError(f"the server answered {response.status_code} {response.reason}")
        length = response.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else archive.size
        with progress(f"Downloading {archive.url} ({size / 1e6:,.0f} MB)", size) as advance:
            for chunk in response.iter_content(2**16):
                if not file.tell() and is_web_page(chunk):
                    raise DataError("the server sent a web page instead of the archive")
                digest.update(unpacker.decompress(chunk) if archive.is_gzip else chunk)
                file.write(chunk)
                advance(len(chunk))
    if archive.is_gzip and not unpacker.eof:
        raise DataError("the transfer was cut off")
    if digest.hexdigest() != archive.sha256.lower():
        raise DataError(
            f"the {file.tell():,} bytes received have the checksum {digest.hexdigest()}, not {archive.sha256}, "
            "so they are cut off or another file"
        )


def _cause(error: Exception) -> str:
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return "the server did not answer in time"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection could be made to the server"
    if isinstance(error, requests.ConnectionError):
        return "the server cannot be reached; this machine may be offline"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the transfer was cut off"
    return str(error)


def download(archive: Archive, folder: Path) -> Path:
    path = folder / archive.name
    # The lock lives with the caches, so that a failure leaves nothing among the user's data.
    lock = cache_root() / "locks" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    try:
        with exclusively(lock, f"downloading {archive.name}", CACHE_ELSEWHERE):
            if not path.exists():
                folder.mkdir(parents=True, exist_ok=True)
                with atomic_writer(path) as file:
                    _receive(archive, file)
    except (DataError, OSError, zlib.error) as error:  # the errors of requests are OSErrors
        raise DataError(
            f"Cannot download {archive.url}: {_cause(error)}.\n"
            f"Fetch that file another way and put it at {path}, or point data.root (or EXPT_DATA) "
            "at a folder that holds the data set."
        ) from error
    return path
