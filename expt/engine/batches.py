"""Batches from steps. The order comes from (seed, epoch), a sample's draws from (seed, epoch, index)."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from expt.data.splits import Splits, Transforms, is_stream
from expt.engine.reader import Batch, Reader
from expt.engine.settings import Settings
from expt.engine.shares import evaluation_limit, micro_batches, own_share, samples_in_a_pass
from expt.engine.streams import evaluation_stream, training_stream
from expt.engine.workers import Workers
from expt.seeding import Draw, derive_seed
from expt.timeline import Timeline, cut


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


class Loader:
    """This rank's batches. Workers start once for each split and stay until `close`."""

    def __init__(
        self, data: Splits, transforms: Transforms, settings: Settings, seed: int, device: torch.device, timeout: float
    ) -> None:
        self._settings, self._seed = settings, seed
        self._readers = {
            # Every run is scored on the same draws, whatever its seed.
            split: Reader(split, dataset, transforms, data.collate, seed if split == "train" else 0, data.num_classes)
            for split, dataset in data.datasets.items()
        }
        self._workers = {
            split: Workers(reader, settings.workers, pin_memory=device.type == "cuda", timeout=timeout)
            for split, reader in self._readers.items()
        }

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def training(self, timeline: Timeline, first_step: int) -> Iterator[Batch]:
        steps = range(first_step, timeline.total_steps + 1)
        if is_stream(self._readers["train"].dataset):
            return training_stream(self._readers["train"], self._settings, timeline, steps)
        return self._read_training(self._global_batches(timeline, steps))

    def _global_batches(self, timeline: Timeline, steps: range) -> Iterator[tuple[int, list[Sequence[int]]]]:
        for epoch, steps_of_epoch in itertools.groupby(steps, timeline.epoch_of):
            order = np.random.RandomState(derive_seed(self._seed, Draw.ORDER, epoch) >> 32).permutation(
                timeline.samples
            )
            for positions in map(timeline.positions, steps_of_epoch):
                yield epoch, micro_batches(order[positions.start : positions.stop].tolist(), self._settings)

    def _read_training(self, batches: Iterable[tuple[int, list[Sequence[int]]]]) -> Iterator[Batch]:
        sent, kept = itertools.tee(batches)
        requests = ((epoch, [samples[number] for number in own_share(len(samples))]) for epoch, samples in sent)
        for parts, (_, samples) in zip(self._workers["train"].read(requests), kept, strict=True):
            yield Batch(samples, own_share(len(samples)), parts)

    def evaluation(self, split: str) -> Iterator[Batch]:
        """Over the ranks, every sample once and in order, unless `engine.eval_batches` limits them."""
        reader, settings = self._readers[split], self._settings
        if is_stream(reader.dataset):
            yield from evaluation_stream(reader, settings)
            return
        samples = cut(len(range(len(reader.dataset))[: evaluation_limit(settings)]), samples_in_a_pass(settings))
        numbers = own_share(len(samples))
        for parts, number in zip(self._workers[split].read((0, [samples[n]]) for n in numbers), numbers, strict=True):
            yield Batch([samples[number]], [number], parts)
