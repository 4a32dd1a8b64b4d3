"""Samplers, drop_last and named sets."""

import functools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import expt
from expt.data import order
from expt.datasets.labels import balanced_sampler
from tests.harness import result as record
from tests.small import Interrupts, assert_resumes_exactly, blobs, fit, mlp, splits


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, *torch.rand(4)]), 0


def batches_of(folder, epochs=2, drop_last=False, **given):
    seen = []

    def task(model, batch):
        seen.append(batch[0])
        return expt.Output(model(batch[0]).tanh().sum(), len(batch[0]))

    data = expt.Splits(Numbered(), **given)
    fit(folder, data=data, task=task, ckpt=expt.Checkpoints("val/loss"), epochs=epochs, drop_last=drop_last)
    return seen


def indices(batches):
    return [batch[:, 0].long().tolist() for batch in batches]


def test_drop_last_leaves_out_other_samples_each_epoch(tmp_path):
    batches = indices(batches_of(tmp_path, drop_last=True))
    assert list(map(len, batches)) == [8] * 4
    assert set(batches[0] + batches[1]) != set(batches[2] + batches[3])
    with pytest.raises(expt.ConfigError, match="7 training samples make no batch of 8"):
        fit(tmp_path / "few", data=splits(7), drop_last=True)


def test_a_sampler_gives_what_it_would_give_torchs_loader(tmp_path):
    def sampler():
        return RandomSampler(range(21), num_samples=12, generator=torch.Generator().manual_seed(5))

    loader = torch.utils.data.DataLoader(range(21), 8, sampler=sampler())
    assert indices(batches_of(tmp_path, sampler=sampler())) == [batch.tolist() for _ in range(2) for batch in loader]


def test_a_batch_sampler_makes_the_batches(tmp_path):
    assert (
        indices(batches_of(tmp_path, batch_sampler=[[3], np.arange(12), torch.tensor([4, 2])]))
        == [[3], [*range(12)], [4, 2]] * 2
    )


def test_a_sample_that_is_drawn_twice_is_augmented_twice(tmp_path):
    [batch] = batches_of(tmp_path, epochs=1, sampler=[2, 2, 2])
    assert len(batch.unique(dim=0)) == 3


def test_set_epoch_is_called(tmp_path):
    alone = functools.partial(DistributedSampler, num_replicas=1, rank=0)
    (expected := alone(range(21))).set_epoch(1)
    assert sum(indices(batches_of(tmp_path, sampler=alone))[3:], []) == list(expected)  # noqa: RUF017


