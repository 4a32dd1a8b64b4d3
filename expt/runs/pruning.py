"""`sweep.prune=asha`: asynchronous successive halving (Li et al., 2020), in the form that only ever stops a run.

A rung is a share of a run's length. At its first evaluation there, a run posts its best score so far, and goes on if
that is among the best `1 / factor` of those posted. A post is an empty file named for its run and its score, so
jobs on many machines need no lock. A run's own metrics.jsonl gives its posts again for another launch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from expt.runs.records import MetricsFile, RunRecord

_LAST_RUNG = 0.9  # so near the end, stopping saves nothing


@dataclass(frozen=True)
class Pruning:
    board: Path  # the folder of the posts of all runs that this one is compared with
    factor: int
    first_rung: float

    def _rung_steps(self, total: int) -> list[int]:
        shares = (self.first_rung * self.factor**rung for rung in itertools.count())
        return [max(1, round(share * total)) for share in itertools.takewhile(lambda share: share < _LAST_RUNG, shares)]

    def _posts(self, record: RunRecord) -> Iterator[tuple[Path, int, float]]:
        """Yield the folder of each rung that a run has reached, with the run's step there and its lowest cost."""
        monitor, total = record.monitor, record.total_steps
        if monitor is None or total is None:
            return
        rungs, best = list(enumerate(self._rung_steps(total))), math.inf
        for row in (row for row in MetricsFile(record.folder).rows() if monitor.name in row and row["step"] < total):
            if (score := row[monitor.name]) is not None:
                best = min(best, -score if monitor.higher_is_better else score)
            while rungs and row["step"] >= rungs[0][1]:
                yield self.board / f"rung-{rungs.pop(0)[0]}", row["step"], best

    def post(self, record: RunRecord) -> list[tuple[Path, int, float]]:
        posts = list(self._posts(record))
        for rung, _, cost in posts:
            rung.mkdir(parents=True, exist_ok=True)
            (rung / f"{record.id}_{cost!r}").touch()
        return posts

    def verdict(self, record: RunRecord, step: int, judged: int) -> str | None:
        """Why the run is to stop after `step`, if it is. It was last `judged` at that step's evaluation, or at 0."""
        if not any(judged < rung <= step for rung in self._rung_steps(record.total_steps or 0)):
            return None
        for rung, _, cost in (post for post in self.post(record) if post[1] == step):
            costs = {run: float(text) for run, _, text in (each.name.partition("_") for each in rung.iterdir())}
            better = sum(other < cost for run, other in costs.items() if run != record.id)
            if record.monitor and better >= max(1, len(costs) // self.factor):
                return f"{better} of the {len(costs) - 1} other runs had a better {record.monitor.name} by then"
        return None
