"""Run folders that earlier releases wrote still work."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness import Project, result
from tests.promises import stored_kinds
from tests.promises.stored_run import GROUPS, history, make

# Other kernels and instruction sets differ by about 1e-7. State that is not restored shows by more than 1e-4.
TOLERANCE = 1e-5


@pytest.fixture(params=[1, 2, 3])
def stored(request, tmp_path):
    """The project, the run's folder in it, and what the release that wrote it made of it."""
    outputs = shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "outputs")
    [run] = (project := Project(tmp_path)).runs()
    return project, run, json.loads((outputs / "expected.json").read_text())


def test_it_resumes_to_the_end_of_the_unbroken_run(stored):
    project, run, expected = stored
    # Its own config gives every value, so that a later change of a default does not make this another run.
    (experiments := project.folder / "conf" / "experiment").mkdir(parents=True)
    (experiments / "stored.yaml").write_text(f"# @package _global_\n{(run / 'config.yaml').read_text()}")
    job = project.run(*GROUPS, "data/transforms=none", "experiment=stored")
    assert f"Resuming from step {expected['step']} " in job.out
    assert (project.runs(), result(run)["status"]) == ([run], "finished")
    assert history(run) == [pytest.approx(row, rel=TOLERANCE) for row in expected["history"]]


def test_it_is_compared(stored):
    project, _, expected = stored
    [row] = json.loads(project.run("compare", "--format", "json").out)
    scores = [line["val/loss"] for line in expected["history"] if line["step"] <= expected["step"]]
    assert (row["status"], row["metrics"]["val/loss"]["mean"]) == ("interrupted", min(scores))


def test_it_predicts_as_it_did(stored):
    project, run, expected = stored
    [row] = json.loads(project.run("predict", run, "outputs/cloud.xyz", "--top", "8", "--format", "json").out)
    assert {each["class"]: each["score"] for each in row["top"]} == pytest.approx(expected["scores"], rel=TOLERANCE)


@pytest.mark.parametrize("kind", stored_kinds.KINDS)
def test_a_run_of_each_kind_is_listed_predicts_and_resumes(kind, tmp_path):
    project = Project(shutil.copytree(stored_kinds.FOLDER / kind, tmp_path / kind))
    (project.folder / "runs").rename(project.folder / "outputs")
    [run], expected = project.runs(), json.loads((project.folder / "expected.json").read_text())
    assert [row["status"] for row in json.loads(project.run("compare", "--format", "json").out)] == [expected["status"]]
    assert stored_kinds.scores_of(run, project.folder) == pytest.approx(expected["scores"], abs=TOLERANCE)
    assert f"Resuming from step {expected['step']} " in project.run(*stored_kinds.KINDS[kind]).out
    assert history(run) == [pytest.approx(row, rel=TOLERANCE) for row in expected["history"]]


def test_a_run_of_the_next_format_can_be_stored(tmp_path):
    make(tmp_path / "outputs")
    assert [result(run)["status"] for run in Project(tmp_path).runs()] == ["interrupted"]
