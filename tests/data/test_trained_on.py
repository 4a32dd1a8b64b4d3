"""No score is given on samples that the weights were trained on, and ordinary data raises no alarm."""

import copy
import itertools
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, SubsetRandomSampler, TensorDataset, random_split

import expt
from expt.data.trained_on import HeldOut
from tests.harness import checkpoint, result
from tests.small import Interrupts, blobs, fit, mlp


def check(train, val):
    data = expt.Splits(train, val)
    HeldOut(data, {"val": val}, None).apart_from_train("")


def drawn(size, high, seed, width=8):
    x = torch.randint(high, (size, width), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x.float(), x.sum(dim=1) % 2)


def listed(dataset, rows):
    return [{"x": dataset[row][0].double().numpy(), "y": 0, "id": place} for place, row in enumerate(rows)]


def sentences(numbers):
    return [(f"The sentence with the number {number}.", number % 2) for number in numbers]


def table(rows=None):
    import datasets

    return datasets.Dataset.from_dict({"a": [row % 7 for row in range(50)], "label": [0] * 50}).select(rows)


def texts(numbers):
    import datasets

    return datasets.Dataset.from_list([{"text": text, "label": label} for text, label in sentences(numbers)])


class Augmented(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][0] + torch.randn(5), 0


class Chosen(Augmented):
    def __init__(self, x, indices):
        self.x, self.inner, self.indices = x, indices, np.array(indices)


class Generated:
    """It holds no samples. Without a seed, each is drawn anew."""

    def __init__(self, size, seed=None):
        self.size, self.seed, self.calls, self.noise = size, seed, [0], np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.calls[0] += 1
        generator = self.noise if self.seed is None else np.random.default_rng([self.seed, index])
        return generator.normal(size=5).astype("f4"), index % 4


BITS = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)))
WINDOWS = torch.randn(9).repeat(2)[:5].expand(9 * 10**9, 5)
LEAKS = {
    "overlapping subsets": (lambda: (Subset(a := blobs(99), range(80)), Subset(a, range(79, 99))), "1 of the 20 "),
    "subsets of equal tables": (
        lambda: (Subset(TensorDataset(BITS), range(9)), Subset(TensorDataset(BITS), [8])),
        "1 ",
    ),
    "a part of train": (lambda: (a := Generated(50), Subset(a, [3, 4])), "2 of the 2 "),
    "through a wrapper": (lambda: (Augmented(blobs(40)), ConcatDataset([blobs(9, 1), blobs(40)])), "sample 9"),
    "own indices": (lambda: (Chosen(BITS, range(40)), Chosen(BITS, range(38, 64))), "2 of the 26 "),
    "another form": (lambda: (blobs(99), listed(blobs(99), range(70, 80)) + listed(blobs(9, 1), range(9))), "10 of"),
    "oversampled": (lambda: (ConcatDataset([blobs(40)] * 2), listed(blobs(40), range(9))), "9 of the 9 "),
    "tokens": (lambda: (drawn(500, 50, 0), drawn(100, 50, 0)), "100 of the 100 "),
    "text": (lambda: (sentences(range(99)), sentences(range(90, 120))), "9 of the 30 "),
    "the same seed": (lambda: (Generated(9 * 10**9, 1), Generated(50, 1)), "8 of the 50 "),
    "a hub's table": (lambda: (table([5, 1, 9]), table([9, 2])), "1 of the 2 "),
    "a hub's texts": (lambda: (texts(range(99)), texts(range(90, 120))), "9 of the 30 "),
    "billions": (lambda: (Subset(a := TensorDataset(WINDOWS), range(10**9)), Subset(a, range(10**8))), "At least"),
}
ORDINARY = {
    "one object": lambda: (a := blobs(9), a),
    "random_split": lambda: random_split(blobs(99), [80, 19]),
    "a truth table": lambda: (TensorDataset(BITS), TensorDataset(BITS.clone())),
    "one-hot": lambda: (TensorDataset(torch.eye(200)), TensorDataset(torch.eye(200))),
    "repeats by chance": lambda: (drawn(20_000, 2, 0, 16), drawn(999, 2, 1, 16)),
    "common phrases": lambda: [sentences(np.random.default_rng(n).zipf(1.3, n).tolist()) for n in (2000, 500)],
    "a constant": lambda: ([(torch.full((5,), 0.3), 0)] * 3, [(torch.full((5,), 0.3), 0)] * 2),
    "one graph": lambda: ([(blobs(9).tensors[0], 0)], [(blobs(9).tensors[0], 1)]),
    "a few duplicates": lambda: (blobs(999), ConcatDataset([blobs(200, 1), listed(blobs(999), range(6))])),
    "drawn anew": lambda: (Generated(50), Generated(50)),
    "other seeds": lambda: (Subset(Generated(50, 1), range(40)), Subset(Generated(50, 2), range(40))),
    "a hub's table": lambda: (table([5, 1, 9]), table([8, 2])),
    "billions": lambda: (Subset(a := TensorDataset(WINDOWS), range(10**9)), Subset(a, range(10**9, 9 * 10**9))),
}


@pytest.mark.parametrize("name", LEAKS)
def test_training_samples_in_a_held_out_split_are_refused(name):
    make, message = LEAKS[name]
    with pytest.raises(expt.DataError, match=rf"(?s){message}.*in the train split.*accept=\[trained_on\]"):
        check(*make())


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_passes(name):
    with expt.accepting.accepting("all"):
        check(*ORDINARY[name]())
        assert expt.accepting.accepted() == ["all"]


