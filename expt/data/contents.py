"""Samples as 64-bit numbers that follow from their inputs, whether those lie in an array, in a list or in files."""

import functools
import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from expt.data.batches import named_fields
from expt.data.folds import Rows

Ids = NDArray[np.uint64]
_PICKS = 256  # of an array's numbers, so many stand for all
_ROWS_AT_ONCE, _COMPARED_ROWS, _PAGE = 4096, 32, 4096
_BITS_IN_TEXT, _BITS_IN_FILES = 3, 1.25  # for each byte, by a cautious guess: files have headers and separators
_BITS_IN_A_MEASUREMENT = 70  # a fraction that does not repeat, of which three are a sample's own
_NUMBERS = (int, float, np.integer, np.floating)
_TARGET = re.compile(r"_*(y|ys|labels?|targets?|class(es)?)(_.*)?", re.IGNORECASE)
_NAME = re.compile(r".{0,15}|\S{,31}|\S*/\S*|.*\.\w{2,5}")  # too short to be a sample's text, or like a file's


class Contents(NamedTuple):
    ids: Ids
    bits: NDArray[np.float64]  # about how much each sample says. The more, the less likely it comes twice by chance


def mixed(numbers: NDArray[Any]) -> Ids:
    """Scatter whole numbers over 64 bits, one to one (SplitMix64)."""
    ids = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        ids = (ids ^ ids >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(ids ^ ids >> np.uint64(31))


def hashed(texts: Iterable[str | bytes]) -> Ids:
    encoded = (text.encode(errors="surrogatepass") if isinstance(text, str) else text for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in encoded), "<u8")


def is_target(name: Any) -> bool:
    return _is_target(str(name))


@functools.lru_cache(1024)
def _is_target(name: str) -> bool:
    return _TARGET.fullmatch(name) is not None


def is_array(value: Any) -> bool:
    """Whether it is an array or a tensor of real numbers that can be indexed."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)
        return is_dense and not value.is_complex()
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


@functools.lru_cache(1024)
def _picks(size: int) -> Rows:
    """Which of so many numbers count. They are scattered, as even steps may meet only one column of an image."""
    if size <= _PICKS:
        return np.arange(size)
    return np.sort(mixed(np.arange(_PICKS)) % np.uint64(size)).astype(np.intp)


def _bits(values: NDArray[np.float32]) -> float:
    """Estimate how much one of these rows says, by how seldom two of them agree in each place."""
    few, times = values[:: max(1, len(values) // _COMPARED_ROWS)][:_COMPARED_ROWS], 1
    if len(few) < 4:  # then a row's own numbers must tell
        few, times = values[0, :: max(1, values.shape[1] // _COMPARED_ROWS), None], values.shape[1]
    few = np.nan_to_num(few)
    agreeing = (few[:, None] == few).mean(axis=(0, 1))
    is_measured = (agreeing * len(few) < 1.15) & (few != few.round()).any(axis=0)
    return times * float(np.where(is_measured, _BITS_IN_A_MEASUREMENT, -np.log2(agreeing)).sum())


def _of_rows(picked: Any, size: int) -> Contents:
    """The contents of arrays of `size` numbers, from a row of picked ones for each. Their type does not count."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(picked, np.float32)
    factors = mixed(np.arange(values.shape[1])) | np.uint64(1)
    ids = mixed(values.view(np.uint32).astype(np.uint64) @ factors + np.uint64(size))
    return Contents(ids, np.full(len(ids), _bits(values)))


def bytes_to_read(array: Any) -> int:
    """How much of a mapped file the content of one of its rows takes."""
    return min(math.prod(array.shape[1:]) * int(array.itemsize), _PICKS * _PAGE)


def contents_of_arrays(arrays: Sequence[Any], rows: Rows) -> Contents:
    """The contents of samples whose inputs are these `rows` of some arrays, which are not copied."""
    ids, bits = np.zeros(len(rows), np.uint64), np.zeros(len(rows))
    for array in arrays:
        size = math.prod(array.shape[1:])
        within = np.unravel_index(_picks(size), tuple(array.shape[1:]))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            picked = array[rows[part, None], *within]
            found = _of_rows(picked.detach().cpu().float() if torch.is_tensor(picked) else picked, size)
            ids[part] += found.ids
            bits[part] += found.bits
    return Contents(ids, bits)


