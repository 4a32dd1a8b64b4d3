"""`evaluate` never passes a training file off as a held-out one."""

import csv
import json
import shutil

import pytest
import torch

from tests.datasets.folders import cloud, filled, put
from tests.formats import writers
from tests.harness import result
from tests.project.tables import write

RUN = "data=cloud_folder", "model=pointnet_small", "data.num_points=16", "engine.epochs=1", "log.tensorboard=false"


def scored_files(project, *arguments):
    job = project.run("evaluate", "outputs/latest", "--out", "scores", "--format", "json", *arguments)
    with (project.folder / "scores/test-predictions.csv").open() as file:
        return sorted(row["file"] for row in csv.DictReader(file)), job


@pytest.fixture
def grown(project):
    """The test files of a run whose folder has since got more files."""
    filled(project.folder / "k", count=10)
    project.run(*RUN, "data.path=k")
    before, _ = scored_files(project)
    filled(project.folder / "k", count=17)
    return before


def test_files_keep_their_split_when_others_are_added(project, grown):
    for spelling in ([], ["data.path=./k/"]):
        files, job = scored_files(project, *spelling)
        assert files == grown
        assert "14 new ones are left out" in job.err
        assert json.loads(job.out)["metrics"]["test/loss"] == pytest.approx(
            result(project.latest)["metrics"]["test/loss"]
        )


def forget_training(run):
    """Make a checkpoint one that does not say what it was trained on."""
    path = run / "checkpoints/best.pt"
    torch.save(torch.load(path) | {"trained_on": None}, path)


def test_a_run_that_did_not_list_its_files_refuses_to_draw_again(project, grown):
    (project.latest / "splits.json").unlink()
    assert "that the weights were trained on" in project.refuse("evaluate", "outputs/latest")
    forget_training(project.latest)
    assert "would be drawn anew and hold training samples" in project.refuse("evaluate", "outputs/latest")
    project.run("evaluate", "outputs/latest", "--split", "all")


@pytest.mark.parametrize("is_noted", [True, False])
def test_training_files_in_another_folder_are_not_scored(project, grown, is_noted):
    if not is_noted:
        forget_training(project.latest)
    for number, file in enumerate(sorted(project.folder.glob("k/*/*"))):
        put(project.folder / "renamed", f"{file.parent.name}/copy{number}.csv", file.read_bytes())
    refusal = project.refuse("evaluate", "outputs/latest", "data.path=renamed")
    assert "16 of the 34 samples of the all split" in refusal
    shutil.move(project.folder / "k", project.folder / "moved")
    files, job = scored_files(project, "data.path=moved")
    assert (files, "14 new ones are scored as test/new" in job.err) == (grown, True)


def test_scores_on_changed_data_are_kept_apart_from_the_runs_own(project, grown):
    found = json.loads(project.run("evaluate", "outputs/latest", "--format", "json").out)
    assert ("train size 16 -> 26" in found["changed"], found["folder"].endswith("changed-data")) == (True, True)


def test_so_are_those_after_a_change_that_only_the_file_shows(project):
    write(project.folder / "a")
    project.run("experiment=tables")
    assert "changed" not in json.loads(project.run("evaluate", "outputs/latest", "--format", "json").out)
    (project.folder / "a/val/7.txt").write_text("1 0.875 0")
    found = json.loads(project.run("evaluate", "outputs/latest", "--format", "json").out)
    assert ("val/7.txt" in found["changed"][-1], found["folder"].endswith("changed-data")) == (True, True)


def test_a_split_of_the_moved_or_filtered_folder_is_not_drawn_anew(project, grown):
    assert scored_files(project, 'data.pattern="*.*"')[0] == grown
    shutil.move(project.folder / "k", project.folder / "moved")
    assert scored_files(project, "data.path=moved", "--split", "test")[0] == grown


def test_new_files_in_a_test_folder_count(project):
    filled(project.folder / "k", "{split}/{name}/{number}")
    project.run(*RUN, "data.path=k")
    for number, folder in enumerate(sorted(project.folder.glob("k/*/*"))):
        put(folder, "new.csv", writers.written("a.csv", cloud(number % 2, 20 + number)))
    files, job = scored_files(project)
    assert (len(files), all(file.startswith("test/") for file in files)) == (8, True)
    assert "new ones count by their folder" in job.err