def test_a_data_set_is_left_as_it_was():
    train, state = Generated(50), torch.get_rng_state()
    check(train, Generated(9))
    assert (train.calls, train.noise.random()) == ([0], np.random.default_rng(0).random())
    assert torch.get_rng_state().equal(state)


class OnDemand:
    """Reads and augments a file when it is asked, and knows its files in one of several ways."""

    def __init__(self, folder, way):
        self.folder, paths = folder, sorted(folder.iterdir())
        self.size = len(paths)
        self.listed = {
            "paths": paths,
            "pairs": [(str(path), 0) for path in paths],
            "names": [path.name for path in paths],
            "stems": [path.stem for path in paths],
            "numbers": None,
        }[way]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.load(self.folder / f"{index:03}.npy") + np.random.rand(), 0


@pytest.mark.parametrize("way", ["paths", "pairs", "names", "stems", "numbers"])
def test_files_that_are_read_on_demand_are_known_by_path_and_by_content(tmp_path, way):
    for split, seeds in {"train": range(30), "val": range(30, 42), "copies": range(36, 24, -1)}.items():
        (tmp_path / split).mkdir()
        for number, seed in enumerate(seeds):
            np.save(tmp_path / split / f"{number:03}.npy", np.random.default_rng(seed).normal(size=5))
    train = OnDemand(tmp_path / "train", way)
    check(train, OnDemand(tmp_path / "val", way))
    with pytest.raises(expt.DataError, match=r"5 of the 12 samples of the val split, such as sample 7, are copies"):
        check(train, OnDemand(tmp_path / "copies", way))
    with pytest.raises(expt.DataError, match="1 of the 1 samples"):
        check(train, Subset(OnDemand(tmp_path / "train", way), [20]))


def test_pieces_of_one_file_may_be_in_several_splits(tmp_path):
    tiles = [shutil.copy(__file__, tmp_path / f"{number}.tile") for number in range(3)]
    with expt.accepting.accepting("all"):
        check(*([(tile, start, 0) for tile in tiles for start in starts] for starts in (range(9), [9])))
        assert expt.accepting.accepted() == ["all"]


def split_by(seed):
    return expt.Splits(*random_split(blobs(60), [40, 20], torch.Generator().manual_seed(seed)), num_classes=4)


def test_a_sampler_says_what_is_trained_on(tmp_path):
    def data(last):
        return expt.Splits(whole := blobs(40), Subset(whole, range(30, 40)), sampler=SubsetRandomSampler(range(last)))

    assert fit(tmp_path / "a", data=data(30)).step == 8
    with pytest.raises(expt.DataError, match="2 of the 10 samples of the val split, such as sample 0"):
        fit(tmp_path / "b", data=data(32))


def test_weights_bring_along_what_they_and_their_own_first_weights_were_trained_on(tmp_path):
    def starting(run):
        return expt.Checkpoints(init=expt.InitialWeights(str(tmp_path / run)))

    first = result(fit(tmp_path / "first", data=split_by(0)).folder)["id"]
    fit(tmp_path / "same", data=split_by(0), ckpt=starting("first"))
    assert len(checkpoint(tmp_path / "same")["trained_on"]) == 1
    other = {"data": expt.Splits(blobs(40, 5), blobs(9, 6), num_classes=4), "ckpt": starting("first")}
    with pytest.raises(expt.Interrupted):
        fit(tmp_path / "middle", **other, callbacks={"stop": Interrupts((3,))})
    fit(tmp_path / "middle", **other, callbacks={"stop": Interrupts(())})
    continuing = expt.Checkpoints(resume=str(tmp_path / "first"))
    for name, ckpt in {"init": starting("first"), "chain": starting("middle"), "resume": continuing}.items():
        with pytest.raises(expt.DataError, match=f"of the 20 samples of the val split.* in the run {first}"):
            fit(tmp_path / name, data=split_by(1), ckpt=ckpt, epochs=3)
    with pytest.raises(expt.DataError, match=f"the weights were trained on, in the run {first}"):
        expt.evaluate(tmp_path / "middle", model=mlp(), data=split_by(1))
    with pytest.raises(expt.DataError, match=f"the weights were trained on, in the run {first}"):
        expt.probe(tmp_path / "middle", model=mlp(), data=split_by(1))
    scores = expt.evaluate(tmp_path / "middle", model=mlp(), data=split_by(1), accept="trained_on")
    assert (scores.facts["accepted"], "trained_on" in str(scores)) == (["trained_on"], True)
    accepted = fit(tmp_path / "init", data=split_by(1), ckpt=starting("first"), accept="trained_on")
    assert result(accepted.folder)["accepted"] == ["trained_on"]
    assert expt.evaluate(accepted.folder, model=mlp(), data=split_by(1), accept="all").metrics == accepted.metrics


def test_a_model_that_is_used_again_in_a_script_keeps_its_history_while_it_keeps_its_weights(tmp_path):
    fresh = copy.deepcopy((model := mlp()).state_dict())
    fit(tmp_path / "0", model, split_by(0))
    expt.load_weights(loaded := mlp(), tmp_path / "0", verbose=False)
    for trained in (model, loaded, expt.load_model(tmp_path / "0", model=mlp())):
        with pytest.raises(expt.DataError, match="the first weights were trained on"):
            fit(tmp_path / "1", trained, split_by(1))
    model.load_state_dict(fresh)
    assert fit(tmp_path / "1", model, split_by(1)).step == 10
