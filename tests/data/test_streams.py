"""Streams resume exactly, reshuffle, and give the same with workers."""

import itertools
import os
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import expt
from tests.small import Interrupts, assert_resumes_exactly, blobs, fit


class Counting(IterableDataset):
    """Shuffles by a count of its own passes, and tells nobody."""

    def __init__(self, size):
        self.samples, self.passes = blobs(size), 0

    def order(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(len(self.samples)), len(self.samples))

    def __iter__(self):
        assert get_worker_info() is None
        for index in self.order():
            x, y = self.samples[index]
            yield x + torch.randn(5) / 10, y


class ByEpoch(Counting):
    def __len__(self):
        return len(self.samples)

    def set_epoch(self, epoch):
        self.passes = epoch


class WithState(ByEpoch):
    position = 0

    def __iter__(self):
        for index in self.order()[self.position :]:
            self.position += 1
            yield self.samples[index]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Buffered(WithState):
    """Its state leaves out the samples that wait in its buffer."""

    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 7)):
            yield from reversed(buffer)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Counting, ByEpoch, WithState, Buffered])
def test_a_stream_resumes_exactly(tmp_path, caplog, kind, workers):
    def arguments():
        return {"data": expt.Splits(kind(20), ByEpoch(11)), "max_steps": 9, "eval_every_steps": 9}

    with caplog.at_level("INFO"):
        assert_resumes_exactly(tmp_path, arguments, (3, 7), {"workers": workers})
    assert ("Reading the train stream again" in caplog.text) == (kind is not WithState)
    assert "not exact" not in caplog.text


def orders_of(folder, stream, **arguments):
    """The first feature of each sample that is trained on, by epoch."""
    seen = []

    def task(model, batch):
        x = batch["x"] if isinstance(batch, dict) else batch[0]
        seen.extend(x[:, 0].tolist())
        return expt.Output(model(x).square().sum(), len(x))

    fit(folder, data=expt.Splits(stream), task=task, ckpt=expt.Checkpoints("val/loss"), batch_size=4, **arguments)
    return seen[:20], seen[20:]


def test_each_epoch_is_a_new_shuffle_of_every_sample(tmp_path):
    first, second = orders_of(tmp_path, WithState(20))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(blobs(20).tensors[0][:, 0].tolist())


def test_workers_read_and_transform_in_other_processes(tmp_path):
    class Telling(IterableDataset):
        def __iter__(self):
            return ((torch.full((5,), float(os.getpid())), 0) for _ in range(20))

    readers = orders_of(tmp_path / "read", Telling(), max_steps=5, workers=2, optim=torch.optim.Adam)[0]
    transforms = expt.Transforms({"tell": lambda x: torch.full((5,), float(os.getpid()))})
    workers = orders_of(
        tmp_path / "transform", Telling(), max_steps=5, workers=2, optim=torch.optim.Adam, transforms=transforms
    )[0]
    assert (len(set(readers)), len(set(workers)), os.getpid() in {*readers, *workers}) == (1, 2, False)


def test_a_stream_that_cannot_repeat_itself_is_said_to_resume_inexactly(tmp_path, caplog):
    class Live(IterableDataset):
        def __iter__(self):
            return ((torch.tensor(list(os.urandom(5))) / 255, 0) for _ in itertools.count())

    with pytest.raises(expt.Interrupted):
        fit(tmp_path, data=expt.Splits(Live()), max_steps=4, callbacks={"stop": Interrupts((2,))})
    fit(tmp_path, data=expt.Splits(Live()), max_steps=4, callbacks={"stop": Interrupts(())})
    assert "gave other samples when it was read again, so this resume is not exact" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer", [None, 6])
def test_a_hugging_face_stream(tmp_path, caplog, workers, buffer):
    import datasets

    def stream():
        x, y = blobs(20).tensors
        rows = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_iterable_dataset(4)
        return (rows.shuffle(seed=1, buffer_size=buffer) if buffer else rows).with_format("torch")

    assert_resumes_exactly(
        tmp_path,
        lambda: {"data": expt.Splits(stream(), blobs(9)), "max_steps": 12, "eval_every_steps": 5},
        (2, 5, 8),
        {"workers": workers},
    )
    assert "not exact" not in caplog.text
    first, second = orders_of(tmp_path / "order", stream(), max_steps=10, workers=workers)
    assert (sorted(first), first != second) == (sorted(second), bool(buffer))


def test_a_state_is_tried_where_the_run_is(tmp_path):
    class BufferedLater(WithState):
        def __iter__(self):
            samples = super().__iter__()
            while buffer := list(itertools.islice(samples, 7 if self.position >= 30 else 1)):
                yield from reversed(buffer)

    assert_resumes_exactly(tmp_path, lambda: {"data": expt.Splits(BufferedLater(44)), "max_steps": 7}, (5,))


def test_a_loaded_state_does_not_cut_every_later_pass_short(tmp_path):
    class Sticky(IterableDataset):
        start = position = 0

        def __iter__(self):
            for self.position in range(self.start + 1, 31):  # noqa: B020
                yield blobs(30)[self.position - 1]

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.start = state["position"]

    assert_resumes_exactly(tmp_path, lambda: {"data": expt.Splits(Sticky()), "max_steps": 7}, (2,))


class Noise(torch.utils.data.IterableDataset):
    """Draws as it starts and for each sample, and ends within a step."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shift = torch.rand(())
        return ((torch.randn(5) + shift, number % 4) for number in range(13))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_draws_resumes_exactly(tmp_path, workers):
    def settings():
        return {"data": expt.Splits(Noise(), blobs(8)), "max_steps": 9}

    assert_resumes_exactly(tmp_path, settings, (2, 5, 7), {"workers": workers})