class Buckets:
    """Has a generator of its own, and another number of batches each epoch."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def __iter__(self):
        return (self.random.sample(range(40), self.random.randint(2, 9)) for _ in range(self.random.randint(2, 5)))


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"sampler": WeightedRandomSampler(range(1, 41), 30)},
        lambda: {"sampler": RandomSampler(range(40), generator=torch.Generator().manual_seed(1))},
        lambda: {"batch_sampler": BatchSampler(RandomSampler(range(40)), 12, drop_last=False)},
        lambda: {"batch_sampler": Buckets()},
    ],
)
def test_samplers_resume_exactly(tmp_path, given):
    workers = {"workers": 2} if isinstance(given().get("batch_sampler"), Buckets) else {}
    assert_resumes_exactly(
        tmp_path, lambda: {"data": splits(**given()), "max_steps": 11, "eval_every_steps": 6}, (6, 9), workers
    )


def test_an_unseeded_sampler_is_said_to_resume_inexactly(tmp_path, caplog):
    with pytest.raises(expt.Interrupted):
        fit(tmp_path, data=splits(batch_sampler=Buckets(None)), max_steps=4, callbacks={"stop": Interrupts((2,))})
    fit(tmp_path, data=splits(batch_sampler=Buckets(None)), max_steps=4, callbacks={"stop": Interrupts(())})
    assert "The sampler gives another order than before" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sampler": iter(range(9))}, "iterated again for each epoch"),
        ({"sampler": [1], "batch_sampler": [[1]]}, "not both"),
        ({"batch_sampler": range(9)}, "must give lists"),
        ({"sampler": type("Endless", (), {"__iter__": lambda _: iter(int, 1)})()}, "does not end"),
        ({"val": {"../up": blobs(4)}}, "needs a name of letters"),
    ],
)
def test_mistakes(tmp_path, given, message):
    with pytest.raises(expt.ConfigError, match=message):
        fit(tmp_path, data=splits(**given))


def test_balanced_weights_give_each_class_the_same_mass():
    assert balanced_sampler(np.array([[0], [0], [0], [5]])).weights.tolist() == pytest.approx([1 / 3] * 3 + [1])
    clouds = [np.array([0, 0, 0]), np.array([0, 1]), np.array([], np.int64)]
    assert balanced_sampler(clouds).weights.tolist() == pytest.approx([0.75, 1.25, 0])


def test_a_folder_is_sampled_by_class(tmp_path):
    for name, count in {"many": 90, "few": 10}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            np.save(tmp_path / name / f"{number}.npy", np.random.rand(8, 3))
    data = expt.data.CloudFolder(str(tmp_path), 8, val_fraction=0, test_fraction=0, balanced=True)
    torch.manual_seed(0)
    drawn = Counter(data.datasets["train"][index]["y"] for index in data.sampler)
    assert (drawn.total(), 35 < drawn[0] < 65) == (100, True)


def named():
    noisy = torch.utils.data.TensorDataset(
        torch.randn(9, 5, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 4
    )
    return splits(val={"noisy": noisy, "clean": blobs(21, 1)}, test={"far": blobs(18, 2)})


def test_named_sets_are_each_scored_and_the_first_is_monitored(tmp_path, capsys):
    plain = fit(tmp_path / "plain", epochs=1, ema=0.5).metrics
    result = fit(tmp_path / "named", data=named(), epochs=1, ema=0.5)
    for ours, theirs in {"val/clean": "val", "val_ema/clean": "val_ema", "test/far": "test"}.items():
        assert result.metrics[f"{ours}/loss"] == plain[f"{theirs}/loss"]
    assert result.monitor == record(result.folder)["monitor"]["name"] == "val/noisy/acc"
    assert "test/far/acc" in capsys.readouterr().out
    scored = expt.evaluate(result.folder, model=mlp(), data=named())
    assert scored.metrics == {name: value for name, value in result.metrics.items() if "_ema" not in name}
    assert (scored.folder / "val-clean-predictions.csv").exists()
    assert list(expt.evaluate(result.folder, model=mlp(), data=named(), split="val/clean").splits) == ["val/clean"]


def test_the_monitor_names_a_set(tmp_path):
    assert (
        fit(tmp_path / "a", data=named(), max_steps=1, ckpt=expt.Checkpoints("val/clean/loss")).monitor
        == "val/clean/loss"
    )
    with pytest.raises(expt.ConfigError, match=r"Did you mean ckpt\.monitor=val/clean/acc\?"):
        fit(tmp_path / "b", data=named(), ckpt=expt.Checkpoints("val/claen/acc"))


def test_workers_do_not_draw_an_epoch_before_a_callback_has_reweighted_it(tmp_path):
    class Mines:
        def on_evaluation(self, run, metrics):
            run.data.sampler.weights = torch.rand(40, generator=torch.Generator().manual_seed(run.step)) ** 9

    def scores(workers):
        data = splits(sampler=WeightedRandomSampler([1] * 40, 16))
        return fit(tmp_path / str(workers), data=data, workers=workers, callbacks={"mines": Mines()}).metrics

    assert scores(1) == scores(0)


def test_a_batch_sampler_may_reuse_its_list(tmp_path):
    class Reusing:
        def __iter__(self):
            batch = []
            for start in (0, 2):
                batch[:] = start, start + 1
                yield batch

    assert indices(batches_of(tmp_path, epochs=1, batch_sampler=Reusing())) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("size", [1, 2, 1000, 4097, 70_000])
def test_a_computed_order_has_each_index_once_and_no_trend(size):
    whole = order.Scrambled(size, 1)[:].astype(int)
    assert sorted(whole) == list(range(size))
    assert order.Scrambled(size, 1)[size // 2 : size // 2 + 9].tolist() == whole[size // 2 :][:9].tolist()
    for other in (np.arange(size), np.roll(whole, 1), order.Scrambled(size, 2)[:]) if size > 2 else ():
        assert abs(np.corrcoef(whole, other)[0, 1]) < 4 / size**0.5


class Windows(torch.utils.data.Dataset):
    def __init__(self):
        self.highest = 0

    def __len__(self):
        return 9 * 10**9

    def __getitem__(self, index):
        self.highest = max(self.highest, index)
        return torch.tensor([index % each / each for each in (2, 3, 5, 7, 11)]), index % 4


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"sampler": functools.partial(RandomSampler, replacement=True)},
        {"sampler": functools.partial(RandomSampler, num_samples=20)},
        {"batch_sampler": lambda train: BatchSampler(RandomSampler(train), 8, drop_last=True)},
    ],
)
def test_nine_billion_samples_train_and_resume_at_once(tmp_path, given, monkeypatch):
    monkeypatch.setattr(order, "_FIRST_BATCHES", 2)
    train, settings = Windows(), {"max_steps": 6, "eval_every_steps": 3}
    assert_resumes_exactly(tmp_path, lambda: {"data": expt.Splits(train, blobs(8), **given), **settings}, (4,))
    assert train.highest > 2**32


class Globally:
    """Draws from a global generator as it goes."""

    def __len__(self):
        return 17

    def __iter__(self):
        return (random.randrange(21) for _ in range(17))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_long_sampler_gives_piece_by_piece_what_it_would_give_at_once(tmp_path, monkeypatch, drop_last):
    whole = torch.cat(batches_of(tmp_path / "whole", drop_last=drop_last, sampler=Globally()))
    for name in ("_MOST_HELD", "_PIECE", "_FIRST_BATCHES"):
        monkeypatch.setattr(order, name, 1)
    assert torch.equal(torch.cat(batches_of(tmp_path / "pieces", drop_last=drop_last, sampler=Globally())), whole)
