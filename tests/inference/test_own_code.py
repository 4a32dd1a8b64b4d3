"""A run is used with its own code, and with the version of its stage that it began from."""

import copy
import importlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import expt
from tests.harness import Project, result, slow

FILES = {
    "net.py": """
import importlib, os, torch, expt
from hydra.utils import get_class
from parts.scales import FIRST

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.bend, self.head = torch.nn.Linear(4, 8), get_class("bends.Bend")(), torch.nn.Linear(8, 3)
        self.gain = float(os.environ.get("GAIN", 1))

    def forward(self, x):
        import late
        scale = late.LAST * importlib.import_module("named").MORE * self.gain
        return scale * self.head(self.bend(self.body(FIRST * x)))

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        import shift
        return torch.eye(4)[index % 3] + shift.BY * index, index % 3

def load():
    return expt.Splits(Rows(), val=Rows(), num_classes=3)
""",
    "parts/__init__.py": "",
    "parts/scales.py": "from .base import ONE\nFIRST = 2 * ONE\n",
    "parts/base.py": "ONE = 1\n",
    "bends.py": "from torch.nn import ReLU as Bend\n",
    "late.py": "LAST = 1\n",
    "named.py": "MORE = 1\n",
    "shift.py": "BY = 0.01\n",
    "conf/model/net.yaml": "_target_: net.Net",
    "conf/data/rows.yaml": "_target_: net.load",
}
EDITS = {"parts/base.py": "ONE = 3", "bends.py": "from torch.nn import Tanh as Bend", "late.py": "LAST = 2"}
EDITS |= {"named.py": "MORE = 2", "shift.py": "BY = 0.5"}
RUN = "model=net", "data=rows", "engine.epochs=1", "engine.precision=fp32", "log.tensorboard=false", "accept=all"
X = torch.eye(4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-code")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    np.save(folder / "a.npy", X[0].numpy())
    assert Project(folder).start(*RUN).wait().status == 0  # apart, or it would record other tests' modules as its own
    return folder


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy of the trained project, as the working folder of a process that lives on."""
    folder = shutil.copytree(trained, tmp_path / "project", symlinks=True)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Project(folder)
    for name in [
        name for name in sys.modules if name.partition(".")[0] in {Path(f).parts[0].split(".")[0] for f in FILES}
    ]:
        del sys.modules[name]


def edit():
    for name, text in EDITS.items():
        Path(name).write_text(text)


def loss(project, *arguments, run=None, **variables):
    job = project.run("evaluate", run or project.latest, "--format", "json", *arguments, **variables)
    return json.loads(job.out)["metrics"]["val/loss"]


def own_loss(project):
    return result(project.latest)["metrics"]["val/loss"]


@pytest.mark.parametrize("more", [[], slow(["engine.workers=2"]), slow(["dist.nproc=2"])])
def test_edited_and_deleted_code_is_taken_from_its_copies(project, more):
    edit()
    assert loss(project, *more) == own_loss(project)
    shutil.rmtree("parts")
    Path("net.py").rename("network.py")
    assert loss(project, *more) == own_loss(project)


@pytest.mark.slow
def test_a_spawned_worker_imports_the_copies(project):
    edit()
    Path("script.py").write_text(
        "import multiprocessing, expt\nif __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn', force=True)\n"
        "    print(expt.evaluate('outputs/latest', 'engine.workers=1').metrics['val/loss'])\n"
    )
    assert float(project.run(project.folder / "script.py").out.split()[-1]) == own_loss(project)


def test_each_command_takes_the_copies(project):
    def answers():
        project.run("export", project.latest, "--out", "a.safetensors")
        probed = json.loads(project.run("probe", project.latest, "--format", "json").out)["metrics"]
        return probed, project.run("predict", project.latest, "a.npy", "--format", "json").out

    before = answers()
    edit()
    assert answers() == before


def test_the_present_code_is_a_choice_whose_scores_are_marked_and_kept_apart(project):
    assert loss(project) == own_loss(project)
    edit()
    assert "not the run's own" in project.run("evaluate", project.latest, "--code", "present").out
    stored = [json.loads(path.read_text()) for path in sorted(project.latest.glob("evaluations/*/scores.json"))]
    assert [(each.get("code"), each["metrics"]["val/loss"] == own_loss(project)) for each in stored] == [
        (None, True),
        ("present", False),
    ]
    assert "val/loss (evaluate code=present:" in project.run("compare", "--format", "json").out


def test_a_process_keeps_its_modules_and_holds_two_versions_side_by_side(project):
    first = expt.load_model(project.latest)
    assert isinstance(first, importlib.import_module("net").Net)
    expected = first(X)
    for name in ("net", "parts", "parts.base", "parts.scales", "bends", "late", "named"):
        del sys.modules[name]
    edit()
    project.run(*RUN)
    net = importlib.import_module("net")
    old, new = expt.load_model(project.latest / "previous" / "1"), expt.load_model(project.latest)
    present = expt.load_model(project.latest, code="present")
    for model in (old, copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
        assert torch.equal(model(X), expected)
    assert torch.equal(new(X), present(X))
    assert sys.modules["net"] is net
    assert (net.FIRST, sys.modules["late"].LAST) == (6, 2)


def test_a_module_that_was_imported_before_its_file_was_restored_is_not_taken(project):
    edit()
    importlib.import_module("net")
    for name in EDITS:
        Path(name).write_text(FILES[name])
    assert expt.evaluate(project.latest).metrics["val/loss"] == own_loss(project)


def test_a_copied_checkpoint_finds_the_copies_or_is_refused_if_it_needs_one(project):
    shutil.copy(project.latest / "checkpoints" / "best.pt", "best.pt")
    Path("shift.py").write_text(EDITS["shift.py"])
    assert loss(project, run="best.pt") == own_loss(project)
    shutil.rmtree("outputs/.code")
    Path("late.py").write_text("# A comment is no difference.\nLAST = (1)\n")
    for run in ("best.pt", project.latest):
        assert "--code present" in project.refuse("evaluate", run)
        project.run("predict", run, "a.npy")


def test_someone_elses_copies_need_trust_even_under_an_own_config(project):
    record = result(project.latest)
    record["sources"]["late.py"] = record["sources"]["shift.py"]
    (project.latest / "result.json").write_text(json.dumps(record))
    assert "'late.py'\nNothing was imported or run" in project.refuse("evaluate", project.latest)


def test_a_target_that_the_run_did_not_have_is_todays(project):
    Path("late.py").write_text(EDITS["late.py"])
    Path("net.py").write_text(FILES["net.py"] + "again = load\ndef read(path):\n    return torch.eye(4)[0]\n")
    assert loss(project, "data._target_=net.again", "--split", "val", "--accept", "all") == own_loss(project)
    by_reader = project.run("predict", project.latest, "a.npy", "--reader", "net.read")
    assert by_reader.out == project.run("predict", project.latest, "a.npy").out


def test_the_runs_variables_are_part_of_its_code(project):
    project.run(*RUN, "+hydra.job.env_set.GAIN=3")
    assert loss(project) == loss(project, GAIN="5") == own_loss(project) != loss(project, "--code", "present")


def test_a_teachers_code_is_no_part_of_its_student(project):
    teacher = project.latest
    Path("student.py").write_text(
        "import torch, expt\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(4, 3)\n"
        f"        self.bias.data = expt.load_model({str(teacher)!r})(torch.ones(4)).detach()\n"
        "def load():\n    return expt.Splits([(torch.ones(4), 0)] * 4, val=[(torch.zeros(4), 1)], num_classes=3)\n"
    )
    student = *RUN, "model._target_=student.Net", "data._target_=student.load"
    project.run(*student)
    assert not {"net.py", "late.py"} & {*result(project.latest)["imported"], *result(project.latest)["sources"]}
    edit()
    assert "already finished" in project.run(*student).out


def test_a_notebooks_class_must_be_as_it_was(project, monkeypatch):
    def define(bend):
        names = {"__name__": "__main__", "torch": torch}
        exec(
            "class Cell(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(4, 3)\n"
            f"    def forward(self, x):\n        return super().forward(x).{bend}()\n",
            names,
        )
        monkeypatch.setattr(sys.modules["__main__"], "Cell", names["Cell"], raising=False)

    define("sin")
    project.run(*RUN, "model._target_=__main__.Cell")
    define("sin")
    assert expt.evaluate(project.latest).metrics["val/loss"] == own_loss(project)
    define("cos")
    with pytest.raises(expt.ConfigError, match='code="present"'):
        expt.evaluate(project.latest)
    assert expt.evaluate(project.latest, code="present").facts["code"] == "present"


@pytest.mark.parametrize("by_stage", [False, slow(True)])
def test_a_dependant_finds_its_base_after_that_was_trained_anew_and_the_project_moved(project, by_stage, monkeypatch):
    first = (
        "ckpt.init.run=" + json.dumps(RUN, separators=(",", ":")) if by_stage else f"ckpt.init.path={project.latest}"
    )
    project.run(*RUN, "name=thin", first, "ckpt.init.freeze=body", "ckpt.save_frozen=false")
    name, expected = project.latest.name, own_loss(project)
    edit()
    project.run(*RUN)
    project.run("clean", "--only", "displaced", "--delete")
    monkeypatch.chdir(moved := project.folder.rename(project.folder.with_name("moved")))
    project, run = Project(moved), moved / "outputs" / name
    shutil.copy(run / "checkpoints" / "best.pt", "best.pt")
    assert loss(project, run=run) == loss(project, run="best.pt") == expected
    if by_stage:
        assert "The result is the same" in project.run("rerun", run).out


@pytest.mark.slow
def test_an_unfinished_dependant_resumes_on_the_base_that_it_began_from(project):
    stage = "ckpt.init.run=" + json.dumps(RUN, separators=(",", ":"))
    Path("halt.py").write_text(
        "import os, signal\nclass Halt:\n    def on_step(self, run):\n"
        "        if 'HALT' in os.environ and run.step == 2:\n            os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    thin = *RUN, stage, "ckpt.init.freeze=body", "ckpt.save_frozen=false", "engine.epochs=4"
    thin += ("+callbacks.halt._target_=halt.Halt",)
    project.run(*thin, "name=unbroken")
    expected = own_loss(project)
    project.run(*thin, expect=143, HALT="1")
    project.run(*RUN, "ckpt.resume=never", GAIN="7")
    assert "Resuming from step 2" in project.run(*thin, "ckpt.resume=always").out
    assert own_loss(project) == expected
