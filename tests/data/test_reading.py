"""Reading a micro-batch at once, and seeding only what is used, give what reading one by one gives."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

import expt
from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.data import loader
from expt.data.batches import stack_samples, tensors_in
from expt.data.loader import Fetcher
from expt.data.order import Share

X, Y = torch.arange(600.0).reshape(200, 3), torch.arange(200)
PAIRS = TensorDataset(X, Y)
GROUPS = [list(range(start, 200, 5)) for start in range(5)]


def fetched(dataset, groups=GROUPS, split="train", collate=stack_samples, one_by_one=False, **steps):
    """The micro-batches, as one process reads them one after another."""
    fetcher = Fetcher(split, split, dataset, expt.Transforms(**steps), collate, 7, one_by_one=one_by_one)
    return [fetcher[Share(group, [group], [0], epoch=1)][0] for group in groups]


def expected(dataset, split="train", collate=stack_samples, **steps):
    transforms, kind = expt.Transforms(**steps), Draw.TRAIN_SAMPLE if split == "train" else Draw.EVAL_SAMPLE

    def sample(index):
        seed_globals(derive_seed(7, kind, 1, index))
        return transforms.apply(split, dataset[index])

    return [transforms.apply_to_batch(collate(list(map(sample, group))), None) for group in GROUPS]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    assert list(map(type, ours)) == list(map(type, theirs))


def noisy(x):
    return x + torch.rand(()) + random.random()


def mixed(batch, num_classes):
    return [tensor + np.random.rand() + torch.rand(()) for tensor in tensors_in(batch)]


ARRAYS = {
    "tensors": PAIRS,
    "an array": X.numpy()[:, ::-1].copy(),
    "columns": TensorDataset(X.T.contiguous().T, Y > 9),
    "named": StackDataset(x=X.numpy(), y=Y.numpy().astype(np.uint8), both=PAIRS),
    "nested": Subset(Subset(ConcatDataset([Subset(PAIRS, range(50, 9, -1)), PAIRS]), Y + 20), [*range(-1, -201, -1)]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_are_indexed_once_for_the_same_batch(name, monkeypatch):
    monkeypatch.delattr(loader.Fetcher, "_samples")
    assert_same(fetched(ARRAYS[name]), expected(ARRAYS[name]))
    assert_same(fetched(ARRAYS[name], batch={"mix": mixed}), expected(ARRAYS[name], batch={"mix": mixed}))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index], self.tensors[1][index]


class Many:
    calls = 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return PAIRS[index]

    def __getitems__(self, indices):
        self.calls += 1
        return [self[index] for index in indices]


class Overriding(Many):
    __getitem__ = Doubled(X, Y).__getitem__


class Forwarding:
    def __getattr__(self, name):
        return getattr(Many(), name)

    def __getitem__(self, index):
        return noisy(X[index]), Y[index]


class DrawsLate:
    def __getitem__(self, index):
        return torch.tensor([np.random.rand() if index == 13 else 0, random.random() if index % 50 == 4 else 0])


class Peeks:
    def __getitem__(self, index):
        return torch.initial_seed() % 1000 if index == 13 else 0


class Batched(Many):
    def __getitems__(self, indices):
        return X[indices], Y[indices]


OTHERS = {
    "a subclass": Subset(Doubled(X, Y), range(200)),
    "a subclass among arrays": ConcatDataset([Subset(PAIRS, range(70)), Doubled(X, Y)]),
    "many": StackDataset(ConcatDataset([Subset(Many(), range(30, 100)), PAIRS, Many()]), torch.arange(470)),
    "an inherited __getitems__": Overriding(),
    "a forwarded __getitems__": Forwarding(),
    "a __getitems__ that gives a batch": Batched(),
    "rare draws": DrawsLate(),
    "a look at the seed": Peeks(),
    "tensors": PAIRS,
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    "given",
    [{}, {"train": {"noise": lambda x: x}, "batch": {"mix": mixed}}, {"train": {"noise": lambda x: [x, noisy(0)]}}],
)
def test_other_data_gives_what_reading_one_by_one_does(name, given):
    assert_same(fetched(OTHERS[name], **given), expected(OTHERS[name], **given))


@pytest.mark.parametrize("dataset", [PAIRS, Many(), DrawsLate()])
def test_a_collate_function_gets_samples_and_draws_on_from_the_last(dataset):
    def collate(samples):
        return mixed(samples, None)

    assert_same(fetched(dataset, collate=collate), expected(dataset, collate=collate))


def test_getitems_is_called_once_for_a_micro_batch():
    fetched(Subset(many := Many(), range(200)), train={"noise": noisy})
    assert many.calls == len(GROUPS)
    assert_same(fetched(Batched(), collate=list), expected(PAIRS))


class Drawing(Many):
    def __getitem__(self, index):
        return noisy(X[index]), Y[index]


def test_the_draws_of_getitems_follow_from_the_micro_batch_and_in_evaluation_from_each_sample():
    batches = fetched(Drawing())
    assert_same(fetched(Drawing(), GROUPS[3:]), batches[3:])
    assert len(torch.cat([(x - X[y])[:, 0] for x, y in batches]).unique()) > 190
    assert_same(fetched(Drawing(), split="val"), expected(Drawing(), split="val"))
    assert_same(fetched(Drawing(), one_by_one=True), expected(Drawing()))


@pytest.mark.parametrize("dataset", [PAIRS, Many(), ARRAYS["nested"], ConcatDataset([PAIRS])])
def test_an_error_names_its_sample(dataset):
    with pytest.raises(IndexError, match="sample 200 of the train split"):
        fetched(dataset, [[*range(150, 202)]])
