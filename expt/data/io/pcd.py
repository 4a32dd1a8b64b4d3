"""The Point Cloud Library's PCD format: ascii, binary and binary_compressed."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lzf
import numpy as np
from numpy.typing import NDArray

from expt.data.geometry import Shape
from expt.data.io.columns import ReadColumns, field_or_error, finite, named_fields
from expt.data.io.text import Lines, count, split_binary
from expt.data.limits import check_size
from expt.errors import DataError

_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f4", "f8"}
_KEYS = ("version", "fields", "columns", "size", "type", "count", "width", "height", "viewpoint", "points", "data")
_LZF_BEST_RATIO = 88  # three bytes repeat at most 264


@dataclass(frozen=True)
class _Header:
    names: list[str]
    types: list[np.dtype[Any]]
    counts: list[int]
    points: int
    is_organised: bool
    form: str
    end: int  # the index of the line after it


def _header(lines: Lines) -> _Header:
    entries: dict[str, tuple[int, list[str]]] = {}
    for index, text in enumerate(lines.texts):
        key, *words = text.lower().split()
        if key not in _KEYS or not words:
            raise lines.error(index, f"expected a line of a PCD header, found {text[:60]!r}")
        entries["fields" if key == "columns" else key] = index, words
        if key == "data":
            break
    if missing := [key.upper() for key in ("fields", "size", "type", "data") if key not in entries]:
        raise DataError(f"it is cut off, or not PCD: the header has no {missing[0]}")

    def numbers(key: str, default: list[int]) -> list[int]:
        return [count(lines, entries[key][0], word) for word in entries[key][1]] if key in entries else default

    (at, names), kinds = entries["fields"], entries["type"][1]
    sizes, counts = numbers("size", []), numbers("count", [1] * len(names))
    types = [f"{kind}{size}" for kind, size in zip(kinds, sizes, strict=False)]
    if not (len(names) == len(kinds) == len(sizes) == len(counts) and set(types) <= _TYPES and all(counts)):
        raise lines.error(at, "FIELDS, SIZE, TYPE and COUNT do not describe the same, known fields")
    if not {"x", "y", "z"} <= set(names):
        raise lines.error(at, f"expected the fields x, y and z, found {' '.join(names)[:60]}")
    height = numbers("height", [1])[0]
    points = numbers("points", [numbers("width", [0])[0] * height])[0]
    if not points:
        raise DataError("it has no points")
    dtypes = [np.dtype(f"<{each}") for each in types]
    return _Header(names, dtypes, counts, points, height > 1, entries["data"][1][0], entries["data"][0] + 1)


def _text_reader(lines: Lines, header: _Header) -> ReadColumns:
    rows = range(header.end, len(lines.texts))
    if len(rows) != header.points:
        cause = "it is cut off: " if len(rows) < header.points else ""
        raise DataError(f"{cause}the header promises {header.points} points, but {len(rows)} lines follow")
    starts = [0, *itertools.accumulate(header.counts)]
    if len(lines.texts[-1].split()) < starts[-1]:
        raise lines.error(rows[-1], f"it is cut off: a point has {starts[-1]} values")

    def read(which: Sequence[int]) -> NDArray[Any]:
        value = "a coordinate" if header.names[which[0]] == "x" and not header.is_organised else None
        return lines.numbers(rows, [starts[each] for each in which], np.float64, "a point", value=value)

    return read


def _decompressed(data: memoryview, size: int) -> bytes:
    stored, whole = struct.unpack_from("<II", data) if len(data) >= 8 else (1, 0)
    if stored > len(data) - 8 or whole != size or whole > stored * _LZF_BEST_RATIO:
        raise DataError("it is cut off: the compressed data does not hold what the header promises")
    check_size(whole, "its data unpacks to")
    try:
        content: bytes | None = lzf.decompress(bytes(data[8 : 8 + stored]), whole)
    except ValueError:
        content = None
    if content is None or len(content) != whole:
        raise DataError("its compressed data is damaged")
    return content


def _binary_reader(data: memoryview, header: _Header) -> ReadColumns:
    widths = [kind.itemsize * number for kind, number in zip(header.types, header.counts, strict=True)]
    starts, points = [0, *itertools.accumulate(widths)], header.points
    if header.form == "binary_compressed":  # which stores one field after another
        data = memoryview(_decompressed(data, points * starts[-1]))
        starts, strides = [start * points for start in starts], widths
    elif points * starts[-1] > len(data):
        raise DataError(f"it is cut off: the header promises {points} points, but it holds {len(data) // starts[-1]}")
    else:
        strides = [starts[-1]] * len(widths)
    return lambda which: np.column_stack(
        [np.ndarray(points, header.types[each], data, starts[each], (strides[each],)) for each in which]
    )


def _unpacked_colours(read: ReadColumns, column: int) -> NDArray[np.uint8]:
    """Blue, green and red are the low bytes of one number, which is often stored as a float."""
    packed = read([column])[:, 0]
    if packed.dtype == np.float64:  # from text, where it is written either way
        is_whole = ((packed == packed.round()) & (packed >= 0) & (packed < 2**32)).all()
        with np.errstate(over="ignore"):
            packed = packed.astype(np.uint32) if is_whole else finite(packed, "a colour").astype(np.float32)
    if packed.itemsize != 4:
        raise DataError("its colours are not packed into four bytes")
    return np.ascontiguousarray(packed).view(np.uint8).reshape(-1, 4)[:, 2::-1]


def read_pcd(content: bytes) -> Shape:
    parts = split_binary(content, rb"DATA[ \t]+binary(?:_compressed)?")
    lines = parts[0] if parts else Lines(content)
    header = _header(lines)
    if not (header.form.startswith("binary") if parts else header.form == "ascii"):
        raise lines.error(header.end - 1, "expected DATA ascii, binary or binary_compressed, and then the points")
    read_all = _binary_reader(parts[1], header) if parts else _text_reader(lines, header)
    vertices = read_all([header.names.index(axis) for axis in "xyz"])
    # A depth camera's grid marks the pixels that saw nothing with NaN.
    seen = ~np.isnan(vertices).all(axis=1) if header.is_organised else np.ones(len(vertices), bool)
    if not seen.any():
        raise DataError("all its points are NaN")

    def read(which: Sequence[int]) -> NDArray[Any]:
        return np.asarray(read_all(which)[seen])

    fields = named_fields(header.names, read)
    if name := next((name for name in ("rgb", "rgba") if name in header.names), None):
        fields["colour"] = field_or_error("colour", _unpacked_colours, read, header.names.index(name))
    remark = None if seen.all() else f"{(~seen).sum()} empty pixel(s) of its grid were left out"
    return Shape(finite(vertices[seen]), remark=remark, fields=fields)
