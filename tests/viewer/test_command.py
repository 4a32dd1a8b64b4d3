"""`expt view` on real runs and files."""

import json
import os
import shutil
import sys

import laspy
import numpy as np
import pytest

from expt.cli.main import main
from expt.clouds.predictor import Predictor
from expt.runs.outputs import output_writer
from expt.viewer import viewing
from tests.datasets import benchmarks
from tests.harness import result
from tests.trained_runs import trained
from tests.viewer.pages import SURVEY, Page


@pytest.fixture
def view(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def view(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["expt", "view", *map(str, arguments)])
        status = 0
        capsys.readouterr()
        try:
            main()
        except SystemExit as end:
            status = end.code
        said = capsys.readouterr()
        assert status == expect, said.err
        return said.out + said.err

    return view


def scan(path, size=200, labelled=True):
    points = np.random.default_rng(size).uniform(-1, 1, (size, 3))
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        np.savez(file, points=points, **{"labels": (points[:, 2] > 0).astype(int)} if labelled else {})
    return path


def test_it_shows_the_held_out_files_with_the_scores_of_the_run(view, parts_run, tmp_path):
    assert "6 file(s), all 1,902 points" in view(parts_run)
    page = Page(tmp_path / "view.html")
    assert page.names == [f"{split}/{number}.npz" for split in ("val", "test") for number in range(3)]
    assert [each["name"] for each in page.content["classes"]] == ["=below", "above"]
    _, right, wrong = np.sum([cloud["counts"]["error"] for cloud in page.clouds[3:]], axis=0)
    assert right / (right + wrong) == pytest.approx(result(parts_run)["metrics"]["test/acc"], abs=0.005)
    assert str(parts_run.parents[1]) not in (tmp_path / "view.html").read_text()
    assert os.listdir(tmp_path) == ["view.html"]  # noqa: PTH208


def test_it_says_when_it_shows_only_some_held_out_files(view, parts_run, tmp_path, monkeypatch):
    monkeypatch.setattr(viewing, "_MOST_HELD_OUT", 4)
    said, page = view(parts_run), Page(tmp_path / "view.html")
    assert page.names == ["val/0.npz", "val/1.npz", "val/2.npz", "test/0.npz"]
    assert "4 of the 6 files" in page.content["notes"][0]
    assert page.content["notes"][0] in said


def test_without_held_out_files_it_names_the_remedy(view, parts_run, shapes_run, home, tmp_path):
    remedy = "Name the files to show"
    assert remedy in view(shapes_run, expect=2)
    assert remedy in view(shutil.copy(parts_run / "checkpoints" / "best.pt", tmp_path), expect=2)
    copy = shutil.copytree(parts_run, tmp_path / "run")
    (copy / "splits.json").write_text(json.dumps({"train": ["train/0.npz"]}))
    assert f"held out no file. {remedy}" in view(copy, expect=2)
    moved = (home.folder / "parts").rename(tmp_path / "moved")
    try:
        assert f"does not exist here. {remedy}" in view(parts_run, expect=2)
    finally:
        moved.rename(home.folder / "parts")


def test_each_point_has_its_own_label_and_prediction(view, parts_run, tmp_path):
    view(parts_run, file := scan(tmp_path / "a.npz"), scan(tmp_path / "b.npz", labelled=False), file)
    page = Page(tmp_path / "view.html")
    labelled, bare = page.clouds
    assert np.array_equal(page.array(labelled, labelled["label"]) - 1, np.load(file)["labels"])
    assert np.array_equal(page.array(labelled, labelled["prediction"]) - 1, Predictor(parts_run)(file).labels)
    assert (bare["scores"], list(bare["counts"])) == (None, ["prediction"])


def test_a_folder_is_thinned_to_the_budget(view, parts_run, tmp_path):
    for name, size in {"a": 400, "b": 30, "c": 900, "d": 250}.items():
        scan(tmp_path / "scans" / f"{name}.npz", size)
    assert "330 of 1,580 points" in view(parts_run, "scans", "--max-points", 330, "--out", "new/page.html")
    clouds = Page(tmp_path / "new" / "page.html").clouds
    assert [(cloud["name"], cloud["shown"], sum(cloud["counts"]["label"])) for cloud in clouds] == [
        ("a.npz", 100, 400),
        ("b.npz", 30, 30),
        ("c.npz", 100, 900),
        ("d.npz", 100, 250),
    ]
    assert "Raise it" in view(parts_run, "scans", "--max-points", 3, expect=2)
    assert "1 or more" in view(parts_run, "scans", "--max-points", 0, expect=2)


def test_a_bad_file_is_named_and_the_others_are_shown(view, parts_run, tmp_path):
    (tmp_path / "broken.ply").write_text("ply\nformat")
    (tmp_path / "empty").mkdir()
    said = view(parts_run, "broken.ply", scan(tmp_path / "good.npz"), "gone.npz", "empty", expect=2)
    assert (said.count("Error: "), "Error: broken.ply" in said) == (3, True)
    page, before = Page(tmp_path / "view.html"), (tmp_path / "view.html").read_bytes()
    assert page.names == ["good.npz"]
    assert page.content["notes"] == ["3 file(s) could not be shown: broken.ply, gone.npz, empty"]
    assert "was not written" in view(parts_run, "broken.ply", expect=2)
    assert (tmp_path / "view.html").read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes as a name")
def test_file_names_stay_text(view, parts_run, tmp_path):
    for name in b"<img src=x onerror=\"alert('a')\">", b"caf\xe9", b"two\nlines", "é森".encode():
        scan(tmp_path / "scans" / os.fsdecode(name + b".npz"))
    view(parts_run, "scans")
    page = Page(tmp_path / "view.html")
    assert page.names == ["<img src=x onerror=\"alert('a')\">.npz", "caf\\xe9.npz", "two\\nlines.npz", "é森.npz"]
    assert "img" not in page.tags


def test_it_replaces_no_input_and_no_checkpoint(view, parts_run, tmp_path):
    best = parts_run / "checkpoints" / "best.pt"
    (tmp_path / "linked.npz").symlink_to(scan(tmp_path / "scan.html"))
    (tmp_path / "best.html").symlink_to(best)
    (tmp_path / "folder.html").mkdir()
    for out, cause in {
        scan(tmp_path / "a.npz"): "one of the files to show",
        "scan.html": "one of the files to show",
        best: "checkpoint",
        "best.html": "checkpoint",
        parts_run / "result.json": "ends in .html",
        "folder.html": "is a folder",
        "a.npz/page.html": "Cannot write",
    }.items():
        assert cause in view(parts_run, "a.npz", "linked.npz", "--out", out, expect=2)


def test_an_interrupted_write_leaves_the_earlier_page(view, parts_run, tmp_path, monkeypatch):
    def interrupted(file, *_, **__):
        file.write(b"half")
        raise KeyboardInterrupt

    with output_writer(tmp_path / "view.html") as file:
        file.write(b"earlier")
    monkeypatch.setattr(viewing, "write_page", interrupted)
    view(parts_run, expect=130)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"view.html": "earlier"}


