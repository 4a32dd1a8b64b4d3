import copy

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import expt
from expt import transforms as t
from expt.data import pack_clouds
from expt.data.batches import stack_samples
from expt.data.loader import Fetcher
from expt.data.order import Batching, Share
from tests import small


def cloud(number, size=None):
    """Its labels are its number, and `x` numbers all clouds' points."""
    rows = np.arange(size or 20 + number) + 100 * number
    pos = np.stack([rows, -rows, rows % 7], axis=1).astype(np.float32)
    return {"pos": pos, "x": torch.from_numpy(rows[:, None]), "y": rows // 100, "name": str(number)}


def fetched(order, steps, micro_batch=None, collate=pack_clouds, clouds=None):
    clouds = clouds or [cloud(number) for number in range(9)]
    fetcher = Fetcher("train", "train", clouds, expt.Transforms(train=steps), collate, 0)
    return fetcher[Share.of(order, Batching(len(order), micro_batch))]


def test_every_field_follows_and_the_points_are_shuffled_together():
    np.random.seed(0)
    first, second = (
        each | {"inverse": np.array([3, 3, 0]), "original_y": each["y"][:3]} for each in map(cloud, (1, 2))
    )
    before = copy.deepcopy([first, second])
    out = t.Mix3D(1)(first, lambda: second)
    np.testing.assert_equal([first["pos"], second["pos"]], [each["pos"] for each in before])
    rows = out["x"][:, 0].numpy()
    assert sorted(rows) == [*range(100, 121), *range(200, 222)]
    assert np.array_equal(out["pos"][:, 0], rows)
    assert np.array_equal(out["y"], rows // 100)
    assert set(out["y"][:10]) == {1, 2}
    assert rows[out["inverse"]].tolist() == [103, 103, 100, 203, 203, 200]
    assert (out["original_y"].tolist(), out["name"]) == ([1, 1, 1, 2, 2, 2], "1")
    assert np.mean([t.Mix3D(0.3)(first, lambda: second) is not first for _ in range(500)]) == pytest.approx(
        0.3, abs=0.06
    )


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
def test_the_partner_is_the_next_of_the_global_batch_however_that_is_split(micro_batch):
    order, steps = [4, 0, 7, 2, 5], {"jitter": t.Jitter(), "mix": t.Mix3D(1)}
    [whole], parts = fetched(order, steps), fetched(order, steps, micro_batch)
    labels = [set(each.tolist()) for each in whole["y"].tensor_split(whole["offsets"][:-1])]
    assert labels == [{4, 0}, {0, 7}, {7, 2}, {2, 5}, {5, 4}]
    assert torch.equal(torch.cat([part["pos"] for part in parts]), whole["pos"])
    assert fetched([4], steps)[0]["y"].tolist() == [4] * 24


def test_earlier_steps_move_each_cloud_by_itself_and_later_ones_the_mix():
    steps = {"shift": t.Translate(1), "mix": t.Mix3D(1), "thin": t.RandomSubsample(30)}
    [batch] = fetched([1, 2], steps, collate=stack_samples)
    assert batch["pos"].shape == (2, 30, 3)
    shifts = (batch["pos"][..., 0] - batch["x"][..., 0])[0]
    first, second = (shifts[batch["y"][0] == label] for label in (1, 2))
    assert max(first.std(), second.std()) < 1e-4 < 1e-2 < (first[0] - second[0]).abs()


@pytest.mark.parametrize(
    ("clouds", "step", "cause"),
    [
        ([cloud(0) | {"y": 3}] * 2, t.Mix3D(0), "a label for each point"),
        ([(np.ones((4, 3)), 1)] * 2, t.Mix3D(), "a label for each point"),
        ([cloud(0), cloud(1) | {"normal": np.ones((21, 3))}], t.Mix3D(1), "only one of two has 'normal'"),
        (None, t.Sometimes(t.Mix3D(), 1), "p of its own"),
    ],
)
def test_what_cannot_be_mixed_is_explained(clouds, step, cause):
    with pytest.raises((expt.DataError, expt.ConfigError), match=cause):
        fetched([0, 1], {"mix": step}, clouds=clouds)


def test_a_step_that_would_never_mix_is_refused(tmp_path):
    for pipeline in ("val", "test", "vote", "batch"):
        with pytest.raises(expt.ConfigError, match=r"Move it to data\.transforms\.train"):
            expt.Transforms(**{pipeline: {"mix": t.Mix3D()}})
    with pytest.raises(expt.ConfigError, match=r"Remove data\.transforms\.train\.b"):
        expt.Transforms(train={"a": t.Mix3D(), "b": t.Mix3D()})
    transforms = expt.Transforms(train={"mix": t.Mix3D()})
    with pytest.raises(expt.ConfigError, match=r"Raise engine\.batch_size"):
        small.fit(tmp_path / "one", transforms=transforms, batch_size=1)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(small.blobs(8))

    with pytest.raises(expt.ConfigError, match="which a stream lacks"):
        small.fit(tmp_path / "stream", data=expt.Splits(Stream()), transforms=transforms, epochs=None, max_steps=1)
