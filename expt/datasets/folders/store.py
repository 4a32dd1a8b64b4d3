"""The samples of a folder's files: read once, then memory-mapped. Each field is one array of all their rows."""

import contextlib
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from expt.datasets.cache import bad_files_error, cached_folder, reading
from expt.datasets.features import Scales, fit_scales, standardised
from expt.datasets.pixels import Extent
from expt.errors import DataError
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
_CACHE_VERSION = 5  # raise it whenever the same files would give other samples
_INDEX_FILE = "index.json"
_PARTICULARS = re.compile(r"(?<![\w.])(?<!column )-?\d[\d.e+-]*|(?<=: )'.*?'")  # which do not make it another remark
_MOST_REMARKS = 20


@dataclass(frozen=True)
class Contents:
    """What one file holds. The fields of a sample have equally many rows."""

    samples: list[dict[str, NDArray[Any]]]
    labels: Sequence[int] = ()  # of the samples, or the distinct ones of their points, if the file tells
    remarks: Sequence[str] = ()
    extent: Extent | None = None  # of a deep image


ReadContents = Callable[[FileTree, str], Contents]


class FileList(Protocol):
    """What a store needs of a Listing."""

    @property
    def tree(self) -> FileTree: ...

    @property
    def files(self) -> Sequence[str]: ...

    @property
    def stamps(self) -> Mapping[str, tuple[int, ...]]:
        """The stamps of all that is read for `files`."""

    @property
    def selection(self) -> object:
        """What tells this list from others of the same folder."""


def one_of_each_kind(remarks: Iterable[str]) -> list[str]:
    return list({_PARTICULARS.sub("", remark): remark for remark in remarks}.values())


class _Field:
    def __init__(self, file: BinaryIO, example: NDArray[Any]) -> None:
        self.file, self.digest, self.samples = file, hashlib.sha256(), 0
        self.layout = example.dtype.str, example.shape[1:]

    def append(self, values: NDArray[Any]) -> None:
        self.file.write(content := values.tobytes())
        self.digest.update(content)
        self.samples += 1


def _write(listing: FileList, read: ReadContents, skip_bad_files: bool, folder: Path) -> None:
    index: dict[str, Any] = {"files": [], "sizes": [], "labels": [], "skipped": [], "extents": {}}
    remarks: dict[str, list[Any]] = {}  # of each kind: the first file, its remark, and how many files have it
    fields: dict[str, _Field] = {}
    kinds: dict[frozenset[str], str] = {}  # each set of fields that occurs, with a file that has it
    with reading(listing.tree, listing.files, read) as results, contextlib.ExitStack() as stack:
        for file, contents in results:
            if isinstance(contents, DataError):
                index["skipped"].append(f"{file}: {contents}")
                continue
            for remark in contents.remarks:
                remarks.setdefault(_PARTICULARS.sub("", remark), [file, remark, 0])[2] += 1
            if contents.extent:
                index["extents"][file] = contents.extent
            index["labels"] += contents.labels
            for sample in contents.samples:
                index["files"].append(file)
                index["sizes"].append(len(next(iter(sample.values()))))
                kinds.setdefault(frozenset(sample), file)
                for name, values in sample.items():
                    if name not in fields:
                        fields[name] = _Field(stack.enter_context((folder / name).open("wb")), values)
                    if values.shape[1:] != fields[name].layout[1]:
                        raise DataError(
                            f"In {listing.tree.path}, data.features gives other numbers of values for a point in "
                            f"{index['files'][0]} and in {file}. Save both with the same fields."
                        )
                    fields[name].append(values)
    if index["skipped"] and not (skip_bad_files and index["files"]):
        alternative = ", or leave them out with data.skip_bad_files=true" if index["files"] else ""
        raise bad_files_error(listing.tree, index["skipped"], alternative)
    index["remarks"] = list(remarks.values())
    index["partial"] = {name: file for kind, file in kinds.items() for name in fields.keys() - kind}
    for name in index["partial"]:
        (folder / name).unlink()
        del fields[name]
    index["fields"] = {name: (*field.layout, field.digest.hexdigest()) for name, field in fields.items()}
    (folder / _INDEX_FILE).write_text(json.dumps(index))


class Store:
    def __init__(self, folder: Path, scales: Sequence[Sequence[float]] | None = None) -> None:
        self._folder, self.scales = folder, scales  # of the points' named features
        index = json.loads((folder / _INDEX_FILE).read_text())
        self.files: list[str] = index["files"]  # of each sample
        self.labels = np.array(index["labels"], np.int64)
        self.skipped: list[str] = index["skipped"]
        self.remarks: list[tuple[str, str, int]] = index["remarks"]
        self.extents = {file: Extent(*extent) for file, extent in index["extents"].items()}
        self.partial: dict[str, str] = index["partial"]  # fields that were dropped, each with a file that lacks it
        self.fields = {
            name: np.asarray(np.memmap(folder / name, dtype, "r")).reshape(-1, *shape)
            for name, (dtype, shape, _) in index["fields"].items()
        }
        self._starts = np.cumsum([0, *index["sizes"]])
        self._digests = sorted(index["fields"].items())

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a spawned loader worker map the files again, and not copy them."""
        return Store, (self._folder, self.scales)

    def __getitem__(self, row: int) -> dict[str, Any]:
        sample = {name: self.field(name, row).copy() for name in self.fields}
        return sample if self.scales is None else sample | {"x": standardised(sample["x"], self.scales)}

    def field(self, name: str, row: int) -> NDArray[Any]:
        return self.fields[name][self._starts[row] : self._starts[row + 1]]

    def standardise(self, scales: Scales, training_rows: NDArray[np.intp]) -> None:
        if "x" in self.fields:
            self.scales = fit_scales([self.field("x", row) for row in training_rows]) if scales == "auto" else scales
            standardised(self.fields["x"][:1], self.scales)  # so that a misfit is refused now

    def report(self, tree: FileTree) -> None:
        """Warn of what is odd about the files. That is done at each start, as they are not read again."""
        if self.skipped:
            log.warning("Skipped %d file(s) in %s:\n  %s", len(self.skipped), tree.path, "\n  ".join(self.skipped))
        for file, remark, count in self.remarks[:_MOST_REMARKS]:
            log.warning("%s%s: %s", file, f" (and {count - 1:,} more)" if count > 1 else "", remark)
        if rest := self.remarks[_MOST_REMARKS:]:
            log.warning("There are %d more kinds of remarks on files, such as on %s.", len(rest), rest[0][0])
        for name, file in sorted(self.partial.items()):
            log.warning("Only some files have usable %ss (%s has not), so none are used.", name, file)

    def fingerprint(self, *arrays: NDArray[Any]) -> str:
        digest = hashlib.sha256(json.dumps([self._digests, list(map(len, arrays))]).encode())
        for array in (self._starts, *arrays):
            digest.update(array.tobytes())
        return digest.hexdigest()


def prepared(listing: FileList, read: ReadContents, settings: object, skip_bad_files: bool) -> Store:
    """Open the store of the files, and build it first if need be. `settings` is all that `read` depends on."""
    recipe = [_CACHE_VERSION, str(listing.tree.path.resolve()), listing.selection, repr(settings), skip_bad_files]
    build = functools.partial(_write, listing, read, skip_bad_files)
    return Store(cached_folder("folder", recipe, [listing.stamps, listing.files], build))


def stored(listing: FileList, read: ReadContents, settings: object, skip_bad_files: bool) -> Store:
    """Open the store of the files, and say what is odd about them."""
    store = prepared(listing, read, settings, skip_bad_files)
    store.report(listing.tree)
    return store
