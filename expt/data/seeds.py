"""Gives each sample its own draws, without seeding the generators that it leaves alone.

Seeding all three costs more than reading a small sample. So the first samples show which ones the data uses, and the
others are seeded once for a micro-batch and checked after it. If one has been used, the micro-batch is read again.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from expt._base.seeding import SEEDERS, seed_globals, watch_generators

_WATCHED_SAMPLES = 64
# Code that names one of these may depend on a generator and leave it as it was.
_READS_OF_STATE = frozenset({"getstate", "get_state", "get_rng_state", "initial_seed", "get_bit_generator"})
_MANY_CALLS = 2000  # for one sample, beside which seeding costs nothing
_LONG_SAMPLES = 3  # the first ones may import or compile


class SampleSeeds:
    """Knows which global generators the samples of one split use. With `always` it takes them to use all."""

    def __init__(self, always: bool = False) -> None:
        self._used = set(SEEDERS) if always else set()
        self._watched = self._long = 0

    def read(self, count: int, seed_of: Callable[[int], int], sample_at: Callable[[int], Any]) -> list[Any] | None:
        """Read `count` samples as if `seed_globals` came before each. Returns None if they must be read again."""
        unused = SEEDERS.keys() - self._used
        if unused and self._watched < _WATCHED_SAMPLES:
            return [self._watch(place, seed_of(place), sample_at) for place in range(count)]
        last = seed_of(count - 1)  # which a collate function's draws go on from
        for name in unused:
            SEEDERS[name](last)
        used = watch_generators(unused)
        try:
            samples = self._seeding_used(count, seed_of, sample_at)
        except Exception:
            if self._learn(used()):  # a draw that was not the sample's own may be the cause
                return None
            raise
        return None if self._learn(used()) else samples

    def _learn(self, used: set[str]) -> bool:
        self._used |= used
        return bool(used)

    def _seeding_used(self, count: int, seed_of: Callable[[int], int], sample_at: Callable[[int], Any]) -> list[Any]:
        if not self._used:
            return [sample_at(place) for place in range(count)]
        samples, seeders = [], [SEEDERS[name] for name in self._used]
        for place in range(count):
            seed = seed_of(place)
            for seeder in seeders:
                seeder(seed)
            samples.append(sample_at(place))
        return samples

    def _watch(self, place: int, seed: int, sample_at: Callable[[int], Any]) -> Any:
        """Read a sample with all its seeds, and note what it uses."""
        seed_globals(seed)
        if self._watched >= _WATCHED_SAMPLES or sys.getprofile() is not None:  # a profiler could not be put back
            return sample_at(place)
        calls, used = 0, watch_generators()

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal calls
            if event == "call":
                calls += 1
                self._long += calls == _MANY_CALLS
                if self._long >= _LONG_SAMPLES or not _READS_OF_STATE.isdisjoint(frame.f_code.co_names):
                    self._used = set(SEEDERS)
                if calls == _MANY_CALLS or len(self._used) == len(SEEDERS):
                    sys.setprofile(None)

        sys.setprofile(on_event)
        try:
            sample = sample_at(place)
        finally:
            sys.setprofile(None)
        self._watched += 1
        self._used |= used()
        return sample
