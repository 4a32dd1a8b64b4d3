"""Weighted means over all ranks, of values that stay on their device until they are wanted."""

import math
from collections import defaultdict
from typing import Any

from expt._base.transfers import Value, read_back
from expt.dist.collectives import all_gather_objects
from expt.dist.environment import rank


class Averages:
    def __init__(self) -> None:
        self._terms: defaultdict[str, list[tuple[Value, Value]]] = defaultdict(list)

    def add(self, name: str, total: Value, weight: Value = 1.0) -> None:
        self._terms[name].append((total, weight))

    def state_dict(self) -> dict[str, Any]:
        """The terms of all ranks, so all must call it. They are sorted: a sum must not depend on who held which."""
        own = {name: read_back(*zip(*terms, strict=True)) for name, terms in self._terms.items()}
        gathered: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for each in all_gather_objects(own):
            for name, sides in each.items():
                gathered[name] += zip(*sides, strict=True)
        return {name: list(map(list, zip(*sorted(terms), strict=True))) for name, terms in gathered.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._terms.clear()
        if rank() == 0:
            self._terms |= {name: list(zip(*sides, strict=True)) for name, sides in state.items()}

    def take(self) -> dict[str, float]:
        """The means so far, over all ranks; then it starts anew."""
        sums = {name: (sum(totals), sum(weights)) for name, (totals, weights) in self.state_dict().items()}
        self._terms.clear()
        return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
