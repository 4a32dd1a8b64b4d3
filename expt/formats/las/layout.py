"""Where the parts of a LAS file lie (ASPRS, LAS 1.4 R15).

laspy's own reader trusts every count, and its writer makes the header and its records anew. Here they stay bytes.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from expt.errors import DataError
from expt.formats.tree import truer_cause

# Each field's place in the header, its type, and the first minor version that has it.
_FIELDS = {
    "encoding": (6, "<H", 0),
    "header_size": (94, "<H", 0),
    "points_start": (96, "<I", 0),
    "record_count": (100, "<I", 0),
    "format": (104, "B", 0),
    "point_size": (105, "<H", 0),
    "legacy_count": (107, "<I", 0),
    "waveforms_start": (227, "<Q", 3),
    "extended_start": (235, "<Q", 4),
    "extended_count": (243, "<I", 4),
    "count": (247, "<Q", 4),
}
_SHORTEST_HEADER, _SCALES_AT, _MOST_RECORDS = 227, 131, 100_000
_HOLDS_WAVEFORMS = 0x2
_RECORD, _EXTENDED_RECORD = struct.Struct("<2s16sHH32s"), struct.Struct("<2s16sHQ32s")
Kind = tuple[bytes, int]  # of a record: its user and its number
LASZIP, EXTRA_BYTES, COPC_INFO = (b"laszip encoded", 22204), (b"LASF_Spec", 4), (b"copc", 1)


def cut_off(where: str) -> DataError:
    return DataError(f"it is cut off or damaged {where}; copy or download it again")


@dataclass(frozen=True)
class Record:
    """A variable-length record. Its content lies at `start`."""

    kind: Kind
    head: bytes
    start: int
    size: int


def record_bytes(kind: Kind, content: bytes, like: Record | None = None) -> bytes:
    if len(content) >= 2**16:
        raise DataError("it has too many extra fields for another to be added; drop --confidence")
    reserved, user, number, _, description = _RECORD.unpack(like.head) if like else (b"", *kind, 0, b"")
    return _RECORD.pack(reserved, user, number, len(content), description) + content


class Layout:
    """The header and the records of a file. In `header`, a number that the file's version lacks is 0."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, file.seek(0, os.SEEK_END)
        start = self.read(0, 400)
        if not start.startswith(b"LASF"):
            cause = "it does not start with LASF, so it is no LAS or LAZ file" if start else "the file is empty"
            raise truer_cause(DataError(cause), ".las", start)
        if len(start) < _SHORTEST_HEADER:
            raise cut_off("in its header")
        major, self._minor = start[24:26]
        if major != 1 or self._minor > 5:
            raise DataError(f"it is LAS {major}.{self._minor}, which is not known; save it as LAS 1.4")
        self.header = header = dict.fromkeys(_FIELDS, 0)
        for name, (at, form, since) in _FIELDS.items():
            if self._minor >= since and at + struct.calcsize(form) <= min(len(start), header["header_size"] or at + 8):
                [header[name]] = struct.unpack_from(form, start, at)
        if not _SHORTEST_HEADER <= header["header_size"] <= header["points_start"] <= self.size:
            raise cut_off("in its header")
        self.count = header["count"] or header["legacy_count"]
        self.point_format, self.is_compressed = header["format"] & 0x3F, header["format"] >= 0x40
        numbers = struct.unpack_from("<12d", start, _SCALES_AT)
        self.scales, self.offsets, self.highest, self.lowest = numbers[:3], numbers[3:6], numbers[6::2], numbers[7::2]
        self.records = list(self._walk(_RECORD, header["header_size"], header["record_count"], header["points_start"]))
        self.extended = list(
            self._walk(_EXTENDED_RECORD, header["extended_start"], header["extended_count"], self.size)
        )
        later = [header["extended_start"]] if self.extended else []
        if header["encoding"] & _HOLDS_WAVEFORMS:
            later.append(header["waveforms_start"])
        self.points_end = min([self.size, *(at for at in later if at >= header["points_start"])])

    def read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(size)

    def _walk(self, form: struct.Struct, at: int, count: int, end: int) -> Iterator[Record]:
        where = f"in the records {'before' if form is _RECORD else 'after'} its points"
        for _ in range(count):
            if count > _MOST_RECORDS or at + form.size > end:
                raise cut_off(where)
            _, user, number, size, _ = form.unpack(head := self.read(at, form.size))
            if (at := at + form.size + size) > end:
                raise cut_off(where)
            yield Record((user.partition(b"\0")[0], number), head, at - size, size)

    def contents(self, kind: Kind) -> list[bytes]:
        return [self.read(each.start, each.size) for each in (*self.records, *self.extended) if each.kind == kind]

    def header_with(self, **changes: int) -> bytes:
        header = bytearray(self.read(0, self.header["header_size"]))
        for name, value in changes.items():
            if value != self.header[name]:
                struct.pack_into(_FIELDS[name][1], header, _FIELDS[name][0], value)
        return bytes(header)
