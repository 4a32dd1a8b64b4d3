"""The windows of a cloud, as samples. Training, evaluation and prediction all get theirs from here.

The cloud lies on disk, sorted by square cells, so that any window of it can be read without the rest. Each chunk of it
is sorted on its own, so one pass makes the file, and a cell is a run of points in each chunk that touches it. The file
is read, not mapped: mapped pages would count as the process's memory.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import Checked, NonNegativeAmount, PositiveAmount, Size
from expt.errors import ConfigError, DataError
from expt.formats import limits

Points = NDArray[np.void]  # with `row`, the point's place in the cloud, `pos`, and the sample's other fields
Numbers = NDArray[np.int64]
_RUN = np.dtype([("key", "<i8"), ("start", "<u4"), ("count", "<u4")])
_FARTHEST_CELL = 2**29
Sample = dict[str, Any]
_FEWEST_POINTS, _MANY_CORES = 4, 1000


def cells_of(xy: NDArray[np.float64], size: float) -> Numbers:
    """The cell of each point, on a grid that is fixed to the world and so is the same for every file."""
    cells = np.floor(xy / size)
    if not np.abs(cells).max() < _FARTHEST_CELL:
        raise DataError(
            f"it has a coordinate of {np.abs(xy).max():g}, too far out for windows; if it is not in metres, set "
            "data.units or --units, and otherwise remove such points"
        )
    return np.asarray(cells, np.int64)


def keys_of(cells: Numbers) -> Numbers:
    """One number for each cell, which sorts by x and then by y."""
    return np.asarray((cells[..., 0] << 32) + cells[..., 1])


def cells_from(keys: Numbers) -> Numbers:
    x = (keys + 2**31) >> 32
    return np.stack([x, keys - (x << 32)], axis=-1)


class CellWriter:
    """Writes a cloud into a file, chunk by chunk and sorted by cells."""

    def __init__(self, file: BinaryIO, size: float) -> None:
        self._file, self._size, self._count = file, size, 0
        self._runs: list[NDArray[np.void]] = []

    def add(self, fields: Mapping[str, NDArray[Any]]) -> None:
        """Write the cloud's next points, whose `pos` is float64."""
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
        """Read some slices of the file, and put their points in the cloud's own order."""
        points, size, done = np.empty(counts.sum(), self.no_points.dtype), self.no_points.itemsize, 0
        content = points.view(np.uint8).data
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            file.seek(start * size)
            if file.readinto(content[done : done + count * size]) < count * size:  # type: ignore[attr-defined]
                raise DataError("The prepared points are cut off. Start again, which prepares them anew.")
            done += count * size
        return points.take(np.argsort(points["row"]))


@dataclass(frozen=True)
class Windows(Checked):
    """Upright square columns. Their cores tile the plane, and a point is labelled in the window whose core holds it.

    Args:
        window: The edge of a window.
        margin: How far a window reaches beyond its core, on each side.
        window_points: A denser window is dealt at random into parts of about this many points at most.
    """

    window: PositiveAmount
    margin: NonNegativeAmount
    window_points: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin > 0.45 * self.window:
            raise ConfigError(
                f"data.margin={self.margin:g} on each side leaves too little of data.window={self.window:g}. "
                f"Try data.margin={self.window / 4:g}."
            )

    @property
    def core(self) -> float:
        return self.window - 2 * self.margin

    @property
    def cell(self) -> float:
        """Of the grid by which points are stored. A core is two by two of them."""
        return self.core / 2

    def cores_of(self, xy: NDArray[np.float64]) -> Numbers:
        """The key of each point's core."""
        return keys_of(cells_of(xy, self.cell) >> 1)

    def _block(self, core: Any, with_margin: bool) -> tuple[Numbers, Numbers]:
        low, reach = 2 * cells_from(core), math.ceil(self.margin / self.cell) if with_margin else 0
        return low - reach, low + 1 + reach

    def plan(self, index: CellIndex) -> Numbers:
        """A row for each sample: the key of its core, its part, and the number of parts of its window."""
        cores, total = np.unique(keys_of(cells_from(index.keys) >> 1)), int(index.counts.sum())
        if len(cores) > _MANY_CORES and total < _FEWEST_POINTS * len(cores):
            raise DataError(
                f"its {total:,} points lie in {len(cores):,} windows, so a model would see hardly any together; if its "
                "coordinates are not in metres, give their units, or else raise data.window"
            )
        parts = -(-index.points_in_each(*self._block(cores, True)) // self.window_points)
        plan = np.stack([cores.repeat(parts), np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)], axis=1)
        plan = np.column_stack([plan, parts.repeat(parts)])
        has_core = [n == 1 or len(index.slices(*self._block(core, False), part, n)[0]) > 0 for core, part, n in plan]
        return plan.compress(has_core, axis=0)

    def scored(self, index: CellIndex, file: BinaryIO, planned: Numbers) -> tuple[Sample, NDArray[np.uint32]]:
        """A window's sample, whose `inverse` leads to the points of its core; and their rows in the cloud."""
        core, part, parts = planned
        points = index.read(file, *index.slices(*self._block(core, True), part, parts))
        centre, xy = (cells_from(core) + 0.5) * self.core, points["pos"][:, :2]
        is_own = self.cores_of(xy) == core
        is_seen = is_own | self._holds(xy - centre)
        points, inverse = points if is_seen.all() else points.compress(is_seen), np.flatnonzero(is_own[is_seen])
        return _local(points, centre) | {"inverse": inverse}, points["row"][inverse]

    def drawn(
        self, index: CellIndex, file: BinaryIO, planned: Numbers, is_labelled: Callable[[Points], NDArray[np.bool_]]
    ) -> Sample:
        """A training window around a random labelled point of a core."""
        core, part, parts = planned
        own = index.read(file, *index.slices(*self._block(core, False), part, parts))
        choices = np.flatnonzero(labelled) if (labelled := is_labelled(own)).any() else np.arange(len(own))
        middle = own[[choices[np.random.randint(len(choices))]]]
        centre = middle["pos"][0, :2]
        block = cells_of(centre - self.window / 2, self.cell), cells_of(centre + self.window / 2, self.cell)
        # As dense as the window that is scored here, unless it reaches into far denser ground.
        parts = max(parts, math.ceil(index.slices(*block)[1].sum() / (2 * self.window_points)))
        points = index.read(file, *index.slices(*block, np.random.randint(parts), parts))
        points = points.compress(self._holds(points["pos"][:, :2] - centre))
        return _local(points if len(points) else middle, centre)

    def _holds(self, offsets: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray(np.maximum(np.abs(offsets[:, 0]), np.abs(offsets[:, 1])) <= self.window / 2)


def _local(points: Points, centre: NDArray[np.float64]) -> Sample:
    """A sample of points about a centre. Heights count from the median, which stray points do not move."""
    sample = {name: points[name].copy() for name in points.dtype.names or () if name != "row"}
    sample["pos"][:, :3] -= [*centre, np.median(sample["pos"][:, 2])]
    return sample | {"pos": sample["pos"].astype(np.float32)}
