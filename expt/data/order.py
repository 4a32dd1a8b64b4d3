"""Which samples make up each step's batch: a shuffle by the seed and the epoch, or the user's sampler."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt._base.timeline import Timeline, chunks
from expt.data.fingerprint import sample_digest
from expt.data.splits import Splits, length_of
from expt.dist.collectives import all_gather_objects
from expt.dist.environment import rank, world_size
from expt.errors import ConfigError, DataError


@dataclass(frozen=True)
class Batching:
    """The `engine` keys that say how samples are grouped, and whether the task wants whole batches."""

    batch_size: int
    micro_batch: int | None = None
    drop_last: bool = False
    whole: bool = False

    def split(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """A global batch as micro-batches. With `micro_batch` they are the same at any world size."""
        if self.micro_batch and not self.whole:
            return [indices[chunk.start : chunk.stop] for chunk in chunks(len(indices), self.micro_batch)]
        if world_size() == 1:
            return [indices]
        least = 2 if self.batch_size >= 2 * world_size() else 1  # BatchNorm needs two, also in a short last batch
        count = max(1, min(world_size(), len(indices) // least))
        return [indices[a:b] for a, b in itertools.pairwise(len(indices) * i // count for i in range(count + 1))]

    @property
    def samples_per_pass(self) -> int:
        return self.micro_batch or -(-self.batch_size // world_size())

    def kept(self, samples: int) -> int:
        """How many of an epoch's `samples` are trained on."""
        if self.drop_last and samples < self.batch_size:
            raise ConfigError(
                f"With engine.drop_last, the {samples} training samples make no batch of {self.batch_size}. "
                "Lower engine.batch_size."
            )
        return samples - samples % self.batch_size if self.drop_last else samples


def own_share(count: int) -> range:
    """This rank's run of `count` things, so that the ranks' results join in order. Rank 0 never has fewer."""
    each, extra = divmod(count, world_size())
    start = rank() * each + min(rank(), extra)
    return range(start, start + each + (rank() < extra))


@dataclass
class Share:
    """A global batch, and this rank's part in it."""

    indices: Sequence[Any]
    groups: list[Sequence[Any]]  # its micro-batches
    own: Sequence[int]  # the numbers of this rank's
    epoch: int = 0
    draws: list[Sequence[int]] | None = None  # like `groups`: what seeds each sample, where its index does not
    samples: Any = None  # what a stream gave, by position; from a worker, still packed
    state: Any = None  # that stream's after it gave them
    number: int = 0  # in evaluation, the place of this rank's micro-batch in its split

    @classmethod
    def of(cls, indices: Sequence[Any], batching: Batching, **others: Any) -> "Share":
        groups = batching.split(indices)
        return cls(indices, groups, own_share(len(groups)), **others)


class Shuffled:
    """An order with each sample once in an epoch."""

    batches: int | None = None  # in an epoch, where the batch size does not tell
    digest: str | None = None

    def __init__(self, size: int, batching: Batching, seed: int) -> None:
        self._size, self._batching, self._seed, self.samples = size, batching, seed, batching.kept(size)

    def shares(self, timeline: Timeline, steps: range) -> Iterator[Iterator[Share]]:
        """The steps' shares in runs, within which workers may read ahead. Here there is one run."""
        yield self._shared(timeline, steps)

    def _shared(self, timeline: Timeline, steps: range) -> Iterator[Share]:
        for epoch, steps_of_epoch in itertools.groupby(steps, timeline.epoch_of):
            order = np.random.RandomState(derive_seed(self._seed, Draw.ORDER, epoch) >> 32).permutation(self._size)
            for positions in map(timeline.positions, steps_of_epoch):
                yield Share.of(order[positions.start : positions.stop].tolist(), self._batching, epoch=epoch)


def _plain(index: Any) -> Any:
    if isinstance(index, list):  # which its sampler may fill again
        return index.copy()
    return index.tolist() if isinstance(index, torch.Tensor | np.ndarray | np.generic) else index


class Sampled:
    """The batches of the user's sampler, pass after pass. The first pass tells how long an epoch is.

    The global generators are seeded for each pass. A sampler may keep a generator or a count of its own too, so a
    resume draws the earlier passes again.
    """

    def __init__(self, data: Splits, batching: Batching, seed: int) -> None:
        self._gives_batches = data.batch_sampler is not None
        self._key = "batch_sampler" if self._gives_batches else "sampler"
        self._sampler, self._batching, self._seed = getattr(data, self._key), batching, seed
        self._parts = [self._sampler, self._sampler.sampler] if hasattr(self._sampler, "sampler") else [self._sampler]
        self._limit = max(10**6, 10 * len(data.datasets["train"]), 2 * (length_of(self._sampler) or 0))
        if self._gives_batches and batching.drop_last:
            raise ConfigError("The batch_sampler makes the batches, so engine.drop_last cannot apply. Set its own.")
        self._first = self._draw(1)
        self.samples, self.batches = sum(map(len, self._first)), len(self._first)
        self.digest = sample_digest(ascii(self._first))
        if len(set(all_gather_objects(self.digest))) > 1:
            raise ConfigError(
                f"The {self._key} gives each rank other samples. It must choose the global batch, which expt shares "
                "out: use a RandomSampler in place of a DistributedSampler, and give any generator a fixed seed."
            )

    def _draw(self, number: int) -> list[list[Any]]:
        seed_globals(derive_seed(self._seed, Draw.ORDER, number))
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(number - 1)
        drawn = list(map(_plain, itertools.islice(self._sampler, self._limit)))
        if len(drawn) == self._limit:
            raise ConfigError(f"The {self._key} does not end. Make it stop after the samples of one epoch.")
        if not drawn:
            raise DataError(f"The {self._key} gave no samples for epoch {number}. Its __iter__ must start it anew.")
        if not self._gives_batches:
            ranges = chunks(self._batching.kept(len(drawn)), self._batching.batch_size)
            return [drawn[each.start : each.stop] for each in ranges]
        if not all(isinstance(batch, Sequence) and batch for batch in drawn):
            raise ConfigError("The batch_sampler must give lists of one index or more. For single ones, use sampler.")
        return [list(map(_plain, batch)) for batch in drawn]

    def shares(self, timeline: Timeline, steps: range) -> Iterator[Iterator[Share]]:
        """Yield a run of shares for each pass. It is drawn when it is due, as a callback may change the sampler."""
        of_torch = all(type(part).__module__.startswith("torch.") for part in self._parts)
        keeps_nothing = of_torch and all(getattr(part, "generator", None) is None for part in self._parts)
        skipped = (steps.start - 1) // self.batches if keeps_nothing else 0
        done = skipped * self.batches
        for number in itertools.count(skipped + 1):
            if done + 1 >= steps.stop:
                return
            batches = self._first if number == 1 else self._draw(number)
            yield itertools.islice(self._shared(batches, number), max(0, steps.start - 1 - done), steps.stop - 1 - done)
            done += len(batches)

    def _shared(self, batches: list[list[Any]], epoch: int) -> Iterator[Share]:
        position = 0  # seeds the draws, as an index may come twice
        for batch in batches:
            draws = self._batching.split(range(position, position := position + len(batch)))
            yield Share.of(batch, self._batching, epoch=epoch, draws=draws)


Order = Shuffled | Sampled


def order_of(data: Splits, batching: Batching, seed: int) -> Order:
    """The order of a train split that has indices. All ranks must call it."""
    if data.sampler is None and data.batch_sampler is None:
        return Shuffled(len(data.datasets["train"]), batching, seed)
    return Sampled(data, batching, seed)
