"""Files as people save them load, and no file runs code."""

import argparse
import collections
import datetime
import enum
import functools
import json
import pathlib
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

import expt
from expt.ckpt.files import read_file
from tests.ckpt.pretrained.nets import assert_same, net, refusal

SAVES = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
    "protocol 5": functools.partial(torch.save, pickle_protocol=5),
}


@pytest.fixture
def stranger(monkeypatch):
    """A module that exists while a file is saved, and whose classes count what is made of them."""
    module = types.ModuleType("stranger")
    module.made = []

    class Options(dict):
        def __setstate__(self, state):
            module.made.append(state)

    class Slotted:
        __slots__ = ("size",)

    def mark(path):
        module.made.append(path)

    module.Mode = enum.Enum("Mode", "FAST", module="stranger")
    for each in (Options, Slotted, mark):
        each.__module__, each.__qualname__ = "stranger", each.__name__
        setattr(module, each.__name__, each)
    monkeypatch.setitem(sys.modules, "stranger", module)
    return module


@pytest.mark.parametrize("save", SAVES)
def test_ordinary_company_of_tensors(tmp_path, save, stranger):
    options, slotted = stranger.Options(depth=3), stranger.Slotted()
    options.note, slotted.size = "x", 1
    content = {
        "model": net(1).state_dict(),
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("out"), device=torch.device("cpu"), sizes={1, 2}),
        "cfg": OmegaConf.create({"a": [1, {"b": "${oc.env:HOME}"}], "c": "???"}),
        "epoch": np.int64(7),
        "best_acc": np.float32(0.5),
        "metrics": {"loss": torch.tensor(0.25), "miou": np.float64(0.75)},
        "history": [np.arange(6.0).reshape(2, 3).T, np.array(["a"]), collections.deque([1]), np.random.get_state()],
        "others": [options, slotted, stranger.Mode.FAST, datetime.datetime.now(), functools.partial(stranger.mark, 1)],
    }
    SAVES[save](content, tmp_path / "a.pth.tar")
    report = expt.load_weights(model := net(), tmp_path / "a.pth.tar", strict=True)
    assert_same(model, net(1))
    assert (report.epoch, report.metrics) == (7, {"best_acc": 0.5, "loss": 0.25, "miou": 0.75})
    assert stranger.made == []
    read = read_file(tmp_path / "a.pth.tar")
    assert read["cfg"] == {"a": [1, {"b": "${oc.env:HOME}"}], "c": "???"}
    assert (read["args"]["lr"], read["others"][0]) == (0.1, {"depth": 3})
    assert read["history"][0].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("save", SAVES)
def test_a_whole_pickled_model(tmp_path, save):
    source = net(1)
    source.register_buffer("scratch", torch.ones(1), persistent=False)
    SAVES[save](source, tmp_path / "a.pt")
    expt.load_weights(model := net(), tmp_path / "a.pt", strict=True)
    assert_same(model, source)


def test_views_and_dtypes_survive_beside_objects(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    noted = base.clone()
    noted.note = argparse.Namespace()
    tensors = {"view": base[1:, ::2].T, "bf16": base.bfloat16(), "u16": base.to(torch.uint16), "noted": noted}
    tensors |= {"empty": base[:0], "parameter": torch.nn.Parameter(base)}
    torch.save({"model": tensors, "args": argparse.Namespace()}, tmp_path / "a.pt")
    assert_same(read_file(tmp_path / "a.pt")["model"], tensors)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("call", ["function", "method"])
def test_a_file_that_would_call_something_is_refused(tmp_path, save, call, stranger):
    marker = tmp_path / "marker"

    class Calls:
        def __reduce__(self):
            return (stranger.mark, (str(marker),)) if call == "function" else (marker.touch, ())

    SAVES[save]({"model": net(1).state_dict(), "extra": Calls()}, tmp_path / "a.pt")
    assert "runs no code" in refusal(net(), tmp_path / "a.pt")
    assert not marker.exists()
    assert stranger.made == []


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_code(tmp_path):
    if hasattr(torch.jit, "script"):
        torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "a.pt")
    else:  # newer releases of torch cannot write it, but such files are still about
        torch.save({}, tmp_path / "a.pt")
        with zipfile.ZipFile(tmp_path / "a.pt", "a") as archive:
            archive.writestr("a/constants.pkl", b"")
    assert "TorchScript" in refusal(torch.nn.Linear(2, 2), tmp_path / "a.pt")


def test_safetensors_under_any_name_in_a_folder_or_in_shards(tmp_path):
    state = net(1).state_dict()
    shards = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(state)}
    for name in ("whole", "sharded"):
        (tmp_path / name).mkdir()
    for path in ("weights.bin", "whole/model.safetensors"):
        safetensors.torch.save_file(state, tmp_path / path, {"epoch": "3"})
    for name in set(shards.values()):
        safetensors.torch.save_file({k: v for k, v in state.items() if shards[k] == name}, tmp_path / "sharded" / name)
    (tmp_path / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for path, epoch in {"weights.bin": 3, "whole": 3, "sharded": None}.items():
        report = expt.load_weights(model := net(), tmp_path / path, strict=True)
        assert report.epoch == epoch
        assert_same(model, state)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "neither a torch nor a safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "does not exist"),
    ],
)
def test_what_is_no_weights_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.pt").write_bytes(content)
    assert message in refusal(net(), tmp_path / "a.pt")


@pytest.mark.parametrize("content", [[1, 2], {"epoch": 3}, torch.ones(3)])
def test_a_file_without_named_tensors(tmp_path, content):
    torch.save(content, tmp_path / "a.pt")
    assert "no named tensors" in refusal(net(), tmp_path / "a.pt")


@pytest.mark.parametrize("save", [*SAVES, "safetensors"])
def test_a_file_cut_off_anywhere_is_named(tmp_path, save):
    path, state = tmp_path / "a.pt", net(1).state_dict()
    if save == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        SAVES[save]({"model": state, "args": argparse.Namespace()}, path)
    whole, model = path.read_bytes(), net()
    for length in random.Random(0).sample(range(len(whole)), 30):
        path.write_bytes(whole[:length])
        assert str(path) in refusal(model, path)


def test_a_changed_bit_in_a_tensor_is_found(tmp_path):
    torch.save(state := net(1).state_dict(), path := tmp_path / "a.pt")
    content = bytearray(path.read_bytes())
    content[content.index(state["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert "damaged" in refusal(net(), path)
