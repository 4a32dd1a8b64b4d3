"""Runs on the benchmarks' layouts, and what `evaluate` lets pass for their test."""

import csv
import json
import shutil

import numpy as np
import pytest

import expt
from tests.datasets import benchmarks as written
from tests.harness import result
from tests.surveys import tiles

SMALL = "model.width=8", "model.stages=2", "engine.max_steps=2", "engine.batch_size=2", "log.tensorboard=false"
SMALL += ("accept=[partial_benchmark]",)
PARTIAL = "--accept", "partial_benchmark"


def scored(project, *arguments, run="outputs/latest"):
    """The files of each split, the scores and the warnings."""
    shutil.rmtree(out := project.folder / "scores", ignore_errors=True)
    job = project.run("evaluate", run, "--out", out, "--format", "json", *arguments, *PARTIAL)
    tables = {path.name.removesuffix("-predictions.csv"): path.read_text() for path in out.glob("*-predictions.csv")}
    files = {split: [row["file"] for row in csv.DictReader(text.splitlines())] for split, text in tables.items()}
    return files, json.loads(job.out)["metrics"], job.err


def areas(files):
    return {file.partition("/")[0] for file in files}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("s3dis", "Area_5/office_1/office_1.txt"),
        ("scannet", "scans_test/scene0707_00/scene0707_00_vh_clean_2.ply"),
        ("semantickitti", "dataset/sequences/11/velodyne/000000.bin"),
        ("shapenet_part", "03001627/1f0.txt"),
    ],
)
def test_training_evaluating_and_predicting(project, name, file):
    getattr(written, name)(project.folder / "d")
    project.run(f"data={name}", "data.path=d", *SMALL)
    _, scores, _ = scored(project)
    trained = result(project.latest)["metrics"]
    assert scores["val/loss"] == pytest.approx(trained["val/loss"])
    assert len(scored(project, "--split", "train")[0]["train"]) > 1
    [row] = json.loads(project.run("predict", "outputs/latest", f"d/{file}", "--format", "json").out)
    assert len(np.loadtxt(project.folder / row["labels"])) == written.POINTS


def test_a_model_that_asks_for_the_category_gets_it_in_predictions_too(project):
    written.shapenet_part(project.folder / "d")
    (project.folder / "told.py").write_text(
        "import torch\n"
        "class Told(torch.nn.Linear):\n"
        "    def forward(self, pos, x, offsets, category):\n"
        "        of_points = category.repeat_interleave(offsets.diff(prepend=offsets.new_zeros(1)))\n"
        "        return super().forward(pos) + 100 * torch.nn.functional.one_hot(of_points, 50)\n"
    )
    (project.folder / "conf/model").mkdir(parents=True, exist_ok=True)
    (project.folder / "conf/model/told.yaml").write_text("{_target_: told.Told, in_features: 3, out_features: 50}")
    project.run("data=shapenet_part", "data.path=d", "model=told", *SMALL[2:])
    [row] = json.loads(project.run("predict", "outputs/latest", "d/04379243/2f0.txt", "--format", "json").out)
    assert set(np.loadtxt(project.folder / row["labels"])) == {15}


def test_predict_refuses_to_show_a_model_the_colours_of_a_label_mesh(project):
    written.scannet(project.folder / "d", colours=False)
    written.s3dis(project.folder / "rooms", areas=[1], rooms=4, prepared=True)
    project.run("data=scenes", "data.path=rooms", *SMALL)
    mesh = "d/scans/scene0011_00/scene0011_00_vh_clean_2.labels.ply"
    assert "colours show the labels" in project.refuse("predict", "outputs/latest", mesh)


