"""The windows of a cloud, as samples. Training, evaluation and prediction all get theirs from here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import Checked, NonNegativeAmount, PositiveAmount, Size
from expt.errors import ConfigError, DataError
from expt.surveys.cells import CellIndex, Numbers, Points, cells_from, cells_of, keys_of

Sample = dict[str, Any]
_FEWEST_POINTS, _MANY_CORES = 4, 1000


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
        """Their keys."""
        return keys_of(cells_of(xy, self.cell) >> 1)

    def _block(self, core: Any, with_margin: bool) -> tuple[Numbers, Numbers]:
        low, reach = 2 * cells_from(core), math.ceil(self.margin / self.cell) * with_margin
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
        """The sample, whose `inverse` leads to the points of its core; and their rows in the cloud."""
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
        """Around a random labelled point of the core."""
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
    """Heights count from the median, which stray points do not move."""
    sample = {name: points[name].copy() for name in points.dtype.names or () if name != "row"}
    sample["pos"][:, :3] -= [*centre, np.median(sample["pos"][:, 2])]
    return sample | {"pos": sample["pos"].astype(np.float32)}
