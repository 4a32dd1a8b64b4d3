"""A cloud on disk, sorted by square cells, so that any window of it can be read without the rest.

Each chunk of the cloud is sorted on its own, so one pass makes the file, and a cell is a run of points in each chunk
that touches it. The file is read, not mapped: mapped pages would count as the process's memory.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats import limits

Points = NDArray[np.void]  # with `row`, the point's place in the cloud, `pos`, and the sample's other fields
Numbers = NDArray[np.int64]
_RUN = np.dtype([("key", "<i8"), ("start", "<u4"), ("count", "<u4")])
_FARTHEST_CELL = 2**29


def cells_of(xy: NDArray[np.float64], size: float) -> Numbers:
    """The grid is fixed to the world, so a point has the same cell in whichever file it lies."""
    cells = np.floor(xy / size)
    if not np.abs(cells).max() < _FARTHEST_CELL:
        raise DataError(
            f"it has a coordinate of {np.abs(xy).max():g}, too far out for windows; if it is not in metres, set "
            "data.units or --units, and otherwise remove such points"
        )
    return np.asarray(cells, np.int64)


def keys_of(cells: Numbers) -> Numbers:
    """In the order of x, then of y."""
    return np.asarray((cells[..., 0] << 32) + cells[..., 1])


def cells_from(keys: Numbers) -> Numbers:
    x = (keys + 2**31) >> 32
    return np.stack([x, keys - (x << 32)], axis=-1)


class CellWriter:
    def __init__(self, file: BinaryIO, size: float) -> None:
        self._file, self._size, self._count = file, size, 0
        self._runs: list[NDArray[np.void]] = []

    def add(self, fields: Mapping[str, NDArray[Any]]) -> None:
        """The cloud's next points. `pos` is float64."""
        if self._count + len(fields["pos"]) > limits.MOST_SURVEY_POINTS:
            raise DataError(f"it has more than the limit of {limits.MOST_SURVEY_POINTS:,} points; split it")
        self._type = np.dtype([("row", "<u4"), *((name, each.dtype, each.shape[1:]) for name, each in fields.items())])
        for first in range(0, len(fields["pos"]), limits.CHUNK_POINTS):
            chunk = {name: each[first : first + limits.CHUNK_POINTS] for name, each in fields.items()}
            keys = keys_of(cells_of(chunk["pos"][:, :2], self._size))
            order = np.random.RandomState(0).permutation(len(keys))  # so that any slice of a run is spread evenly
            order = order[np.argsort(keys[order], kind="stable")]
            points = np.empty(len(order), self._type)
            points["row"] = order + self._count
            for name, each in chunk.items():
                points[name] = each[order]
            self._file.write(points.view(np.uint8).data)
            distinct, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
            self._runs.append(np.rec.fromarrays([distinct, starts + self._count, counts], _RUN))
            self._count += len(order)

    def index(self) -> "CellIndex":
        self._file.flush()
        runs = np.concatenate(self._runs)
        runs = runs[np.argsort(runs["key"], kind="stable")]
        return CellIndex(runs["key"].copy(), runs["start"].copy(), runs["count"].copy(), np.empty(0, self._type))


@dataclass(frozen=True)
class CellIndex:
    """The runs of the file in the order of their cells. `low` and `high` are the corner cells of a block."""

    keys: Numbers
    starts: NDArray[np.uint32]
    counts: NDArray[np.uint32]
    no_points: Points  # for their type

    def _columns(self, low: Numbers, high: Numbers) -> Iterator[tuple[Any, Any]]:
        """Where the runs of each column of cells begin and end. Several blocks must be of one width."""
        for step in range(int(np.max(high[..., 0] - low[..., 0])) + 1):
            first = keys_of(low) + (step << 32)
            yield np.searchsorted(self.keys, first), np.searchsorted(self.keys, first + (high - low)[..., 1], "right")

    def points_in_each(self, low: Numbers, high: Numbers) -> Numbers:
        before = np.concatenate([[0], np.cumsum(self.counts, dtype=np.int64)])
        return np.asarray(sum(before[end] - before[begin] for begin, end in self._columns(low, high)))

    def slices(self, low: Numbers, high: Numbers, part: int = 0, parts: int = 1) -> tuple[Numbers, Numbers]:
        """The starts and the counts of a block's points, or of one of several `parts` that share them out evenly."""
        runs = np.concatenate([np.arange(begin, end) for begin, end in self._columns(low, high)])
        starts, counts = self.starts[runs].astype(np.int64), self.counts[runs].astype(np.int64)
        phases = starts % parts  # so that short runs do not all fall to one part
        begin, end = ((counts * each + phases) // parts for each in (part, part + 1))
        return (starts + begin)[end > begin], (end - begin)[end > begin]

    def read(self, file: BinaryIO, starts: Numbers, counts: Numbers) -> Points:
        """In the cloud's own order."""
        points, size, done = np.empty(counts.sum(), self.no_points.dtype), self.no_points.itemsize, 0
        content = points.view(np.uint8).data
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            file.seek(start * size)
            if file.readinto(content[done : done + count * size]) < count * size:  # type: ignore[attr-defined]
                raise DataError("The prepared points are cut off. Start again, which prepares them anew.")
            done += count * size
        return points.take(np.argsort(points["row"]))
