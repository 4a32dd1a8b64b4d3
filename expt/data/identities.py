"""What tells a data set's samples from all others: their files, their indices into one data set, and their content.

All of it comes from what the data set holds, within fixed limits. One that holds nothing of use is asked for a few
samples.
"""

import copy
import functools
import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from expt._base.compat import selected_rows
from expt._base.seeding import Draw, derive_seed, own_random_state, seed_globals
from expt.data.contents import (
    Contents,
    Ids,
    bytes_to_read,
    contents_of_arrays,
    contents_of_files,
    contents_of_samples,
    hashed,
    inputs_of,
    is_array,
    is_target,
    mixed,
)
from expt.data.fingerprint import sample_digest
from expt.data.folds import Rows
from expt.data.splits import Splits, files_of, is_stream
from expt.runs.watching import with_files_read

# The kinds of identity. Two samples that share one of the first four are the same; the last two may agree by chance.
OBJECT, INDEX, FILE, NAME, BYTES, VALUES = "object", "index", "file", "name", "bytes", "values"
# The most that is looked at of a split: samples, bytes of arrays, samples in lists, files, and calls of __getitem__.
_SAMPLES, _ARRAY_BYTES, _RECORDS, _FILES, _PROBES = 2**17, 2**28, 2**15, 2**12, 8
_TABLE_BYTES, _KEY_ROWS = 2**23, 32
_JOINED_PARTS, _PROBED_PARTS = 2**10, 2  # of a concatenation
_SELECTION = re.compile(r"_*(\w+_)?(indices|indexes|index|idxs?|inds|rows|ids)")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
Texts = Callable[[Rows], list[str]]  # gives a name or a path for each of some rows


class Marks(NamedTuple):
    """The identities of one kind, of some of a split's samples."""

    at: Rows  # the samples' places in the split
    ids: Ids
    bits: NDArray[np.float64]
    stand_for: float  # how many samples they were drawn from


@dataclass(frozen=True)
class _Part:
    """Some samples of a split, as rows of a data set that selects from no other."""

    base: Any
    rows: Rows
    at: Rows
    is_selection: bool = False
    columns: dict[str, Any] = field(default_factory=dict)  # what `base` holds for each of its `size` samples
    size: int = 0


def _is_of(library: str, value: Any, member: str) -> bool:
    is_its = any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)
    return is_its and hasattr(type(value), member) and not isinstance(value, dict)


def _columns(dataset: Any) -> dict[str, Any]:
    """The arrays, lists and tables that a data set is or holds, by their names."""
    if isinstance(dataset, torch.Tensor | np.ndarray | list | tuple):
        return {"": dataset}
    columns: dict[str, Any] = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, tuple) and 0 < len(value) <= 8 and all(map(is_array, value)):  # as in a TensorDataset
            columns |= {f"{name} {at}": each for at, each in enumerate(value[:-1])}
            columns["target" if len(value) > 1 else name] = value[-1]
        elif isinstance(value, dict) and len(value) <= 64:  # a tokenizer's result
            columns |= {str(key): each for key, each in value.items()}
        elif _is_of("pandas", value, "iloc") and value.ndim == 1:
            columns[name] = value.to_numpy()
        else:
            columns[name] = value
    kinds = torch.Tensor, np.ndarray, list, tuple, range
    return {
        name: each
        for name, each in columns.items()
        if (isinstance(each, kinds) or _is_of("pandas", each, "iloc")) and getattr(each, "ndim", 1) > 0
    }


def _looked_up(indices: Any, rows: Rows) -> Rows | None:
    """`indices[rows]`, unless they are no whole numbers."""
    if isinstance(indices, range):
        return indices.start + indices.step * rows
    found = np.array(indices[rows].tolist() if is_array(indices) else [indices[row] for row in rows.tolist()], object)
    is_whole = found.ndim == 1 and all(hasattr(each, "__index__") for each in found[:1])
    return found.astype(np.intp) if is_whole else None


