"""Batches from steps. A sample's draws come from the seed, the epoch and its index, wherever it is read.

That seeding does not reach a generator of a data set's or a transform's own, so those are looked for.
"""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from expt._base.processes import usable_cores
from expt._base.seeding import Draw, derive_seed, one_thread, own_random_state, seed_globals
from expt._base.timeline import Timeline, chunks
from expt._base.trees import members
from expt.data.batches import stack_samples, tensors_in
from expt.data.fingerprint import sample_digest
from expt.data.order import Batching, Order, Share, own_share
from expt.data.splits import Splits, Transforms, is_stream, naming_sample, role_of
from expt.data.streams import Stream, unpacked
from expt.data.workers import HangWatch, Workers
from expt.dist.collectives import all_reduce_max, broadcast
from expt.dist.environment import environment, rank, world_size
from expt.dist.group import cores_for_each
from expt.errors import ConfigError, DataError

_MOST_USUAL_WORKERS = 4
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_SEEDED = [torch.default_generator, *(getattr(draw, "__self__", None) for draw in (random.random, np.random.random))]
_MOST_MEMBERS = 64  # that are looked at in a container, which may hold the whole data
_SAMPLES = 4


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
        """The micro-batches, equally many on every rank.

        The padding is rank 0's last, which is non-finite only if the step is anyway.
        """
        if self.count % world_size() == 0:
            return self.micro_batches
        padding = broadcast([] if rank() else [replace(self.micro_batches[-1], is_padding=True)])
        return self.micro_batches + (padding if rank() >= self.count % world_size() else [])


@dataclass
class Fetcher:
    """Reads, transforms and collates the samples of one split. It is copied into loader workers."""

    split: str
    pipeline: str  # of the transforms
    dataset: Any
    transforms: Transforms
    collate: Callable[[list[Any]], Any]
    seed: int
    num_classes: int | None = None
    if_unstackable: str = Splits.if_unstackable

    def __getitem__(self, share: Share) -> list[Any]:
        """The data of this rank's micro-batches."""
        source, draws = self.dataset if share.samples is None else unpacked(share.samples), share.draws or share.groups
        with one_thread():
            return [self._fetch(source, share, number, draws[number]) for number in share.own]

    def _partner(self, source: Any, share: Share, number: int, place: int) -> Any:
        """The next sample of the global batch, whichever rank or micro-batch has it."""
        index = share.indices[(sum(map(len, share.groups[:number])) + place + 1) % len(share.indices)]
        with naming_sample(self.split, index):
            return source[index]

    def _fetch(self, source: Any, share: Share, number: int, draws: Sequence[int]) -> Any:
        samples, kind = [], Draw.TRAIN_SAMPLE if self.split == "train" else Draw.EVAL_SAMPLE
        indices = share.groups[number]
        mixes = self.pipeline == "train" and self.transforms.mixing_step and len(share.indices) > 1
        for place, (index, draw) in enumerate(zip(indices, draws, strict=True)):
            seed_globals(derive_seed(self.seed, kind, share.epoch, draw))
            partner = functools.partial(self._partner, source, share, number, place) if mixes else None
            try:
                samples.append(self.transforms.apply(self.pipeline, source[index], partner))
            except Exception:
                with naming_sample(self.split, index):  # only now, as a `with` for each sample shows in a short step
                    raise
        try:
            batch = self.collate(samples)
        except (RuntimeError, TypeError, KeyError, ValueError) as error:
            if inspect.unwrap(self.collate) is not stack_samples or "shared memory" in str(error):
                raise
            raise DataError(
                f"Samples {list(indices)} of the {self.split} split cannot be stacked into a batch ({error}). "
                f"Each needs the same fields, of the same shapes. {self.if_unstackable}"
            ) from error
        # The draws go on from the last sample's, so they too depend only on the seed, the epoch and the samples.
        return self.transforms.apply_to_batch(batch, self.num_classes) if self.pipeline == "train" else batch


