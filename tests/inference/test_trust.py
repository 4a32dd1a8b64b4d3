"""A checkpoint's config is data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import expt
from tests.harness import checkpoint

COMMANDS = {"predict": ["a.npy"], "evaluate": [], "export": ["--out", "a.safetensors"]}
MARKS = "open('imported', 'w').close()\n"


def edited(run, key, value):
    node = stored = checkpoint(run, "best.pt")
    *parents, name = key.split(".")
    for parent in parents:
        node = node[parent]
    node[name] = value
    torch.save(stored, "model.pt")
    return "model.pt"


@pytest.mark.parametrize("command", COMMANDS)
def test_someone_elses_code_needs_the_flag(own_run, home, elsewhere, command):
    shutil.copytree(own_run, "run")
    shutil.copy(home.folder / "activations.py", ".")
    Path("mine.py").write_text((home.folder / "mine.py").read_text() + MARKS)
    np.save("a.npy", np.ones(5))
    message = elsewhere.refuse(command, "run", *COMMANDS[command])
    assert "model._target_: 'mine.Net'" in message
    assert "add --trust" in message
    assert not Path("imported").exists()
    assert "add --trust" in elsewhere.refuse(command, "run", *COMMANDS[command], "--code", "present")
    elsewhere.run(command, "run", *COMMANDS[command], "--trust", "--code", "present")
    assert Path("imported").exists()


def test_an_own_run_needs_no_flag_even_when_moved_but_an_edited_one_does(own_run, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    shutil.copy(own_run / "checkpoints" / "best.pt", "moved.pt")
    project.run("export", "moved.pt", "--out", "a.safetensors")
    assert "--trust" in project.refuse("export", edited(own_run, "config.model.dropout", 0.5), "--out", "a.safetensors")


@pytest.mark.parametrize(
    "target",
    [
        "os.mkdir",
        "expt._base.files.os.mkdir",
        "expt.runs.lock.RunLock",
        "torch.nn.modules.module.torch.save",
        "torch.nn.init",
    ],
)
@pytest.mark.parametrize("key", ["model", "model.dropout", "task", "data.transforms.val.step", "data.train_size"])
def test_no_name_leads_out_of_the_allowed_classes(shapes_run, elsewhere, key, target):
    with pytest.raises(expt.ConfigError, match="--trust"):
        expt.evaluate(edited(shapes_run, f"config.{key}", {"_target_": target, "_args_": ["made"]}))
    assert [path.name for path in Path().iterdir()] == ["model.pt"]


@pytest.mark.parametrize("positional", [False, True])
def test_a_readers_arguments_name_no_target(shapes_run, elsewhere, positional):
    call = {"_target_": "os.mkdir", "_args_": ["made"]}
    arguments = {"_args_": [8, 8, 8, call]} if positional else {"num_points": call}
    with pytest.raises(expt.ConfigError, match="--trust"):
        expt.Predictor(edited(shapes_run, "config.data", {"_target_": "expt.data.GeneratedShapes", **arguments}))
    assert not Path("made").exists()


def test_what_lies_beside_the_config_names_no_target(shapes_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = {"_target_": "os.mkdir", "_args_": ["made"]}
    assert expt.evaluate(edited(shapes_run, "data_settings", call | {"train_size": call})).metrics["val/acc"] > 0.5
    assert not Path("made").exists()


def test_only_what_is_built_needs_trust(shapes_run, shapes, elsewhere):
    run = edited(shapes_run, "config.data.transforms.train", {"own": {"_target_": "theirs.Augment"}})
    assert expt.Predictor(run)(shapes[0][0]["pos"]).score > 1 / 8


def test_a_model_of_torch_nn_needs_no_flag(own_run, elsewhere):
    stored, layer = checkpoint(own_run), {"_target_": "torch.nn.Linear", "in_features": 5, "out_features": 4}
    stored["config"]["model"] = {"_target_": "torch.nn.Sequential", "_args_": [layer]}
    stored["model"] = {"0.weight": torch.eye(4, 5), "0.bias": torch.zeros(4)}
    torch.save(stored, "model.pt")
    assert expt.Predictor("model.pt")(np.eye(5)[3]).class_name == "3"


@pytest.mark.parametrize("trust", [False, True])
def test_interpolations_are_never_resolved(images_run, home, elsewhere, monkeypatch, trust):
    monkeypatch.setenv("PLACE", str(home.folder / "images"))
    with pytest.raises(expt.DataError, match=r"\$\{oc.env:PLACE\}, which does not exist"):
        expt.evaluate(edited(images_run, "config.data.path", "${oc.env:PLACE}"), "task=classification", trust=trust)


def test_someone_elses_run_does_not_choose_what_is_downloaded_or_where(shapes_run, elsewhere):
    data = {"_target_": "expt.data.ModelNet", "root": "planted", "url": "http://127.0.0.1:9/a.zip", "download": False}
    with pytest.raises(expt.DataError) as caught:
        expt.evaluate(edited(shapes_run, "config.data", data))
    assert "planted" not in str(caught.value)
    assert "127.0.0.1" not in str(caught.value)
