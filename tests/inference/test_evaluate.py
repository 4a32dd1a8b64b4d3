import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics
import torch
from PIL import Image

import expt
from expt.config.stored import Overrides
from expt.inference.scorer import class_numbers
from tests.harness import checkpoint, result


def scores(project, *arguments):
    return json.loads(project.run("evaluate", *arguments, "--format", "json").out)


def recorded(run, *prefixes):
    return {key: value for key, value in result(run)["metrics"].items() if key.split("/")[0] in prefixes}


def read_csv(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["shapes_run", "own_run", "parts_run", "images_run"])
def test_the_scores_of_training_are_reproduced_on_any_world_size(name, request, project):
    run = request.getfixturevalue(name)
    alone, together = (scores(project, run, f"dist.nproc={n}", "--out", f"on{n}") for n in (1, 3))
    assert alone["metrics"] == together["metrics"] == recorded(run, "val", "test")
    assert read_csv(project.folder / "on1/test-predictions.csv") == read_csv(
        project.folder / "on3/test-predictions.csv"
    )


@pytest.mark.parametrize("limit", ["null", "2"])
def test_a_run_of_several_ranks_is_reproduced_in_one_process(project, limit):
    project.run("experiment=mine", "dist.nproc=2", "engine.batch_size=7", f"engine.final_eval_batches={limit}")
    found = scores(project, project.latest)
    assert found["metrics"] == recorded(project.latest, "val", "test")
    assert found["samples"] == ({"val": 21, "test": 18} if limit == "null" else {"val": 14, "test": 14})
    assert found["format"] == 1
    assert Path(found["folder"]).parent == project.latest / "evaluations"


def test_an_override_is_the_same_evaluation_with_and_without_a_plus(project):
    for seed, plus in enumerate(["", "+"]):
        project.run("experiment=mine", "engine.epochs=1", f"seed={seed}")
        project.run("evaluate", project.latest, f"{plus}data.val.size=9")
    project.run("evaluate", project.latest, "data.val.size=9")
    assert len(list(project.latest.glob("evaluations/*"))) == 1
    assert all("val/acc (evaluate data.val.size=9)" in run for run in expt.load_runs(project.folder / "outputs"))


def test_averaged_weights(shapes_run, images_run, elsewhere):
    averaged = expt.evaluate(shapes_run, weights="ema", out="scores").metrics
    assert averaged == recorded(shapes_run, "val_ema", "test_ema")
    assert averaged["val_ema/loss"] != result(shapes_run)["metrics"]["val/loss"]
    assert "no averaged weights" in elsewhere.refuse("evaluate", images_run, "--weights", "ema")


def test_the_table_the_picture_and_the_predictions(shapes_run, shapes, elsewhere):
    shutil.copy(shapes_run / "checkpoints" / "best.pt", ".")
    shown = elsewhere.run("evaluate", "best.pt", "--split", "test").out
    (folder,) = Path("evaluations").iterdir()
    rows, classes = read_csv(folder / "test-predictions.csv"), read_csv(folder / "test-classes.csv")
    samples, names = shapes
    assert [(int(row["sample"]), row["label"]) for row in rows] == [(n, names[s["y"]]) for n, s in enumerate(samples)]
    accuracy = result(shapes_run)["metrics"]["test/acc"]
    assert np.mean([int(row["correct"]) for row in rows]) == pytest.approx(accuracy)
    assert f"test/acc {accuracy:.4f}" in shown
    pairs = [row["label"] for row in rows], [row["class"] for row in rows]
    for column in ("recall", "precision"):
        expected = getattr(sklearn.metrics, f"{column}_score")(*pairs, labels=names, average=None, zero_division=np.nan)
        assert [float(row[column] or "nan") for row in classes] == pytest.approx(expected, nan_ok=True)
    assert all(f"\n{name} " in shown for name in names)
    assert len(Image.open(folder / "test-confusion.png").getcolors(10**6)) > 10


def test_segmentation_has_a_row_for_each_cloud(parts_run, tmp_path):
    evaluation = expt.evaluate(parts_run, split="test", out=tmp_path)
    rows = evaluation.splits["test"].samples
    assert [(row["file"], row["points"]) for row in rows] == [(f"test/{n}.npz", 300 + 17 * n) for n in range(3)]
    accuracy = np.average([row["acc"] for row in rows], weights=[row["points"] for row in rows])
    assert accuracy == pytest.approx(evaluation.metrics["test/acc"])
    assert read_csv(tmp_path / "test-classes.csv")[0]["class"] == "'=below"
    everything = expt.evaluate(parts_run, split="all", out=tmp_path).splits["all"].samples
    assert [row["points"] for row in everything] == [300 + 17 * int(Path(row["file"]).stem) for row in everything]


def test_voting_is_seeded_and_the_same_on_any_world_size(shapes_run, project):
    def voted(*arguments):
        return scores(project, shapes_run, "--split", "val", "--votes", 3, "--out", "out", *arguments)["metrics"]

    assert voted() == voted("dist.nproc=2", "engine.workers=1") != voted("--seed", 1)


