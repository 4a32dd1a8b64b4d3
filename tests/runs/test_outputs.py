"""No command replaces a file that it did not write, or that a run depends on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harness import contents

RUN = "experiment=mine"
COMMANDS = {
    "m.safetensors": "export RUN --out m.safetensors",
    "out/test-predictions.csv": "evaluate RUN --out out",
    "out/scores.json": "probe RUN --rows 200 --out out",
    "out/a.npz.embeddings.npy": "predict RUN a.npz --embeddings auto --out out",
    "view.html": "view RUN a.npz",
    "curves.svg": "compare RUN --plot curves.svg",
}


@pytest.fixture
def user(elsewhere):
    np.savez("a.npz", points=np.random.default_rng(0).uniform(-1, 1, (300, 3)))
    return elsewhere


@pytest.mark.parametrize(("name", "command"), COMMANDS.items())
def test_a_command_replaces_only_its_own_unchanged_output(user, parts_run, name, command):
    arguments = [parts_run if word == "RUN" else word for word in command.split()]
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    before = contents(user.folder)
    assert f"{name} exists, and is not known" in user.refuse(*arguments)
    assert contents(user.folder) == before
    path.unlink()
    user.run(*arguments)
    user.run(*arguments)
    path.symlink_to(kept := path.rename("kept").absolute())
    assert f"{name} is a link" in user.refuse(*arguments)
    kept.replace(path).write_bytes(edited := path.read_bytes() + b"\n")
    assert f"{name} has been changed" in user.refuse(*arguments)
    assert path.read_bytes() == edited


def test_corrected_labels_stay_and_new_ones_take_another_name(user, parts_run):
    user.run("predict", parts_run, "a.npz")
    (labels := Path("predictions/a.labels.txt")).write_text("corrected")
    for _ in range(2):
        user.run("predict", parts_run, "a.npz")
    assert sorted(path.name for path in labels.parent.glob("*.txt")) == ["a-2.labels.txt", "a.labels.txt"]
    assert labels.read_text() == "corrected"


def test_a_run_is_evaluated_again_on_another_machine_but_not_over_an_edit(project, tmp_path):
    project.run(RUN)
    project.run("evaluate", project.latest, "--trust", XDG_STATE_HOME=str(tmp_path / "another"))
    project.run("evaluate", project.latest)
    next(project.latest.glob("evaluations/*/scores.json")).write_text("{}")
    assert "has been changed" in project.refuse("evaluate", project.latest)


@pytest.mark.parametrize("named", ["ckpt.init.path=models/m.safetensors", "teacher: models", "moved"])
def test_an_export_stays_once_a_run_starts_from_it(project, named):
    project.run(RUN, "hydra.run.dir=first")
    project.run(*(export := ("export", "first", "--out", "models/m.safetensors")))
    if named.startswith("teacher"):
        project.run(RUN, "hydra.run.dir=work/second")
        with (project.folder / "work/second/config.yaml").open("a") as config:
            config.write(named)
    else:
        project.run(RUN, "hydra.run.dir=work/second", "ckpt.init.path=models/m.safetensors")
    if named == "moved":
        project.folder = project.folder.rename(project.folder.with_name("moved"))
    assert "is an input of the run work/second" in project.refuse(*export, "--trust")
    shutil.rmtree(project.folder / "work")
    project.run(*export, "--trust")


def test_an_export_stays_once_a_run_has_read_it_under_a_name_in_its_code(project):
    run = "experiment=mine", "engine.epochs=1"
    project.run(*run)
    project.run("export", project.latest, "--out", "teacher.safetensors")
    (project.folder / "taught.py").write_text(
        "import mine, safetensors.torch\n"
        "def build(num_classes, in_channels, **others):\n"
        "    safetensors.torch.load_file('teacher.safetensors')\n"
        "    return mine.Net(num_classes=num_classes, in_channels=in_channels)\n"
    )
    project.run(*run, "model._target_=taught.build")
    assert project.latest.name in project.refuse("export", project.latest, "--out", "teacher.safetensors")


def test_a_search_keeps_a_users_file_of_its_results_name(project):
    pytest.importorskip("optuna")
    (report := project.folder / "found" / "optimization_results.yaml").parent.mkdir()
    report.write_text("mine")
    search = "-m", RUN, "hydra/sweeper=search", "hydra.sweeper.n_trials=1", "seed=0,1", "hydra.sweep.dir=found"
    assert "Choose another hydra.sweep.dir" in project.refuse(*search)
    assert (report.read_text(), list(project.folder.rglob("result.json"))) == ("mine", [])
    report.unlink()
    project.run(*search)
    project.run(*search)
    assert "best_params" in report.read_text()