def test_a_run_on_s3dis_is_tested_only_on_the_area_that_it_held_out(project):
    written.s3dis(project.folder / "raw")
    written.s3dis(project.folder / "prepared", prepared=True)
    written.s3dis(project.folder / "five", areas=[5])
    project.run("data=s3dis", "data.path=raw", *SMALL)
    own, scores, _ = scored(project)
    for path in ("prepared", "five"):
        files, other, _ = scored(project, f"data.path={path}")
        assert (areas(files["test"]), other["test/acc"]) == ({"Area_5"}, pytest.approx(scores["test/acc"], abs=0.02))
    assert set(scored(project, "data.val_fraction=0.9")[0]["val"]) <= set(own["val"])
    shutil.copy(project.latest / "checkpoints/last.pt", project.folder)
    for run, path in (("outputs/latest", "raw"), ("outputs/latest", "prepared"), ("last.pt", "prepared")):
        refusal = project.refuse("evaluate", run, f"data.path={path}", "data.test_area=3", *PARTIAL)
        assert "of the 2 samples of the test split, such as Area_3/" in refusal
    assert len(scored(project, "data.test_area=3", "--split", "all")[0]["all"]) == 12
    assert "no training samples" in project.refuse("data=s3dis", "data.path=five", *SMALL)


@pytest.mark.parametrize("part", ["all/Area_1", "copy"])
def test_the_rooms_that_scenes_trained_on_stay_out_of_a_wider_folders_scores(project, part):
    written.s3dis(project.folder / "all", areas=[1, 5], rooms=4, prepared=True)
    written.s3dis(project.folder / "copy", areas=[1], rooms=4, prepared=True)
    project.run("data=scenes", f"data.path={part}", *SMALL)
    trained = {name.split("/")[-2] for name in json.loads((project.latest / "splits.json").read_text())["train"]}
    files, _, warnings = scored(project, "data.path=all")
    assert (areas(files["test-new"]), len(files["test-new"])) == ({"Area_5"}, 4)
    assert trained.isdisjoint(file.split("/")[1] for file in files["val"] + files["test"])
    assert "4 new ones are scored as test/new" in warnings
    assert len(scored(project, "data.path=all/Area_5")[0]["all"]) == 4
    files, _, _ = scored(project, "data=s3dis", "data.path=all", "data.val_fraction=0.75")
    assert areas(files["test"]) == {"Area_5"}
    assert trained.isdisjoint(file.split("/")[1] for file in files["val"])
    refusal = project.refuse("evaluate", "outputs/latest", "data=s3dis", "data.path=all", "data.test_area=1", *PARTIAL)
    assert "2 of the 4 samples of the test split" in refusal


def test_six_fold_scores_come_from_the_summed_confusion_matrices(project, monkeypatch):
    written.s3dis(project.folder / "d", areas=[1, 2])
    for area in (1, 2):
        project.run("data=s3dis", "data.path=d", f"data.test_area={area}", *SMALL)
    monkeypatch.chdir(project.folder)
    total = sum(expt.evaluate(run, split="test").splits["test"].confusion for run in project.runs())
    assert total.sum(dim=1)[[0, 1, 2, 12]].tolist() == [240, 240, 480, 240]
    assert 0 <= expt.tasks.MeanIoU().score(total) <= 1


def test_a_file_with_many_windows_keeps_its_split_when_others_are_added(project):
    for number in range(4):
        tiles.saved(tiles.tile(seed=number), project.folder / f"tiles/{number}.laz")
    project.run("data=lidar", "data.path=tiles", "engine.max_steps=1", "log.tensorboard=false")
    before, _, _ = scored(project)
    for number in range(4, 9):
        tiles.saved(tiles.tile(seed=number), project.folder / f"tiles/{number}.laz")
    after, _, warnings = scored(project)
    assert (after, "5 new ones are left out" in warnings) == (before, True)


@pytest.mark.slow
def test_part_scores_are_the_same_on_two_ranks(project):
    written.shapenet_part(project.folder / "d", normals=False)
    project.run("data=shapenet_part", "data.path=d", *SMALL)
    for votes in ([], ["--votes", "2"]):
        one, two = (scored(project, *votes, *more)[1] for more in ([], ["dist.nproc=2"]))
        names = [name for name in one if "iou" in name]
        assert len(names) == 10
        assert [two[name] for name in names] == pytest.approx([one[name] for name in names])
