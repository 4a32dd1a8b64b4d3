"""One cloud in the cache, ready for windows, with what is known of it as a whole."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.datasets.cache import cached_folder, is_cached
from expt.datasets.features import moments_of
from expt.surveys.windows import CellIndex, CellWriter, Numbers, Windows, cells_of, keys_of

_CACHE_VERSION = 2  # raise it whenever the same file would give other points
_POINTS_IN_A_PATCH = 3
_POINTS, _INDEX, _NOTES = "points", "index.npz", "notes.json"


@dataclass
class Chunk:
    """Some of a cloud's points, with `y`, and what is to be said of its file."""

    fields: dict[str, NDArray[Any]]
    remarks: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def _label_counts(cores: Numbers, labels: Numbers) -> Numbers:
    """A row for each core and each label that it holds, with the number of points."""
    (keys, of_keys), (codes, of_codes) = np.unique(cores, return_inverse=True), np.unique(labels, return_inverse=True)
    pairs, counts = np.unique(of_keys * len(codes) + of_codes, return_counts=True)
    return np.stack([keys[pairs // len(codes)], codes[pairs % len(codes)], counts], axis=1)


def _write(chunks: Iterable[Chunk], windows: Windows, folder: Path) -> None:
    labels, moments, remarks, unused, patches = [], [], dict[str, None](), [], np.empty(0, np.int64)
    corners: list[NDArray[np.float64]] = []
    patch = windows.cell / 4  # small enough to follow the outline of a tile
    with (folder / _POINTS).open("w+b") as file:
        writer = CellWriter(file, windows.cell)
        for chunk in chunks:
            writer.add(fields := chunk.fields)
            labels.append(_label_counts(windows.cores_of(fields["pos"][:, :2]), fields["y"]))
            if "x" in fields:
                moments.append(moments_of(fields["x"].reshape(len(fields["x"]), -1)))
            patches = np.union1d(patches, keys_of(cells_of(fields["pos"][:, :2], patch)))
            corners += [fields["pos"][:, :2].min(axis=0), fields["pos"][:, :2].max(axis=0)]
            remarks, unused = remarks | dict.fromkeys(chunk.remarks), chunk.unused
        index = writer.index()
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    plan = windows.plan(index)
    np.savez(folder / _INDEX, **vars(index), plan=plan, labels=np.concatenate(labels), moments=np.array(moments))
    # Where points are sparse, most patches of the ground that they cover are empty.
    is_dense = index.counts.sum() >= _POINTS_IN_A_PATCH * len(patches)
    area = len(patches) * patch**2 if is_dense else len(np.unique(plan[:, 0])) * windows.core**2
    area = min(area, float(np.ptp(corners, axis=0).prod()) or area)
    notes = {"digest": digest, "remarks": list(remarks), "unused": unused, "area": area}
    (folder / _NOTES).write_text(json.dumps(notes))


class PreparedCloud:
    """A cloud's folder in the cache."""

    def __init__(self, folder: Path) -> None:
        self.points = folder / _POINTS
        notes = json.loads((folder / _NOTES).read_text())
        self.digest, self.area = str(notes["digest"]), float(notes["area"])
        self.remarks, self.unused = list[str](notes["remarks"]), list[str](notes["unused"])
        with np.load(folder / _INDEX) as arrays:
            self.index = CellIndex(arrays["keys"], arrays["starts"], arrays["counts"], arrays["no_points"])
            self.plan: Numbers = arrays["plan"]
            self.moments: NDArray[np.float64] = arrays["moments"]  # of `x`, for each chunk
            self.cores, self.codes, self.counts = arrays["labels"].T  # so many points of that label in that core


def _entry(recipe: Any, sources: Any, windows: Windows) -> tuple[str, Any, Any]:
    return "survey", [_CACHE_VERSION, recipe, asdict(windows)], sources


def is_prepared(recipe: Any, sources: Any, windows: Windows) -> bool:
    return is_cached(*_entry(recipe, sources, windows))


def prepared(recipe: Any, sources: Any, windows: Windows, chunks: Callable[[], Iterable[Chunk]]) -> PreparedCloud:
    """The cloud that `recipe` names, from the cache. It is prepared again when `sources` change."""
    folder = cached_folder(*_entry(recipe, sources, windows), lambda folder: _write(chunks(), windows, folder))
    return PreparedCloud(folder)