def _parts(part: _Part, depth: int = 16) -> Iterator[_Part]:
    """Follow samples through subsets, concatenations and wrappers, to the data sets that hold them."""
    dataset, rows = part.base, part.rows
    if is_stream(dataset) or not (len(rows) and depth):
        return
    if isinstance(dataset, ConcatDataset):
        starts = np.array([0, *dataset.cumulative_sizes])
        owners = starts.searchsorted(rows, "right") - 1
        order = owners.argsort(kind="stable")
        shares = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        for own in shares[:: -(-len(shares) // _JOINED_PARTS)]:
            inner, start = dataset.datasets[owners[own[0]]], starts[owners[own[0]]]
            yield from _parts(replace(part, base=inner, rows=rows[own] - start, at=part.at[own]), depth - 1)
        return
    if hasattr(dataset, "raw_input") or _is_of("datasets", dataset, "num_rows"):
        yield replace(part, size=len(dataset))
        return
    size, columns, held = len(dataset), _columns(dataset), getattr(dataset, "__dict__", {}).values()
    sets = [each for each in held if isinstance(each, Dataset) or _is_of("datasets", each, "num_rows")]
    sets = [dataset.dataset] if isinstance(dataset, Subset) else [each for each in sets if hasattr(each, "__len__")]
    selection = next((name for name in columns if _SELECTION.fullmatch(name) and len(columns[name]) == size), None)
    if selection and (chosen := _looked_up(columns[selection], rows)) is not None:
        if len(sets) == 1 and -len(sets[0]) <= chosen.min() <= chosen.max() < len(sets[0]):
            yield from _parts(_Part(sets[0], chosen % len(sets[0]), part.at, is_selection=True), depth - 1)
            return
        if (whole := max(map(len, columns.values()))) > max(size, chosen.max()) and chosen.min() >= 0:
            longest = {name: each for name, each in columns.items() if len(each) == whole}
            yield _Part(dataset, chosen, part.at, True, longest, whole)
            return
    if len(sets) == 1 and len(sets[0]) == size:
        yield from _parts(replace(part, base=sets[0]), depth - 1)
    else:
        yield replace(part, columns={name: each for name, each in columns.items() if len(each) == size}, size=size)


def _taken(column: Any, rows: Rows) -> list[Any]:
    if _is_of("pandas", column, "iloc"):
        return list(column.iloc[rows].to_dict("records"))
    return [column[row] for row in rows.tolist()]


def _spaced(size: int) -> Rows:
    return np.arange(0, size, -(-size // _KEY_ROWS))


def _detached(value: Any, depth: int = 4) -> Any:
    """A copy of a data set that shares its data, but not its generators, counters or lazily opened files."""
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if depth and type(value) in (list, tuple, dict) and len(value) <= 64:
        if isinstance(value, dict):
            return {name: _detached(each, depth - 1) for name, each in value.items()}
        return type(value)(_detached(each, depth - 1) for each in value)
    kind: Any = type(value)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ and not (hasattr(kind, "__del__") or has_slots)
    if not (depth and is_plain and hasattr(value, "__dict__")):
        return value
    twin = object.__new__(kind)
    vars(twin).update({name: _detached(each, depth - 1) for name, each in vars(value).items()})
    return twin


class _Probe(NamedTuple):
    sample: Any
    files: list[str]  # that were read for it


def _probes(dataset: Any, rows: Sequence[int]) -> list[_Probe]:
    """Read some samples, each with other random numbers."""
    dataset, probes = _detached(dataset), []
    with own_random_state():
        for number, row in enumerate(rows):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, minor=number))
            try:
                probes.append(_Probe(*with_files_read(functools.partial(dataset.__getitem__, row))))
            except Exception:  # noqa: BLE001 (it may take only its sampler's keys; any real fault comes up again)
                return []
    return probes


def _texts(column: Any, rows: Rows, place: int) -> list[str]:
    """One text or number of each of a column's rows, by its place among the row's inputs."""
    records = _taken(column, rows)
    if place == 0 and all(type(each) is tuple and type(each[0]) is str for each in records):  # usual, and much faster
        return [each[0] for each in records]
    return [each if type(each) is str else "".join(map(str, inputs_of(each)[place : place + 1])) for each in records]


def _names_in(part: _Part) -> Iterator[Texts]:
    """The ways to get what may be the name of each row's file."""
    for column in part.columns.values():
        if not is_array(column) or column.ndim == 1:
            for place, first in enumerate(inputs_of(_taken(column, np.zeros(1, np.intp))[0])):
                if isinstance(first, str | int | np.integer):
                    yield functools.partial(_texts, column, place=place)


def _named_files(part: _Part, folder: Path | None) -> Texts | None:
    """The paths of rows, from names that the data set holds and a folder in which the first of them lies."""
    held = [each for each in getattr(part.base, "__dict__", {}).values() if isinstance(each, str | Path)]
    for names in _names_in(part):
        [first] = names(part.rows[:1])
        for start in (f"{each}/" if each and first[:1] != "/" else "" for each in (*held, folder, None)):
            if os.path.isfile(start + first):  # noqa: PTH113 (it takes any text)
                return functools.partial(_filled_in, names, start, "")
    return None


def _filled_in(names: Texts, start: str, end: str, rows: Rows, width: int = 0) -> list[str]:
    return [f"{start}{name.zfill(width)}{end}" for name in names(rows)]


def _numerals(rows: Rows) -> list[str]:
    return list(map(str, rows.tolist()))


def _read_files(part: _Part, rows: Rows, probes: Sequence[_Probe]) -> Texts | None:
    """The paths of rows, if those that were read for `rows` differ only in a name that the data set holds."""
    for names in (*_names_in(part), _numerals):
        for path in probes[-1].files:
            start, name, end = path.rpartition(names(rows[-1:])[0] or "\0")
            bare = start.rstrip("0")  # a number may be padded
            for prefix, width in ((start, 0), (bare, len(start + name) - len(bare))) if name else ():
                paths = functools.partial(_filled_in, names, prefix, end, width=width)
                if all(each in probe.files for each, probe in zip(paths(rows), probes, strict=True)):
                    return paths
    return None


def _real_paths(paths: Sequence[str]) -> list[str]:
    real = functools.cache(os.path.realpath)
    return [f"{real(folder or slash or '.')}/{name}" for folder, slash, name in (p.rpartition("/") for p in paths)]


class _Reader:
    """Gathers the marks of one split."""

    def __init__(self, data: Splits, folder: Path | None, size: int, is_scored: bool) -> None:
        self._data, self._folder, self._size, self._is_scored = data, folder, size, is_scored
        self._random, self._probed = np.random.default_rng(int(is_scored)), 0
        self.found: defaultdict[str, list[Marks]] = defaultdict(list)

    def drawn(self, count: int, most: int) -> Rows:
        return np.arange(count) if count <= most else np.sort(self._random.choice(count, most, replace=False))

    def _add(self, kind: str, part: _Part, most: int, of_rows: Callable[[Rows], Contents | Ids]) -> None:
        """Mark the part's share of the `most` samples that the split may have marked so."""
        share = len(part.rows) / min(self._size, _SAMPLES)
        chosen = self.drawn(len(part.rows), math.ceil(most * share))
        found = of_rows(part.rows[chosen])
        ids, bits = found if isinstance(found, Contents) else (found, np.full(len(found), np.inf))
        if bits.any():
            self.found[kind].append(Marks(part.at[chosen], ids, bits, share * self._size))

    def _add_indices(self, part: _Part, key: Any, kind: str = INDEX) -> None:
        # Equal tables that are each taken whole are left to their content, which tells a toy's from real samples.
        if kind == OBJECT or part.is_selection or not self._is_scored:
            self._add(kind, part, _SAMPLES, lambda rows: mixed(mixed(rows) + hashed([ascii([part.size, key])])))

    def _add_files(self, part: _Part, paths: Texts) -> bool:
        """Mark samples by their files, unless a file holds several: those may be in different splits."""
        if not self._data.joins_samples:
            some = paths(self.drawn(part.size, _RECORDS))
            if len(set(some)) < 0.99 * len(some):
                return False
        self._add(FILE, part, _SAMPLES, lambda rows: hashed(_real_paths(paths(rows))))
        self._add(BYTES, part, _FILES, lambda rows: contents_of_files(paths(rows)))

        def names(rows: Rows) -> list[str | None]:
            return list(map(self._data.identity_of, _real_paths(paths(rows))))

        if any(names(part.rows[_spaced(len(part.rows))])):
            found = names(part.rows)
            at, ids = part.at[np.array(list(map(bool, found)))], hashed(filter(None, found))
            self.found[NAME].append(Marks(at, ids, np.full(len(at), np.inf), len(at)))
        return True

    def _listed_files(self, part: _Part) -> Texts | None:
        """The paths of rows, if the data set has the list `files`. Those within a known folder may be an archive's."""
        if not (files := files_of(part.base)):
            return None
        if self._data.folder is None:
            return _named_files(replace(part, columns={"files": files}), self._folder)
        return functools.partial(_filled_in, functools.partial(_taken, files), f"{self._data.folder}/", "")

    def add(self, part: _Part) -> None:
        base = part.base
        selects_columns = part.size != len(base)
        self._add_indices(part, id(next(iter(part.columns.values())) if selects_columns else base), OBJECT)
        paths = None if selects_columns else self._listed_files(part)
        paths = paths or _named_files(part, self._folder)
        has_files = paths is not None and self._add_files(part, paths)
        if hasattr(base, "raw_input"):
            self._add(VALUES, part, _RECORDS, lambda rows: contents_of_samples(map(base.raw_input, rows.tolist())))
        elif _is_of("datasets", base, "num_rows"):
            self._add_table(part)
        elif not (self._add_columns(part) or has_files or selects_columns) and self._probed < _PROBED_PARTS:
            self._probed += 1
            self._add_probes(part)

    def _add_table(self, part: _Part) -> None:
        """Mark the samples of one of Hugging Face's data sets, without decoding any."""
        table, most = part.base.with_format("arrow"), _TABLE_BYTES * len(part.base.data) // (part.base.data.nbytes + 1)
        self._add(VALUES, part, min(most + 1, _RECORDS), lambda rows: contents_of_samples(table[rows].to_pylist()))
        chosen = selected_rows(part.base, part.rows)
        key = sample_digest(part.base.data.slice(0, _PROBES).to_pylist())
        if chosen is not None:
            part = replace(part, rows=chosen, is_selection=True)
        self._add_indices(replace(part, size=len(part.base.data)), key)

    def _add_columns(self, part: _Part) -> bool:
        """Mark samples by the inputs that the data set holds, if it holds any."""
        columns, spaced = [each for name, each in part.columns.items() if not is_target(name)], _spaced(part.size)
        arrays = [each for each in columns if is_array(each) and math.prod(each.shape[1:]) > 1]
        lists = [each for each in columns if not is_array(each)]
        lists = [each for each in lists if contents_of_samples(_taken(each, spaced)).ids.any()]
        if not (arrays or lists or "" in part.columns):
            return False

        def contents(rows: Rows) -> Contents:
            if arrays:
                return contents_of_arrays(arrays, rows)
            found = [contents_of_samples(_taken(each, rows)) for each in lists]
            return Contents(np.sum([each.ids for each in found], axis=0), np.sum([each.bits for each in found], axis=0))

        # One input throughout is a constant, or a graph of which each split has other nodes labelled.
        if (arrays or lists) and len(set((some := contents(spaced)).ids.tolist())) > 1:
            self._add(VALUES, part, _ARRAY_BYTES // sum(map(bytes_to_read, arrays)) if arrays else _RECORDS, contents)
        others = [_taken(each, spaced) for each in part.columns.values() if not any(each is array for array in arrays)]
        key = getattr(part.base, "source_name", None) or (some.ids.tolist() if arrays else 0, sample_digest(others))
        self._add_indices(part, key)
        return True

    def _add_probes(self, part: _Part) -> None:
        """Mark samples by the files that the first few are read from, or else those few by their content."""
        rows = np.array([0, part.size - 1, *part.rows[:_PROBES], part.rows[0]])
        if not (probes := _probes(part.base, rows.tolist())):
            return
        if (paths := _read_files(part, rows[1:-1], probes[1:-1])) and self._add_files(part, paths):
            return
        ids, bits = contents_of_samples(probe.sample for probe in probes[2:-1])
        if sample_digest(probes[2].sample) == sample_digest(probes[-1].sample):  # else it is drawn or augmented
            self._add_indices(part, sample_digest([probe.sample for probe in probes[:2]]))
            if len(set(ids.tolist())) > 1:
                stand_for = len(part.rows) if self._is_scored else len(ids)  # they are no random draw
                self.found[VALUES].append(Marks(part.at[:_PROBES], ids, bits, stand_for))
        elif probes[0].files != probes[1].files:
            self._add_indices(part, [probe.files for probe in probes[:2]])


def marks_of(
    dataset: Any, data: Splits, folder: Path | None, is_scored: bool, rows: Rows | None = None
) -> dict[str, Marks]:
    """The marks of each kind for a data set of `data`, or for its `rows`. Files may be named within `folder`."""
    if is_stream(dataset):
        return {}
    reader = _Reader(data, folder, size := len(dataset if rows is None else rows), is_scored)
    at = reader.drawn(size, _SAMPLES)
    at[:_PROBES] = np.arange(min(size, _PROBES))  # so that two splits that are made alike are probed alike
    at = at if rows is None else rows[at]
    for part in _parts(_Part(dataset, at, at)):
        reader.add(part)
    joined = {kind: list(zip(*marks, strict=True)) for kind, marks in reader.found.items()}
    return {
        kind: Marks(np.concatenate(at), np.concatenate(ids), np.concatenate(bits), sum(counts))
        for kind, (at, ids, bits, counts) in joined.items()
    }
