"""Batches from steps. The order comes from (seed, epoch), a sample's draws from (seed, epoch, index).

Every rank reads the whole of a stream and keeps its share, so the world size changes nothing. A stream that splits
itself among the ranks shows that by its first sample, and then each rank keeps all that it reads.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from expt._base.seeding import Draw, derive_seed, one_thread, seed_globals
from expt._base.timeline import Timeline, chunks
from expt.data.fingerprint import sample_digest
from expt.data.splits import Splits, Transforms, is_stream, length_of, naming_sample
from expt.data.workers import Workers
from expt.dist.collectives import all_gather_objects, broadcast
from expt.dist.environment import rank, world_size
from expt.errors import DataError

log = logging.getLogger(__name__)
_END = object()


@dataclass
class MicroBatch:
    """The samples of one forward pass."""

    number: int  # its place in its global batch; in evaluation, in its split
    indices: Sequence[int]
    data: Any  # collated
    is_padding: bool = False  # a copy of another rank's, which does not count


@dataclass
class Batch:
    """The samples of one step."""

    indices: Sequence[int]  # of all ranks
    count: int  # of micro-batches, on all ranks
    micro_batches: list[MicroBatch]  # this rank's

    def padded(self) -> list[MicroBatch]:
        """Equally many on every rank. The padding is rank 0's last, which is non-finite only if the step is anyway."""
        if self.count % world_size() == 0:
            return self.micro_batches
        padding = broadcast([] if rank() else [replace(self.micro_batches[-1], is_padding=True)])
        return self.micro_batches + (padding if rank() >= self.count % world_size() else [])


