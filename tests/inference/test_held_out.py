"""`evaluate` never passes a training file off as a held-out one."""

import csv
import json
import shutil

import pytest

from tests.datasets.folders import filled
from tests.harness import result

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


def test_a_run_that_did_not_list_its_files_refuses_to_draw_again(project, grown):
    (project.latest / "splits.json").unlink()
    assert "would be drawn anew and hold training samples" in project.refuse("evaluate", "outputs/latest")
    project.run("evaluate", "outputs/latest", "--split", "all")


def test_training_files_in_another_folder_are_pointed_out(project, grown):
    shutil.move(project.folder / "k", project.folder / "moved")
    assert "the names of the run's training files" in project.run("evaluate", "outputs/latest", "data.path=moved").err


def test_a_split_of_the_moved_or_filtered_folder_is_not_drawn_anew(project, grown):
    assert scored_files(project, 'data.pattern="*.*"')[0] == grown
    shutil.move(project.folder / "k", project.folder / "moved")
    assert scored_files(project, "data.path=moved", "--split", "test")[0] == grown


def test_new_files_in_a_test_folder_count(project):
    filled(project.folder / "k", "{split}/{name}/{number}")
    project.run(*RUN, "data.path=k")
    for folder in project.folder.glob("k/*/*"):
        shutil.copy(min(folder.iterdir()), folder / "new.csv")
    files, job = scored_files(project)
    assert (len(files), all(file.startswith("test/") for file in files)) == (8, True)
    assert "new ones count by their folder" in job.err