def usual_workers(data: Splits, device: torch.device) -> int:
    """The number of workers for `engine.workers=auto`. On a CPU they would take the model's cores.

    A stream may read the live model, and a forked process cannot touch samples that lie on the GPU.
    """
    if device.type != "cuda" or any(map(is_stream, data.datasets.values())):
        return 0
    for split, dataset in data.datasets.items():
        with own_random_state(), naming_sample(split, 0):
            if not all(tensor.is_cpu for tensor in tensors_in(dataset[0])):
                return 0
    return max(0, min(_MOST_USUAL_WORKERS, cores_for_each(environment()) - 1, usable_cores() - 1))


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
        if key := transforms.mixing_step:
            if is_stream(data.datasets["train"]):
                raise ConfigError(f"{key} reads a second sample by its index, which a stream lacks. Remove the step.")
            if batching.batch_size == 1 and data.batch_sampler is None:
                raise ConfigError(
                    f"{key} mixes the samples of a batch. Raise engine.batch_size; engine.micro_batch may be 1."
                )
        self._data, self._batching, self._watch = data, batching, HangWatch()
        self._cuts: dict[str, int | None] = {}
        # Every run is scored on the same draws, whatever its seed.
        seeds = dict.fromkeys(data.datasets, 0) | {"train": seed}
        self.streams = {
            split: Stream(split, dataset, batching, seeds[split], workers, timeout, self._watch)
            for split, dataset in data.datasets.items()
            if is_stream(dataset)
        }

        def workers_for(split: str, pipeline: str) -> Workers:
            dataset = None if split in self.streams else data.datasets.get(split)
            fetcher = Fetcher(
                split, pipeline, dataset, transforms, data.collate, seeds[split], data.num_classes, data.if_unstackable
            )
            return Workers(fetcher, workers, device.type == "cuda", timeout, self._watch)

        self._training = workers_for("train", "train")
        self._evaluation = {s: workers_for(s, "val" if role_of(s) == "val" else "test") for s in data.datasets}

    def close(self) -> None:
        self._watch.close()
        for workers in (self._training, *self._evaluation.values(), *(each.process for each in self.streams.values())):
            workers.close()

    def training(self, timeline: Timeline, order: Order | None, steps: range) -> Iterator[Batch]:
        """Yield the batches of `steps`. `order` is None for a stream."""
        runs = [self.streams["train"].training(timeline, steps)] if order is None else order.shares(timeline, steps)
        for share, fetched in (each for shares in runs for each in self._training.read(shares)):
            if order is None:
                self.streams["train"].trained_state = share.state
            own = zip(share.own, fetched, strict=True)
            yield Batch(share.indices, len(share.groups), [MicroBatch(n, share.groups[n], data) for n, data in own])

    def evaluation(self, split: str, limit: int | None = None, first: int | None = None) -> Iterator[MicroBatch | None]:
        """Yield this rank's micro-batches: over the ranks, every sample once, or only the `first` so many.

        `limit` takes that many instead: the first of a stream, else a fixed random choice. Where the ranks go through
        the same global batches, one that has no share of a batch gets None for it.
        """
        if split in self.streams:
            shares = self.streams[split].evaluation(limit or first)
        else:
            size = len(self._data.datasets[split])
            indices: Sequence[int] = range(size)[:first]
            self._cuts[split] = first if len(indices) < size else None
            if limit is not None:
                indices = np.sort(np.random.RandomState(0).permutation(size)[:limit]).tolist()
            shares = _evaluation_shares(indices, self._batching)
        for share, fetched in self._evaluation[split].read(shares):
            yield MicroBatch(share.number, share.groups[share.own[0]], fetched[0]) if fetched else None

    def cut_at(self, split: str) -> int | None:
        """Where the last evaluation of a split stopped, if that left samples out. All ranks must call it."""
        if split not in self.streams:
            return self._cuts[split]
        return all_reduce_max([self.streams[split].cut_at or 0])[0] or None


def _evaluation_shares(indices: Sequence[int], batching: Batching) -> Iterator[Share]:
    size = batching.batch_size if batching.whole else batching.samples_per_pass
    parts = [indices[chunk.start : chunk.stop] for chunk in chunks(len(indices), size)]
    if batching.whole:
        return (Share.of(part, batching, number=n * world_size() + rank()) for n, part in enumerate(parts))
    return (Share(parts[n], [parts[n]], [0], number=n) for n in own_share(len(parts)))


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, with the generators of its classes and the variables that a function closes over."""
    found = {k: v for kind in type(value).__mro__[::-1] for k, v in vars(kind).items() if issubclass(type(v), _KINDS)}
    if isinstance(value, FunctionType):
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[key] = cell.cell_contents
    return {**found, **vars(value)}


def _search(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, type | ModuleType | torch.Tensor | random.SystemRandom):
        return
    seen.add(id(value))
    if isinstance(value, _KINDS):
        yield name, value
    elif depth and isinstance(value, Mapping | list | tuple):
        is_lazy = isinstance(value, Mapping) and not isinstance(value, dict)  # it may read a file for each member
        for key, member in members(value, 0 if is_lazy else _MOST_MEMBERS):
            yield from _search(member, f"{name}[{key!r}]", depth - 1, seen)
    elif depth and isinstance(value, functools.partial):
        for member in (value.func, *value.args, *value.keywords.values()):
            yield from _search(member, name, depth - 1, seen)
    elif depth and isinstance(value, MethodType | BuiltinMethodType):
        yield from _search(value.__self__, name, depth - 1, seen)
    elif depth and hasattr(value, "__dict__"):
        for key, member in _attributes(value).items():
            yield from _search(member, f"{name}.{key}", depth - 1, seen)
        module = str(getattr(value, "__module__", None))
        for key, member in getattr(sys.modules.get(module), "__dict__", {}).items():
            yield from _search(member, f"{module}.{key}", 0, seen)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def unseeded_generators(data: Splits, transforms: Transforms) -> list[str]:
    """Name the generators whose draws depend on what was read before. Samples are read only if there is a suspect."""
    found: dict[str, None] = {}
    for split, dataset in data.datasets.items():
        if is_stream(dataset):  # it is read in order, by one process
            continue
        owners = {type(dataset).__name__: dataset}
        owners |= {f"data.transforms.{role_of(split)}.{k}": v for k, v in transforms.pipelines[role_of(split)].items()}
        seen = set(map(id, _SEEDED))
        if suspects := dict(each for name, owner in owners.items() for each in _search(owner, name, 5, seen)):
            found |= dict.fromkeys(_carrying_state(suspects, split, dataset, transforms))
    return list(found)


def _carrying_state(suspects: dict[str, Any], split: str, dataset: Any, transforms: Transforms) -> list[str]:
    """The suspects that end in another state when the same samples are read again, so are not seeded for each."""

    def read() -> dict[str, str]:
        for index in range(min(_SAMPLES, len(dataset))):
            seed_globals(derive_seed(0, Draw.TRAIN_SAMPLE, minor=index))
            with naming_sample(split, index):
                transforms.apply(role_of(split), dataset[index])
        return {name: sample_digest(_state(generator)) for name, generator in suspects.items()}

    before = {name: _state(generator) for name, generator in suspects.items()}
    with own_random_state():
        once, twice = read(), read()
    for name, generator in suspects.items():
        _restore(generator, before[name])
    return [name for name in suspects if once[name] != twice[name]]