@dataclass(frozen=True)
class Batching:
    """The `engine` keys that say how samples are grouped."""

    batch_size: int
    micro_batch: int | None = None
    eval_batches: int | None = None

    def split(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """A global batch as micro-batches. With `micro_batch` they are the same at any world size."""
        if self.micro_batch:
            return [indices[chunk.start : chunk.stop] for chunk in chunks(len(indices), self.micro_batch)]
        if world_size() == 1:
            return [indices]
        least = 2 if self.batch_size >= 2 * world_size() else 1  # BatchNorm needs two, also in a short last batch
        count = max(1, min(world_size(), len(indices) // least))
        return [indices[a:b] for a, b in itertools.pairwise(len(indices) * i // count for i in range(count + 1))]

    @property
    def samples_per_pass(self) -> int:
        return self.micro_batch or -(-self.batch_size // world_size())

    @property
    def evaluation_limit(self) -> int | None:
        """In samples, so that it is the same at any world size."""
        return self.eval_batches and self.eval_batches * (self.micro_batch or self.batch_size)


def _own_share(count: int) -> range:
    """This rank's run of `count` things, so that the ranks' results join in order. Rank 0 never has fewer."""
    each, extra = divmod(count, world_size())
    start = rank() * each + min(rank(), extra)
    return range(start, start + each + (rank() < extra))


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        if device.type != "cuda" or not batch.is_cpu or batch.layout != torch.strided:
            return batch.to(device)
        # Only a copy from pinned memory runs beside the host. A worker's batch has been pinned already.
        return batch.pin_memory().to(device, non_blocking=True)
    if isinstance(batch, Mapping):
        return {name: to_device(value, device) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        values = [to_device(value, device) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch.to(device) if hasattr(batch, "to") else batch


@dataclass
class Fetcher:
    """Reads, transforms and collates the samples of one split. It is copied into loader workers."""

    split: str
    dataset: Any
    transforms: Transforms
    collate: Callable[[list[Any]], Any]
    seed: int
    num_classes: int | None = None

    def __getitem__(self, key: tuple[int, list[Sequence[int]]]) -> list[Any]:
        """From an epoch and the indices of some micro-batches, their data."""
        epoch, micro_batches = key
        with one_thread():
            return [self.fetch(self.dataset, epoch, indices) for indices in micro_batches]

    def fetch(self, source: Any, epoch: int, indices: Sequence[int]) -> Any:
        """`source` is the data set, or what a stream has given, by position."""
        samples, draw = [], Draw.TRAIN_SAMPLE if self.split == "train" else Draw.EVAL_SAMPLE
        for index in indices:
            seed_globals(derive_seed(self.seed, draw, epoch, index))
            try:
                samples.append(self.transforms.apply(self.split, source[index]))
            except Exception:
                with naming_sample(self.split, index):  # only now, as a `with` for each sample shows in a short step
                    raise
        try:
            batch = self.collate(samples)
        except (RuntimeError, TypeError, KeyError) as error:
            if self.collate is not default_collate or "shared memory" in str(error):
                raise
            raise DataError(
                f"Samples {list(indices)} of the {self.split} split cannot be stacked into a batch ({error}). Each "
                "needs the same fields, of the same shapes; or give expt.Splits a collate function. For "
                "clouds, end the transforms with RandomSubsample, or set data.num_points=null."
            ) from error
        # The draws go on from the last sample's, so they too depend only on the seed, the epoch and the samples.
        return self.transforms.apply_to_batch(batch, self.num_classes) if self.split == "train" else batch

    def next_of(self, stream: Iterator[Any], position: int) -> Any:
        seed_globals(derive_seed(self.seed, Draw.STREAM_SAMPLE, self.split == "train", position))
        with one_thread(), naming_sample(self.split, position):
            return next(stream, _END)

    def streamed(self, number: int, positions: Sequence[int], taken: Mapping[int, Any]) -> MicroBatch:
        with one_thread():
            return MicroBatch(number, positions, self.fetch(taken, 0, positions))


class Loader:
    """This rank's batches. Workers start once for each split and stay until `close`."""

    def __init__(
        self,
        data: Splits,
        transforms: Transforms,
        batching: Batching,
        seed: int,
        workers: int,
        device: torch.device,
        timeout: float,
    ) -> None:
        self._batching = batching
        self._fetchers = {
            # Every run is scored on the same draws, whatever its seed.
            split: Fetcher(split, dataset, transforms, data.collate, seed if split == "train" else 0, data.num_classes)
            for split, dataset in data.datasets.items()
        }
        pin_memory = device.type == "cuda"
        self._workers = {split: Workers(each, workers, pin_memory, timeout) for split, each in self._fetchers.items()}

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def training(self, timeline: Timeline, first_step: int) -> Iterator[Batch]:
        fetcher, steps = self._fetchers["train"], range(first_step, timeline.total_steps + 1)
        if is_stream(fetcher.dataset):
            yield from _training_stream(fetcher, self._batching, timeline, steps)
            return

        def plan() -> Iterator[tuple[int, list[int], list[Sequence[int]]]]:
            for epoch, steps_of_epoch in itertools.groupby(steps, timeline.epoch_of):
                generator = np.random.RandomState(derive_seed(fetcher.seed, Draw.ORDER, epoch) >> 32)
                order = generator.permutation(timeline.samples)
                for positions in map(timeline.positions, steps_of_epoch):
                    indices = order[positions.start : positions.stop].tolist()
                    yield epoch, indices, self._batching.split(indices)

        sent, kept = itertools.tee(plan())
        keys = ((epoch, [groups[number] for number in _own_share(len(groups))]) for epoch, _, groups in sent)
        for fetched, (_, indices, groups) in zip(self._workers["train"].read(keys), kept, strict=True):
            own = zip(_own_share(len(groups)), fetched, strict=True)
            yield Batch(indices, len(groups), [MicroBatch(number, groups[number], data) for number, data in own])

    def evaluation(self, split: str) -> Iterator[MicroBatch]:
        """Over the ranks, every sample once and in order, unless `engine.eval_batches` limits them."""
        fetcher, batching = self._fetchers[split], self._batching
        if is_stream(fetcher.dataset):
            yield from _evaluation_stream(fetcher, batching)
            return
        groups = chunks(len(range(len(fetcher.dataset))[: batching.evaluation_limit]), batching.samples_per_pass)
        numbers = _own_share(len(groups))
        for [data], number in zip(self._workers[split].read((0, [groups[n]]) for n in numbers), numbers, strict=True):
            yield MicroBatch(number, groups[number], data)


def _splits_itself(first: Any) -> bool:
    return world_size() > 1 and len(set(all_gather_objects(None if first is _END else sample_digest(first)))) > 1


def _training_stream(fetcher: Fetcher, batching: Batching, timeline: Timeline, steps: range) -> Iterator[Batch]:
    """Nothing is read ahead, so a Stateful stream's state always matches the step."""
    stream: Iterator[Any] = iter(())
    splits_itself = None

    def take(position: int) -> Any:
        nonlocal stream
        for _ in range(3):  # this pass; a restored one, which may be at its end; a new one
            if (sample := fetcher.next_of(stream, position)) is not _END:
                return sample
            stream = iter(fetcher.dataset)
        raise DataError("The train split is a stream that gives no samples when it is started again.")

    for step in steps:
        in_epoch, before = timeline.positions(step), (timeline.epoch_of(step) - 1) * timeline.samples
        groups = batching.split(positions := range(before + in_epoch.start, before + in_epoch.stop))
        numbers, first = _own_share(len(groups)), take(positions[0])
        if splits_itself is None and (splits_itself := _splits_itself(first)):
            log.info("The train stream differs between the ranks, so each trains on its own.")
            if length_of(fetcher.dataset) == timeline.samples:
                log.warning(
                    "An epoch is %d samples over all ranks, as the stream's __len__ says. If that is one rank's share, "
                    "make it the total.",
                    timeline.samples,
                )
        wanted = [position for number in numbers for position in groups[number]] if splits_itself else positions
        taken = dict(zip(wanted, itertools.chain([first], map(take, wanted[1:])), strict=False))
        yield Batch(positions, len(groups), [fetcher.streamed(number, groups[number], taken) for number in numbers])


def _evaluation_stream(fetcher: Fetcher, batching: Batching) -> Iterator[MicroBatch]:
    stream, size, limit = iter(fetcher.dataset), batching.samples_per_pass, batching.evaluation_limit
    first = fetcher.next_of(stream, 0)
    everything = itertools.chain([first], (fetcher.next_of(stream, position) for position in itertools.count(1)))
    samples = itertools.takewhile(lambda sample: sample is not _END, everything)
    for number in itertools.count(rank(), world_size()) if _splits_itself(first) else itertools.count():
        start = number * size
        count = size if limit is None else max(0, min(size, limit - start))
        if not (taken := dict(enumerate(itertools.islice(samples, count), start))):
            return
        if number % world_size() == rank():
            yield fetcher.streamed(number, range(start, start + len(taken)), taken)
