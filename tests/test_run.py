"""The command, as a user meets it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from expt.upgrades import FORMAT
from tests.configs import FEW_SHAPES
from tests.harness import checkpoint, contents, result, rows

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_default_learns_generated_shapes_and_fills_its_folder(tmp_path):
    out = subprocess.check_output([sys.executable, "-m", "expt.run"], cwd=tmp_path, text=True)
    folder = (tmp_path / "outputs" / "latest").resolve()
    assert re.fullmatch(r"shapes-pointnet_small-[0-9a-f]{10}", folder.name)
    assert {path.name for path in folder.iterdir()} == {
        "config.yaml",
        "result.json",
        "metrics.jsonl",
        "inputs.json",
        "samples.safetensors",
        "checkpoints",
        "logs",
        "tensorboard",
    }
    record = result(folder)
    assert (record["status"], record["step"], record["seed"]) == ("finished", 640, 0)
    assert min(record["metrics"]["val/acc"], record["metrics"]["test/acc"]) >= 0.9
    assert record["attempts"][0].keys() >= {"command", "git_commit", "versions", "hardware"}
    assert rows(folder)[0].keys() >= {"step", "epoch", "time", "train/loss", "train/grad_norm", "lr"}
    best = checkpoint(folder, "best.pt")
    assert (best["format"], best["class_names"][0]) == (FORMAT, "box")
    assert best["config"] == yaml.safe_load((folder / "config.yaml").read_text())
    for text in (out, (folder / "logs" / "rank0.log").read_text()):
        for fact in (
            "generated 3-D shapes",
            "Config: the defaults (",
            "19,624 trainable, 19,624 in all",
            "device:",
            "precision:",
            "global batch: 32",
        ):
            assert fact in text
    assert "\x1b" not in out
    assert "\r" not in out


@pytest.mark.parametrize(
    "command", [["expt.run", "--help"], ["expt", "run", "--help"], ["expt.run", "data=mine", "--cfg", "job"]]
)
def test_help_and_cfg_do_not_import_torch(project, command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command],
        cwd=project.folder,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "numpy", "numba"}
    expected = ["mine, modelnet", "data/transforms:", "optim.lr=0.01"] if "--help" in command else ["mine.Blobs"]
    assert all(text in done.stdout for text in expected)


def test_own_model_and_data_through_the_expt_command(project):
    command = [
        Path(sys.executable).with_name("expt"),
        "run",
        "model=mine",
        "data=mine",
        "optim.lr=0.05",
        "engine.epochs=2",
        "data.train.size=400",
        "data.val.size=400",
    ]
    subprocess.run(command, cwd=project.folder, check=True, capture_output=True)
    assert project.latest.name.startswith("mine-mine-")
    assert checkpoint(project.latest)["model"]["layers.0.weight"].shape == (16, 5)
    assert result(project.latest)["metrics"]["val/acc"] > 0.6


def test_the_same_command_shows_the_result_without_loading_data(project):
    first = project.run("experiment=mine")
    before = contents(project.latest)
    second = project.run("experiment=mine", "engine.workers=2", FAULT="data:1:raise")
    assert "already finished" in second.out
    assert re.search(r"test/acc \S+", first.out)[0] in second.out
    assert contents(project.latest) == before


def test_users_configs_come_first_and_may_extend_built_in_ones(project):
    conf = project.folder / "conf"
    (conf / "optim").mkdir()
    (conf / "optim" / "adamw.yaml").write_text("_target_: torch.optim.RMSprop\nlr: 0.003\n")
    (conf / "config.yaml").write_text("something: else\n")
    (conf / "data" / "few.yaml").write_text("defaults: [shapes, _self_]\ntrain_size: 64\n")
    project.run("data=few", "experiment=smoke")
    saved = checkpoint(project.latest)
    assert "square_avg" in next(iter(saved["optimizer"]["state"].values()))
    assert (saved["step"], saved["config"]["data"]["train_size"]) == (3, 64)
    assert "test/acc" in result(project.latest)["metrics"]


def test_a_name_stays_text_and_inside_outputs(project):
    job = project.run("experiment=mine", r"name='../[bold]é $(x) \${y}'")
    assert project.latest.parent == project.folder / "outputs"
    assert checkpoint(project.latest)["config"]["name"] == "../[bold]é $(x) ${y}"
    assert "../[bold]é $(x) ${y}" in job.out


def test_sweep_jobs_share_their_folders_with_single_runs(project):
    project.run("experiment=mine", "seed=1")
    single = project.latest
    job = project.run("-m", "experiment=mine", "seed=0,1")
    assert job.out.count("Finished after") == 1
    assert len(project.runs()) == 2
    project.run("-m", "experiment=mine", "seed=0,1", "hydra.sweep.dir=sweep")
    assert result(project.folder / "sweep" / single.name)["metrics"] == result(single)["metrics"]
    project.run("-m", "experiment=mine", "hydra.sweep.dir=numbered", "hydra.sweep.subdir=${hydra.job.num}")
    assert result(project.folder / "numbered" / "0")["status"] == "finished"


def test_the_commit_is_recorded(project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "start", "--no-gpg-sign"]):
        subprocess.run([*git, *step], cwd=project.folder, check=True)
    project.run("experiment=mine")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.folder, text=True).strip()
    assert result(project.latest)["attempts"][0].items() >= {"git_commit": commit, "git_dirty": False}.items()


def test_the_wheel_carries_the_configs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-m", "expt.run", "data=modelnet", "--info", "searchpath"]
    out = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, text=True
    )
    assert str(tmp_path / "site" / "expt" / "conf") in out


def test_a_run_prints_only_what_differs_from_the_defaults(project):
    recipe = "# @package _global_\ndefaults: [mine]\noptim: {lr: 0.25}\nengine: {max_bad_steps: 10}\n"
    (project.folder / "conf" / "experiment" / "bolder.yaml").write_text(recipe)
    out = project.run("experiment=bolder", "optim=sgd", "seed=0", "model.width=5", "~optim.momentum").out
    shown = dict(line.strip().split("=") for line in out.partition("\n\n")[0].splitlines()[1:])
    expected = {"experiment": "bolder", "optim": "sgd", "model": "mine", "optim.lr": "0.25", "model.width": "5"}
    assert shown.items() >= (expected | {"engine.batch_size": "8", "optim.momentum": "(removed)"}).items()
    assert not shown.keys() & {"seed", "sched", "engine.max_bad_steps", "ckpt.keep"}
    assert "data/transforms" not in project.run("experiment=smoke", *FEW_SHAPES, "hydra.run.dir=other").out
    assert "max_bad_steps: 10" in (project.latest / "logs" / "rank0.log").read_text()
