"""The Point Cloud Library's PCD format: ascii, binary and binary_compressed."""

import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lzf
import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.fields import AXES, Load, Parsed, ReadColumns, as_declared, floats
from expt.formats.limits import check_count, check_size
from expt.formats.text import Lines, count, split_binary

_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f2", "f4", "f8", "b1"}
_KEYS = ("version", "fields", "columns", "size", "type", "count", "width", "height", "viewpoint", "points", "data")
_LZF_BEST_RATIO = 88  # three bytes repeat at most 264
_ALPHA_OF_PCLS_SAMPLES = 0x4A  # as in 4.2108e+06, which some programs save again as 4210800


@dataclass(frozen=True)
class _Header:
    names: list[str]
    types: list[np.dtype[Any]]
    counts: list[int]
    points: int
    form: str
    end: int  # the index of the line after it


def _header(lines: Lines) -> _Header:
    entries: dict[str, tuple[int, list[str]]] = {}
    for index, text in enumerate(lines.texts):
        key, *words = text.lower().split()
        if key not in _KEYS or not (words or key == "version"):
            raise lines.error(index, f"expected a line of a PCD header, found {text[:60]!r}")
        entries["fields" if key == "columns" else key] = index, words
        if key == "data":
            break
    is_text = "data" in entries and entries["data"][1][0] == "ascii"  # whose early versions name no types
    needed = ("fields", "data") if is_text else ("fields", "size", "type", "data")
    if missing := [key.upper() for key in needed if key not in entries]:
        raise DataError(f"it is cut off, or not PCD: the header has no {missing[0]}")

    def numbers(key: str, default: list[int]) -> list[int]:
        return [count(lines, entries[key][0], word) for word in entries[key][1]] if key in entries else default

    at, names = entries["fields"]
    kinds = entries["type"][1] if "type" in entries else ["f"] * len(names)
    sizes, counts = numbers("size", [4] * len(names)), numbers("count", [1] * len(names))
    types = [f"{kind}{size}" for kind, size in zip(kinds, sizes, strict=False)]
    if not (len(names) == len(kinds) == len(sizes) == len(counts) and set(types) <= _TYPES and all(counts)):
        raise lines.error(at, "FIELDS, SIZE, TYPE and COUNT do not describe the same, known fields")
    if not set(AXES) <= {name for name, number in zip(names, counts, strict=True) if number == 1}:
        raise lines.error(at, f"expected the fields x, y and z, found {' '.join(names)[:60]}")
    height = numbers("height", [1])[0]
    points = numbers("points", [numbers("width", [0])[0] * height])[0]
    if not points:
        raise DataError("it has no points")
    dtypes = [np.dtype(f"<{each.replace('b', 'u')}") for each in types]
    return _Header(names, dtypes, counts, points, entries["data"][1][0], entries["data"][0] + 1)


def _text_reader(lines: Lines, header: _Header) -> ReadColumns:
    rows = range(header.end, len(lines.texts))
    if len(rows) != header.points:
        cause = "it is cut off: " if len(rows) < header.points else ""
        raise DataError(f"{cause}the header promises {header.points} points, but {len(rows)} lines follow")
    starts = [0, *itertools.accumulate(header.counts)]
    table = lines.table(rows, starts[-1])
    if table is None and (is_short := lines.widths(rows) < starts[-1]).any():
        row = rows[int(is_short.argmax())]
        cause = "it is cut off: " if row == rows[-1] else ""
        raise lines.error(row, f"{cause}a point has {starts[-1]} values")

    def read(which: Sequence[int]) -> NDArray[Any]:
        columns = [column for each in which for column in range(starts[each], starts[each + 1])]
        return as_declared(lines.columns(rows, table=table)(columns), [header.types[each] for each in which])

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
    check_count(points)

    def field(at: int) -> NDArray[Any]:
        kind = header.types[at]
        return np.ndarray((points, header.counts[at]), kind, data, starts[at], (strides[at], kind.itemsize))

    return lambda which: np.hstack(list(map(field, which)))


def channels_of(packed: NDArray[Any]) -> NDArray[np.uint8]:
    """Unpack colours: blue, green and red are the low bytes of one number, which is often stored as a float."""
    if packed.itemsize != 4:
        raise DataError("its colours are not packed into four bytes")
    return np.ascontiguousarray(packed).view(np.uint8).reshape(-1, 4)[:, 2::-1]


def _text_colours(lines: Lines, header: _Header, read: ReadColumns, at: int) -> NDArray[Any]:
    """Unpack colours from text, where a float stands for its bits. Many programs write those as a whole number."""
    column, rows = sum(header.counts[:at]), range(header.end, len(lines.texts))
    values, is_float = floats(read([at]))[:, 0], header.types[at].kind == "f"
    is_lost = ~np.isfinite(values)  # opaque colours with much red are NaNs, which text does not tell apart
    numbers = np.where(is_lost, 0, values)
    with np.errstate(over="ignore"):
        as_floats = numbers.astype(np.float32)
    words = (lines.texts[row].split()[column] for row in itertools.compress(rows, ~is_lost))
    are_whole = not is_float or all(word.lstrip("-").isdigit() for word in words)
    if are_whole and ((numbers == numbers.round()) & (numbers >= -(2**31)) & (numbers < 2**32)).all():
        channels = channels_of(numbers.astype(np.int64).astype(np.uint32))
        is_like_samples = (as_floats.view(np.uint32) >> 24 == _ALPHA_OF_PCLS_SAMPLES).all()
        if is_float and is_like_samples and len(np.unique(numbers)) <= 8:  # more floats would show decimals
            raise DataError(
                f"its rgb has TYPE F but no decimals: {numbers[0]:.0f} is {channels_of(as_floats)[0].tolist()} as a "
                f"float, and {channels[0].tolist()} as a whole number; write a decimal point for the first, or TYPE U"
            )
    elif numbers.any():
        channels = channels_of(as_floats)
    else:
        raise DataError("its rgb is 0 everywhere, as when a packed float has too few decimals; save it as binary")
    return np.where(is_lost[:, None], np.nan, channels / 255) if is_lost.any() else channels


def read_pcd(content: bytes) -> Parsed:
    parts = split_binary(content, rb"DATA[ \t]+binary\w*")
    lines = parts[0] if parts else Lines(content)
    header = _header(lines)
    if not (header.form in ("binary", "binary_compressed") if parts else header.form == "ascii"):
        raise lines.error(header.end - 1, "expected DATA ascii, binary or binary_compressed, and then the points")
    read = _binary_reader(parts[1], header) if parts else _text_reader(lines, header)
    names = list(header.names)
    arrays: dict[str, Load] = {}
    if name := next((name for name in ("rgb", "rgba") if name in names), None):
        at = names.index(name)
        names[at] = "_"
        if header.counts[at] > 1:
            arrays["colour"] = functools.partial(read, [at])
        elif parts:
            arrays["colour"] = lambda: channels_of(read([at]))
        else:
            arrays["colour"] = functools.partial(_text_colours, lines, header, read, at)
    vertices = floats(read([names.index(axis) for axis in AXES]))
    return Parsed(read, len(names), names, vertices, arrays=arrays, is_scan=True)