def test_votes_are_the_mean_of_probabilities(shapes_run, shapes, tmp_path):
    halve = "data.transforms.vote.rotate={_target_:expt.transforms.Scale,low:0.5,high:0.5}"
    maybe = "data.transforms.vote.rotate={_target_:expt.transforms.Sometimes,step:" + halve.partition("=")[2] + "}"
    rows = expt.evaluate(shapes_run, maybe, "engine.precision=fp32", split="test", votes=2, out=tmp_path)
    predictor, mixtures = expt.Predictor(shapes_run), set()
    for row, sample in zip(rows.splits["test"].samples, shapes[0], strict=True):
        whole, half = (predictor({"pos": sample["pos"] * np.float32(scale)}).scores[row["class"]] for scale in (1, 0.5))
        errors = [abs(row["score"] - (share * whole + (1 - share) * half)) for share in (0, 0.5, 1)]
        assert min(errors) < 1e-4
        mixtures.add(np.argmin(errors))
    assert mixtures == {0, 1, 2}


def test_votes_on_shuffled_points_meet_at_the_original_ones(parts_run, tmp_path):
    assert expt.evaluate(parts_run, split="val", votes=4, out=tmp_path).metrics["val/acc"] > 0.85


def test_other_data_is_matched_by_class_name_and_read_as_in_training(shapes_run, shapes, elsewhere):
    samples, names = shapes
    expected = expt.evaluate(shapes_run, "engine.precision=fp32", split="test", out="all").splits["test"].samples
    chosen = {f"{row['label']}/{row['sample']}.npy": row for row in expected if row["label"] in names[5:]}
    for file, row in chosen.items():
        Path("new", file).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("new", file), samples[row["sample"]]["pos"])
    other = "data=cloud_folder", "data.path=new", "engine.precision=fp32"
    rows = expt.evaluate(shapes_run, *other, out="some").splits["all"].samples
    assert {row["file"]: (row["label"], row["class"]) for row in rows} == {
        file: (row["label"], row["class"]) for file, row in chosen.items()
    }
    Path("new/torus").rename("new/tours")
    assert "'tours'. Rename or remove them. Did you mean torus?" in elsewhere.refuse("evaluate", shapes_run, *other)


@pytest.mark.parametrize(
    ("found", "trained", "numbers"),
    [("0 1 2", "0 1 10 2", [0, 1, 3]), ("2 1 0", "0 1 2", [2, 1, 0]), ("0 1", "a b c", None), ("a b", "0 1", None)],
)
def test_classes_that_are_named_by_numbers_are_matched_by_name_too(found, trained, numbers):
    assert class_numbers(found.split(), trained.split()) == numbers


def test_numbered_classes_that_do_not_match_are_refused():
    with pytest.raises(expt.DataError, match="such as '0'"):
        class_numbers(["0", "1"], ["1", "2"])


def test_the_runs_own_data_in_another_place_is_not_scored_as_new(images_run, home, tmp_path):
    moved = shutil.copytree(home.folder / "images", tmp_path / "moved", copy_function=shutil.copyfile)
    assert expt.evaluate(images_run, f"data.path={moved}", out=tmp_path).metrics == recorded(images_run, "val", "test")
    (moved / "red" / "0.png").unlink()
    assert expt.evaluate(images_run, f"data.path={moved}", out=tmp_path).metrics == recorded(images_run, "val", "test")


def test_other_parts_keep_the_label_that_the_task_ignores():
    stored = {"data": {"_target_": "expt.data.Parts", "ignore_index": 255}, "task": {"ignore_index": 255}}
    other = Overrides.parse(["data=parts", "data.path=other"]).applied_to(stored)
    assert (other["data"]["path"], other["data"]["ignore_index"]) == ("other", 255)


def test_changed_data_is_mentioned(own_run, project):
    assert "not as it was" not in project.run("evaluate", own_run, "--out", "a").err
    assert "its data has changed" in project.run("evaluate", own_run, "--out", "a", SHIFT="1").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.num_pionts=3"], "Did you mean data.num_points?"),
        (["data=shape"], "Did you mean data=shapes?"),
        (["data=cloud_folder"], "data.path has no value"),
        (["optim.lr=1"], "cannot change"),
        (["engine.epochs=1"], "no effect on evaluation"),
        (["split=val"], "Did you mean --split=val?"),
        (["--split", "../dev"], "split must be one of train, val, test, all"),
        (["--seed", "1"], "Add --votes"),
        (["dist.nproc=0"], "dist.nproc must be"),
        (["--votes", "0"], "votes must be"),
        (["--votes", "2", "~data.transforms.vote.rotate"], "all votes would be alike"),
        (["model.head_widths=[3]"], "does not fit"),
        (["--out", "/dev/null/scores"], "Choose a folder with --out"),
        (["dist.nproc=2", "--weights", "raw", "data.val_size=0"], "data.val_size must be"),
    ],
)
def test_mistakes(shapes_run, elsewhere, arguments, message):
    assert message in elsewhere.refuse("evaluate", shapes_run, *arguments)
    assert all(any(folder.iterdir()) for folder in shapes_run.glob("evaluations/*"))


def test_a_key_of_a_later_release_is_named(shapes_run, elsewhere):
    stored = checkpoint(shapes_run, "best.pt")
    stored["config"]["engine"]["later"] = True
    torch.save(stored, "model.pt")
    with pytest.raises(expt.ConfigError, match=r"engine\.later, which this expt does not know\. Upgrade"):
        expt.evaluate("model.pt")
