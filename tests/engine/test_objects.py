"""An Engine knows its objects by their code and structure."""

import argparse
import dataclasses
import functools
import inspect
import json
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import expt
from expt.engine.objects import definition_hash
from tests.small import fit, splits

OPTIONS = argparse.Namespace(gain=1.0, folder="first")


class Gained(nn.Linear):
    def forward(self, x):
        return super().forward(x) * OPTIONS.gain


class Distil(expt.tasks.Classification):
    def __init__(self, teacher):
        super().__init__()
        self._teacher = teacher.eval()


def layer(value=None):
    made = Gained(splits().datasets["train"][0][0].numel(), 4)
    for each in made.parameters() if value is not None else ():
        nn.init.constant_(each, value)
    return made


def seeded(seed, make):
    torch.manual_seed(seed)
    return make()


CHANGES = {
    "activation": ("the model", lambda new: {"model": nn.Sequential(layer(), nn.Tanh() if new else nn.ReLU())}),
    "argument": ("the model", lambda new: {"model": nn.Sequential(layer(), nn.Dropout(0.1 + new / 10))}),
    "frozen": (
        "the frozen weights",
        lambda new: {"model": nn.Sequential(layer(new).requires_grad_(False), nn.Linear(4, 4))},
    ),
    "teacher": ("the frozen weights", lambda new: {"task": Distil(layer(new))}),
    "loaded": ("the first weights", lambda new: {"model": seeded(0, lambda: layer(new))}),
    "seed": ("the seed of torch", lambda new: {"model": seeded(new, layer)}),
}


@pytest.mark.parametrize(("name", "objects"), CHANGES.values(), ids=CHANGES)
def test_other_objects_train_again_and_the_same_ones_do_not(tmp_path, caplog, name, objects):
    for _ in range(2):
        fit(tmp_path, **objects(0))
    assert not (tmp_path / "previous").exists()
    fit(tmp_path, **objects(1))
    assert name in caplog.text.partition("Inputs have changed")[2].partition("Training again")[0]
    assert (tmp_path / "previous/1").exists()


@pytest.mark.parametrize("module", [__name__, "torch"], ids=["editable", "installed"])
def test_an_object_that_keeps_its_arguments_in_a_config_is_known_by_them(module):
    class Scheduler:
        def __init__(self, steps=10, **bookkeeping):
            self._internal = {"steps": steps} | bookkeeping

    Scheduler.__module__, Scheduler.__init__.__signature__ = module, inspect.signature(lambda self, steps=10: None)
    first = definition_hash(Scheduler(_use_default_values=["a", "b"]))
    assert definition_hash(Scheduler(_use_default_values=["b", "a"])) == first
    assert definition_hash(Scheduler(20, _use_default_values=["a", "b"])) != first


@pytest.mark.parametrize(("name", "counts"), [("SESSION_ID", False), ("dataset_id", True)])
def test_an_id_that_is_drawn_for_each_session_does_not_count(name, counts):
    first, second = layer(0), layer(0)
    for model in (first, second):
        setattr(model, name, uuid.uuid4().hex)
    assert (definition_hash(first) != definition_hash(second)) == counts


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Holder:
    def __init__(self, **attributes):
        self.__dict__ = attributes


class Tuned:
    def __init__(self, options):
        self.options = options

    def __call__(self):
        return self.options.gain


def decorated(gain):
    return functools.wraps(seeded)(lambda: seeded(gain, list))


def patched(gain):
    (module := nn.ReLU()).forward = lambda x: x * gain
    return module


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        decorated,
        patched,
        slice,
        lambda n: re.compile("a" * n),
        lambda n: Holder(max_time=10 * n, begin=time.monotonic() // 1 + 1 / 3, made=time.time()),
        lambda n: Holder(beta_start=n * 1e-5),
        lambda n: Tuned(argparse.Namespace(gain=n, workers=time.time_ns())),
        lambda n: Tuned(OmegaConf.create({"gain": n, "workers": time.time_ns()})),
        lambda n: functools.reduce(lambda inner, _: [inner], range(3000), n),
    ],
)
def test_a_digest_follows_the_settings_and_nothing_else(make):
    assert definition_hash(make(1)) == definition_hash(make(1)) != definition_hash(make(2))


class OnDemand(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root, self.rows = root, splits().datasets["train"]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][0], int(Path(self.root, "label.txt").read_text())


@pytest.mark.parametrize("kind", [str, Path])
def test_a_path_in_an_object_counts_by_its_files(tmp_path, kind):
    for name, label in (("first", "0"), ("copy", "0"), ("other", "1")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "label.txt").write_text(label)
        data = expt.Splits(OnDemand(kind(tmp_path / name)), splits().datasets["val"], num_classes=4)
        fit(tmp_path / "run", data=data)
        assert (tmp_path / "run/previous").exists() == (name == "other")


def test_only_the_options_that_the_code_names_count(tmp_path, monkeypatch):
    fit(tmp_path, model=layer())
    monkeypatch.setattr(OPTIONS, "folder", "second")
    fit(tmp_path, model=layer())
    assert not (tmp_path / "previous").exists()
    monkeypatch.setattr(OPTIONS, "gain", 2.0)
    fit(tmp_path, model=layer())
    assert (tmp_path / "previous").exists()


def test_other_data_in_memory_trains_again(tmp_path):
    fit(tmp_path)
    (data := splits()).datasets["train"][3][0].zero_()
    fit(tmp_path, data=data)
    assert (tmp_path / "previous").exists()


def test_a_second_fit_of_the_objects_that_the_first_has_trained_is_the_same_run(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(layer().in_features, 4)
    assert fit(tmp_path, model=model) == fit(tmp_path, model=model)
    assert not (tmp_path / "previous").exists()


SCRIPT = """
import expt, numpy as np, torch
rows = torch.utils.data.TensorDataset(*(torch.from_numpy(np.load(name)) for name in ("x.npy", "y.npy")))
data = expt.Splits(*torch.utils.data.random_split(rows, [12, 4]), num_classes=2)
expt.Engine(torch.nn.Linear(2, 2), data, epochs=1, folder="run").fit()
"""


@pytest.mark.slow
def test_the_files_that_a_script_reads_before_fit_are_in_the_manifest(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((16, 2), np.float32))
    np.save(tmp_path / "y.npy", np.arange(16) % 2)
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
    folders = json.loads((tmp_path / "run/inputs.json").read_text())["folders"]
    assert {path: sorted(each["files"]) for path, each in folders.items() if each["files"]} == {".": ["x.npy", "y.npy"]}
