"""The samples of a folder's files: read once, then memory-mapped. Each field is one array of all their rows."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt.data.cache import cached_folder
from expt.data.folders.listing import Listing
from expt.data.preparing import bad_files_error, reading
from expt.data.tree import FileTree
from expt.errors import DataError

log = logging.getLogger(__name__)
_CACHE_VERSION = 2  # raise it whenever the same files would give other samples
_INDEX_FILE = "index.json"


@dataclass(frozen=True)
class Contents:
    """What one file holds. The fields of a sample have equally many rows."""

    samples: list[dict[str, NDArray[Any]]]
    labels: Sequence[int] = ()  # of the samples, or the distinct ones of their points, if the file tells
    remark: str | None = None


ReadContents = Callable[[FileTree, str], Contents]


class _Field:
    def __init__(self, file: BinaryIO, example: NDArray[Any]) -> None:
        self.file, self.digest, self.samples = file, hashlib.sha256(), 0
        self.layout = example.dtype.str, example.shape[1:]

    def append(self, values: NDArray[Any]) -> None:
        self.file.write(content := values.tobytes())
        self.digest.update(content)
        self.samples += 1


def _write(listing: Listing, read: ReadContents, skip_bad_files: bool, folder: Path) -> None:
    index: dict[str, Any] = {"files": [], "sizes": [], "labels": [], "skipped": []}
    fields: dict[str, _Field] = {}
    kinds: dict[frozenset[str], str] = {}  # each set of fields that occurs, with a file that has it
    with reading(listing.tree, listing.files, read) as results, contextlib.ExitStack() as stack:
        for file, contents in results:
            if isinstance(contents, DataError):
                index["skipped"].append(f"{file}: {contents}")
                continue
            if contents.remark:
                log.warning("%s: %s", file, contents.remark)
            index["labels"] += contents.labels
            for sample in contents.samples:
                index["files"].append(file)
                index["sizes"].append(len(next(iter(sample.values()))))
                kinds.setdefault(frozenset(sample), file)
                for name, values in sample.items():
                    if name not in fields:
                        fields[name] = _Field(stack.enter_context((folder / name).open("wb")), values)
                    fields[name].append(values)
    if index["skipped"] and not (skip_bad_files and index["files"]):
        alternative = ", or leave them out with data.skip_bad_files=true" if index["files"] else ""
        raise bad_files_error(listing.tree, index["skipped"], alternative)
    index["partial"] = {name: file for kind, file in kinds.items() for name in fields.keys() - kind}
    for name in index["partial"]:
        (folder / name).unlink()
        del fields[name]
    index["fields"] = {name: (*field.layout, field.digest.hexdigest()) for name, field in fields.items()}
    (folder / _INDEX_FILE).write_text(json.dumps(index))


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = json.loads((folder / _INDEX_FILE).read_text())
        self.files: list[str] = index["files"]  # of each sample
        self.labels = np.array(index["labels"], np.int64)
        self.skipped: list[str] = index["skipped"]
        self.partial: dict[str, str] = index["partial"]  # fields that were dropped, each with a file that lacks it
        self.fields = {
            name: np.asarray(np.memmap(folder / name, dtype, "r")).reshape(-1, *shape)
            for name, (dtype, shape, _) in index["fields"].items()
        }
        self._starts = np.cumsum([0, *index["sizes"]])
        self._digests = sorted(index["fields"].items())

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned loader worker maps the files again, and does not copy them."""
        return Store, (self._folder,)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: array[self._starts[row] : self._starts[row + 1]].copy() for name, array in self.fields.items()}

    def fingerprint(self, *arrays: NDArray[Any]) -> str:
        digest = hashlib.sha256(json.dumps([self._digests, list(map(len, arrays))]).encode())
        for array in (self._starts, *arrays):
            digest.update(array.tobytes())
        return digest.hexdigest()


def stored(listing: Listing, read: ReadContents, settings: object, skip_bad_files: bool) -> Store:
    """`settings` is all that `read` depends on."""
    tree = listing.tree
    recipe = [_CACHE_VERSION, str(tree.path.resolve()), listing.selection, repr(settings), skip_bad_files]
    build = functools.partial(_write, listing, read, skip_bad_files)
    store = Store(cached_folder("folder", recipe, [listing.stamps, listing.files], build))
    if store.skipped:
        log.warning("Skipped %d file(s) in %s:\n  %s", len(store.skipped), tree.path, "\n  ".join(store.skipped))
    for name, file in sorted(store.partial.items()):
        log.warning("Only some files have usable %ss (%s has not), so none are used.", name, file)
    return store
