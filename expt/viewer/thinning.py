"""An even share of a stream's points, in memory that does not grow with the stream."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Key = TypeVar("Key", bound=Hashable)
SLACK = 1.25  # how far a limit may be passed between two cuts, so that the cuts take linear time in all


class Reservoir(Generic[Key]):
    """At most `limit` rows of a table that comes in parts. Each row has the same chance, and they keep their order.

    Each row draws a number, and the lowest stay. So the result does not depend on the parts' sizes, and a reservoir
    can shrink later to what it would have been with a lower limit.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._random = limit, np.random.default_rng(0)
        self._highest, self._held = 1.0, 0
        self._draws: list[NDArray[np.float64]] = []
        self._parts: dict[Key, list[NDArray[Any]]] = {}

    def __len__(self) -> int:
        return min(self._held, self._limit)

    def add(self, columns: dict[Key, NDArray[Any]]) -> None:
        """A column that some part lacks is left out."""
        earlier = self._parts if self._draws else {name: [] for name in columns}
        self._parts = {name: parts for name, parts in earlier.items() if name in columns}
        draws = self._random.random(len(next(iter(columns.values()))))
        rows = np.flatnonzero(draws <= self._highest)
        self._draws.append(draws[rows])
        for name, parts in self._parts.items():
            parts.append(columns[name][rows])
        self._held += len(rows)
        if self._held > SLACK * self._limit:
            self.shrink(self._limit)

    def shrink(self, limit: int) -> None:
        self._limit = min(self._limit, limit)
        if self._held <= self._limit:
            return
        draws = np.concatenate(self._draws)
        rows = np.sort(np.argpartition(draws, self._limit - 1)[: self._limit])
        self._draws, self._highest, self._held = [draws[rows]], draws[rows].max(), len(rows)
        for parts in self._parts.values():
            parts[:] = [np.concatenate(parts)[rows]]

    def columns(self) -> dict[Key, NDArray[Any]]:
        self.shrink(self._limit)
        return {name: np.concatenate(parts) if parts[1:] else parts[0] for name, parts in self._parts.items()}


def fair_limit(sizes: Sequence[int], budget: int) -> int:
    """The most that each may keep: small ones stay whole, and the others share the rest of `budget` equally."""
    left = budget
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return budget
