"""How fast a run goes."""

import logging
import math
import resource
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

import torch

from expt._base.processes import usable_cores
from expt.dist.environment import local_world_size

log = logging.getLogger(__name__)
Item = TypeVar("Item")
# A loader is slow once the run has waited this long for it, and for this share of the recent steps.
_SLOW_SECONDS, _SLOW_SHARE = 1.0, 0.4
_SECONDS_THROUGH_A_WORKER = 0.002  # about what handing a batch over costs: a shorter wait is not worth a word


class Throughput:
    """Speed and data wait over the recent steps; time left from this attempt's mean, evaluation included."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=50)  # samples, wait, whole step
        self._asked = self._received = self._first_done = 0.0
        self._steps, self._waited, self._has_mentioned = 0, 0.0, False

    def timed(self, batches: Iterator[Item]) -> Item:
        self._asked = time.perf_counter()
        batch = next(batches)
        self._received = time.perf_counter()
        return batch

    def step_done(self, samples: int) -> None:
        now = time.perf_counter()
        if self._steps == 0:
            self._first_done = now
        else:
            self._waited += self._received - self._asked
        if self._steps == 1:
            self._recent.clear()  # the first step starts workers and compiles kernels
        self._steps += 1
        self._recent.append((samples, self._received - self._asked, now - self._asked))

    def mention_slow_loader(self, workers: int, is_stream: bool) -> None:
        """Once in an attempt."""
        if self._has_mentioned or self._waited < _SLOW_SECONDS or len(self._recent) < 3:
            return
        _, waited, spent = map(sum, zip(*self._recent, strict=True))
        if waited < max(_SLOW_SHARE * spent, _SECONDS_THROUGH_A_WORKER * len(self._recent)):
            return
        reading = workers * spent or waited  # workers that are waited for have been busy all along
        enough = min(math.ceil(reading / (spent - waited)), usable_cores() // local_world_size())
        if is_stream and workers:
            remedy = "One process reads a stream. Move work from it into data.transforms, which all workers share."
        elif enough > workers:
            remedy = f"Try engine.workers={enough}, which changes neither the run's id nor its result."
        else:
            remedy = "There are no cores for more workers: make samples cheaper to read, or give the run more cores."
        log.warning("The run spends %.0f%% of its steps waiting for data. %s", 100 * waited / spent, remedy)
        self._has_mentioned = True

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def describe(self, steps_left: int) -> list[str]:
        if not self._recent:
            return []
        samples, waited, spent = map(sum, zip(*self._recent, strict=True))
        parts = [
            f"{samples / spent:,.0f} samples/s",
            f"wait {waited / spent:.0%}",
            f"mem {self._peak_bytes() / 1e9:.1f} GB",
        ]
        if self._steps > 1:
            left = round(steps_left * (time.perf_counter() - self._first_done) / (self._steps - 1))
            parts.append(f"ETA {left // 3600}:{left // 60 % 60:02d}:{left % 60:02d}")
        return parts