def inputs_of(sample: Any, depth: int = 3) -> list[Any]:
    """The arrays, texts and single numbers of a sample, without its target."""
    if isinstance(sample, torch.Tensor | np.ndarray | str | bytes | int | float | np.generic):
        return [sample]
    if isinstance(sample, os.PathLike):
        return [os.fspath(sample)]
    if isinstance(sample, list | tuple) and not hasattr(sample, "_fields"):
        if len(sample) > 1 and all(isinstance(each, int | float) for each in (*sample[:8], sample[-1])):
            return [sample]
        members = sample[:-1] if len(sample) > 1 and not isinstance(sample[0], int) else sample
    elif (fields := named_fields(sample)) is not None:
        members = [value for name, value in fields.items() if not is_target(name)]
    else:
        return [np.asarray(sample)] if hasattr(sample, "__array_interface__") else []  # a PIL image
    return [each for member in members[:_PICKS] for each in inputs_of(member, depth - 1)] if depth else []


def _picked(value: Any) -> tuple[int, Any]:
    """How many numbers an array or a list of them has, and the ones that count. Anything else has none."""
    if isinstance(value, list | tuple):
        picked = np.array(value if len(value) <= _PICKS else [value[at] for at in _picks(len(value)).tolist()], object)
        is_numbers = picked.ndim == 1 and set(map(type, picked)) <= {bool, int, float, np.float64}
        return (len(value), picked.astype(float)) if is_numbers else (0, None)
    if not is_array(value):
        return 0, None
    if torch.is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    flat = np.asarray(value).reshape(-1)
    return len(flat), flat if len(flat) <= _PICKS else flat[_picks(len(flat))]


def contents_of_samples(samples: Iterable[Any]) -> Contents:
    """The contents of samples by their arrays; without any, by their texts; and without those, by their numbers."""
    by_size: defaultdict[tuple[int, int], dict[int, Any]] = defaultdict(dict)  # and by place within the sample
    texts, count = dict[int, str | bytes](), 0
    for count, sample in enumerate(samples, 1):
        inputs = inputs_of(sample)
        arrays = [(size, picked) for size, picked in map(_picked, inputs) if size > 1]
        if not arrays:
            prose = [each for each in inputs if isinstance(each, bytes) or (type(each) is str and is_prose(each))]
            if prose:
                texts[count - 1] = b"\0".join(each if type(each) is bytes else ascii(each).encode() for each in prose)
            elif len(numbers := [each for each in inputs if isinstance(each, _NUMBERS)]) > 1:
                arrays = [_picked(np.array(numbers, float))]
        for place, (size, picked) in enumerate(arrays):
            by_size[size, place][count - 1] = picked
    ids, bits = np.zeros(count, np.uint64), np.zeros(count)
    for (size, _), rows in by_size.items():
        found = _of_rows(list(rows.values()), size)
        ids[list(rows)] += found.ids
        bits[list(rows)] += found.bits
    ids[list(texts)], bits[list(texts)] = hashed(texts.values()), [_BITS_IN_TEXT * len(t) for t in texts.values()]
    return Contents(ids, bits)


def is_prose(text: str) -> bool:
    return len(text) > 300 or _NAME.fullmatch(text) is None


def _excerpt(path: str) -> bytes:
    """A small file whole, and of a larger one its size, start, middle and end. Nothing of what is no file."""
    if not os.path.isfile(path):  # noqa: PTH113 (a Path costs more than the call)
        return b""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if (size := os.fstat(file.fileno()).st_size) <= 4 * _PAGE:
                return file.read()
            parts = (os.pread(file.fileno(), _PAGE, start) for start in (0, size // 2, size - _PAGE))
            return b"%d %b" % (size, b"".join(parts))
    except OSError:  # whoever reads it for its sample will say so
        return b""


def contents_of_files(paths: Sequence[str]) -> Contents:
    excerpts = {path: (hashed([text := _excerpt(path)])[0], len(text)) for path in dict.fromkeys(paths)}
    ids, sizes = (np.array([excerpts[path][at] for path in paths], kind) for at, kind in enumerate((np.uint64, float)))
    return Contents(ids, _BITS_IN_FILES * sizes)
