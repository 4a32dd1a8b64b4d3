"""Other data, weights or variables make another run; the same ones under another name do not."""

import json
import re
import shutil

import pytest
import torch

from tests.datasets.folders import filled
from tests.harness import result
from tests.project.tables import write

RUN = "experiment=tables"


@pytest.fixture(autouse=True)
def _data(project):
    write(project.folder / "a")


def is_found(project, *arguments):
    return "already finished" in project.run(RUN, *arguments).out


def save_weights(path, value):
    path.parent.mkdir(exist_ok=True)
    torch.save({"weight": torch.full((2, 2), value), "bias": torch.zeros(2)}, path)


def test_a_sweep_over_roots_gives_a_run_for_each(project):
    write(project.folder / "b", shift=5)
    project.run("-m", RUN, "data.root=a,b")
    assert len({result(run)["metrics"]["val/loss"] for run in project.runs()}) == 2
    assert is_found(project, "data.root=b")


def test_a_root_that_differs_only_within_training_files_is_another_run(project):
    project.run(RUN)
    write(shutil.copytree(project.folder / "a", project.folder / "b"), shift=5, splits=["train"])
    assert not is_found(project, "data.root=b")
    assert len(project.runs()) == 2


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_data_that_only_moved_keeps_its_run(project, move):
    project.run(RUN)
    move(project.folder / "a", project.folder / "elsewhere")
    job = project.run(RUN, "data.root=elsewhere")
    assert "already finished" in job.out
    assert "holds the same files as a did" in job.err
    assert len(project.runs()) == 1


def test_an_unfinished_run_follows_its_data_and_ends_like_an_unbroken_one(project):
    stopping = "model=mine", "engine.epochs=4"
    project.run(RUN, *stopping, "hydra.run.dir=unbroken")
    project.run(RUN, *stopping, FAULT="train:5:raise", expect=1)
    (project.folder / "a").rename(project.folder / "b")
    assert "Resuming from step 4" in project.run(RUN, *stopping, "data.root=b").out
    assert result(*project.runs())["metrics"] == result(project.folder / "unbroken")["metrics"]


@pytest.mark.parametrize("key", ["data.root", "+data.folder"])
def test_every_spelling_of_a_path_is_one_run(project, key):
    (project.folder / "link").symlink_to("a")
    others = ["data.root=null"] if "folder" in key else []
    project.run(RUN, *others, f"{key}=a")
    for path in ("a/", "./a", "a/../a", "link", project.folder / "a"):
        assert is_found(project, *others, f"{key}={path}"), path
    assert len(project.runs()) == 1


def test_a_link_that_now_leads_to_other_data_does_not_pass_for_the_old(project):
    write(project.folder / "b", shift=5)
    (link := project.folder / "current").symlink_to("a")
    project.run(RUN, "data.root=current")
    link.unlink()
    link.symlink_to("b")
    assert not is_found(project, "data.root=b")
    assert not is_found(project, "data.root=current")


@pytest.mark.parametrize("mistake", [["data=cloud_folder", "data.path=~nobody9/x"], ["ckpt.init.path=~nobody9/x.pt"]])
def test_a_home_folder_of_nobody_is_a_missing_path(project, mistake):
    assert "~nobody9" in project.refuse(*mistake)


def test_a_variable_to_copy_must_be_set(project):
    assert "'NOT_SET', which is not set" in project.refuse(RUN, "hydra.job.env_copy=[NOT_SET]")


def test_a_built_in_folder_keeps_its_run_under_any_name(project):
    filled(project.folder / "k", count=6)
    run = "data=cloud_folder", "model=pointnet_small", "data.num_points=16", "engine.epochs=1", "log.tensorboard=false"
    project.run(*run, "data.path=k")
    assert "already finished" in project.run(*run, "data.path=./k/").out
    (project.folder / "k").rename(project.folder / "moved")
    assert "already finished" in project.run(*run, "data.path=moved").out
    filled(project.folder / "more", count=7)
    project.run(*run, "data.path=more")
    assert len(project.runs()) == 2


def test_initial_weights_count_by_their_content(project, tmp_path):
    save_weights(project.folder / "w.pt", 1.0)
    project.run(RUN, "ckpt.init.path=w.pt")
    shutil.copy(project.folder / "w.pt", tmp_path / "other-name.pt")
    assert is_found(project, f"ckpt.init.path={tmp_path}/other-name.pt")
    save_weights(project.folder / "w.pt", 2.0)
    assert "w.pt has changed since" in project.run(RUN, "ckpt.init.path=w.pt").err
    assert len(project.runs()) == len(json.loads(project.run("compare", "--format", "json").out)) == 2


def test_a_run_is_found_after_its_initial_weights_were_deleted(project):
    save_weights(project.folder / "w.pt", 1.0)
    project.run(RUN, "ckpt.init.path=w.pt")
    (project.folder / "w.pt").unlink()
    assert is_found(project, "ckpt.init.path=w.pt")


def test_variables_that_hydra_sets_count_unless_they_only_place_the_run(project):
    project.run("-m", RUN, "+hydra.job.env_set.GAIN=1")
    assert is_found(project, "+hydra.job.env_set.GAIN=1", "+hydra.job.env_set.HF_TOKEN=secret")
    assert not is_found(project, "+hydra.job.env_set.GAIN=9", "+hydra.job.env_set.HF_TOKEN=secret")
    assert len({result(run)["metrics"]["val/loss"] for run in project.runs()}) == 2
    assert result(project.latest)["environment"] == {"GAIN": "9"}
    assert "hydra.job.env_set.GAIN" in project.run("compare").out
    assert not is_found(project, "+hydra.job.env_set.GAIN=9", "+hydra.job.env_set.EOS_TOKEN=end")
    assert not is_found(project, "+hydra.job.env_set.GAIN=9", "+hydra.job.env_set.IMAGE_TOKEN=picture")


def test_compare_averages_only_runs_that_saw_the_same_data(project):
    for seed in range(4):
        write(project.folder / "a", shift=seed // 2)
        project.run(RUN, f"seed={seed}")
    rows = json.loads(project.run("compare", "--format", "json").out)
    assert sorted(sorted(run["seed"] for run in row["runs"]) for row in rows) == [[0, 1], [2, 3]]


def test_compare_still_averages_data_that_the_seed_draws(project):
    for seed in range(2):
        project.run("experiment=mine", "engine.epochs=1", f"seed={seed}")
    job = project.run("compare", "--format", "json")
    assert (len(json.loads(job.out)), job.err) == (1, "")


def test_compare_averages_drawn_splits_only_of_the_same_files(project):
    (project.folder / "drawn.py").write_text(
        "import expt, tables, torch\n"
        "def load(root):\n"
        "    parts = torch.utils.data.random_split(tables.load(root).datasets['train'], [6, 2])\n"
        "    return expt.Splits(*parts, num_classes=2)\n"
    )
    for seed in range(4):
        write(project.folder / "a", shift=seed // 2)
        project.run(RUN, "data._target_=drawn.load", f"seed={seed}")
    rows = json.loads(project.run("compare", "--format", "json").out)
    assert sorted([run["seed"] for run in row["runs"]] for row in rows) == [[0, 1], [2, 3]]
    first, second = (row["runs"][0]["folder"] for row in rows)
    assert re.search(r"^  a/\S+ differs$", project.run("diff", first, second).out, re.MULTILINE)