def test_a_survey_is_shown_with_its_codes_as_classes_and_its_fields(view, home, tmp_path):
    random = np.random.default_rng(0)
    for split in "train", "val":
        (las := laspy.create(point_format=6)).header.offsets = SURVEY
        las.xyz = SURVEY + random.uniform(0, [30, 30, 4], (3_000, 3))
        las.classification, las.intensity = np.tile([2, 6, 1], 1_000), np.arange(3_000)
        (tmp_path / "tiles" / split).mkdir(parents=True)
        las.write(tmp_path / "tiles" / split / "tile.laz")
    data = f"data.path={tmp_path / 'tiles'}", "data.label_map={building:[6],ground:[2]}", "data.window=20"
    model = "model=pointnext_seg_s", "model.width=8", "model.stages=2", "model.neighbours=4", "model.radius=2"
    run = trained(home, "data=lidar", *data, "data.margin=2", *model, "engine.max_steps=2")

    def shown(*options):
        view(run, *options)
        [cloud] = (page := Page(tmp_path / "view.html")).clouds
        arrays = {field["name"]: page.array(cloud, field["array"]) + field["origin"] for field in cloud["fields"]}
        return cloud, arrays | {"confidence": page.array(cloud, cloud["ramps"]["confidence"]["array"])}

    cloud, arrays = shown()
    assert (cloud["name"], cloud["counts"]["label"]) == ("val/tile.laz", [1_000] * 3)
    assert cloud["scores"]["miou"] == pytest.approx(result(run)["metrics"]["val/miou"], abs=0.005)
    assert np.array_equal(arrays["intensity"], np.arange(3_000))
    assert shown("--units", "ft")[0]["halfSize"] == pytest.approx(0.3048 * np.array(cloud["halfSize"]))
    assert not np.array_equal(shown("--votes", 2)[1]["confidence"], arrays["confidence"])


def test_the_held_out_rooms_of_s3dis_are_shown(view, home, tmp_path):
    benchmarks.s3dis(tmp_path / "rooms", areas=[1, 5])
    small = "model.width=8", "model.stages=2", "engine.max_steps=1", "engine.batch_size=1"
    view(trained(home, "data=s3dis", "accept=[partial_benchmark]", f"data.path={tmp_path / 'rooms'}", *small))
    room = Page(tmp_path / "view.html").clouds[-1]
    assert (room["name"], sum(room["counts"]["label"][1:])) == ("Area_5/office_2/office_2.txt (test)", room["total"])


def test_a_classifier_shows_each_cloud_with_its_class(view, shapes_run, shapes, tmp_path):
    np.save(tmp_path / "shape.npy", pos := np.asarray(shapes[0][0]["pos"]))
    np.save(tmp_path / "lying.npy", np.stack([pos[:, 0], pos[:, 2], -pos[:, 1]], axis=1))
    expected = Predictor(shapes_run, weights="raw")(tmp_path / "shape.npy")
    view(shapes_run, "shape.npy", "--weights", "raw", "--device", "cpu")
    view(shapes_run, "lying.npy", "--weights", "raw", "--up", "y", "--out", "lying.html")
    [cloud], [lying] = Page(tmp_path / "view.html").clouds, Page(tmp_path / "lying.html").clouds
    assert cloud["verdict"] == {"name": expected.class_name, "score": pytest.approx(expected.score)}
    assert (cloud["total"], cloud["counts"]) == (len(pos), {})
    assert lying["halfSize"] == pytest.approx(cloud["halfSize"])


def test_a_run_on_images_is_refused(view, images_run):
    assert "expt view shows point clouds" in view(images_run, expect=2)
