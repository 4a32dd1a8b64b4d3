"""A user's data set gets through the protocol what a built-in one gets."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import expt
from expt.data.protocol import (
    check_members,
    declared,
    has_own_reader,
    preprocessing_arguments,
    reader_arguments,
    settled,
)
from tests import small
from tests.harness import Project, checkpoint, result
from tests.manual.pages import ROOT

# Its scale is `auto` by default alone, and it is a function.
LEVELS = """
import numpy as np, expt

class Reader(expt.FileReader):
    def __init__(self, scale, shift):
        self.scale, self.shift = scale, shift

    def __call__(self, path):
        return self.from_array(np.load(path))

    def from_array(self, array):
        return (array / self.scale + self.shift).astype(np.float32)

def load(file, shift=1, scale="auto"):
    rows = np.load(file)
    scale = rows.max() if scale == "auto" else scale
    samples = [(Reader(scale, shift).from_array(row), int(row[0] > row[1])) for row in rows]
    data = expt.Splits(samples[8:], samples[:8], num_classes=2)
    data.settings["scale"] = float(scale)
    return data
"""


def rows_of(project, *arguments, expect=0):
    return json.loads(project.run("predict", *arguments, "--format", "json", expect=expect).out)


def scored(project, *arguments):
    """The rows of the one split that is scored, by their files, and its name."""
    shutil.rmtree(out := project.folder / "scores", ignore_errors=True)
    project.run("evaluate", *arguments, "--out", out)
    [path] = out.glob("*-predictions.csv")
    return {row["file"]: row for row in csv.DictReader(path.read_text().splitlines())}, path.name.partition("-")[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ignored = shutil.ignore_patterns("outputs", "songbook", "requests", "predictions")
    project = Project(
        shutil.copytree(ROOT / "examples/tunes", tmp_path_factory.mktemp("own") / "tunes", ignore=ignored)
    )
    project.run("tunes.py", "songbook", "300")
    project.run("tunes.py", "requests", "3")
    project.run("experiment=tunes", "engine.precision=fp32", "log.tensorboard=false")
    return project


@pytest.fixture
def tunes(trained, tmp_path):
    return Project(shutil.copytree(trained.folder, tmp_path / "tunes", symlinks=True))


def test_files_and_folders_are_predicted_and_written_without_the_training_data(tunes):
    assert result(tunes.latest)["metrics"]["val/acc"] > 0.85
    held_out, _ = scored(tunes, "outputs/latest")
    (tunes.folder / "mixed/deep").mkdir(parents=True)
    for file in held_out:
        shutil.move(tunes.folder / "songbook" / file, tunes.folder / "mixed/deep")
    shutil.rmtree(tunes.folder / "songbook")
    (tunes.folder / "mixed/notes.txt").write_text("no tune")
    (tunes.folder / "mixed/wrong.TUNE").write_text("C H")
    for _ in range(2):  # the second time, the predictions lie among the inputs
        *rows, bad = rows_of(tunes, "outputs/latest", "mixed", "--out", "mixed/out", expect=2)
        assert [(Path(row["file"]).name, row["class"]) for row in rows] == [
            (f, r["class"]) for f, r in held_out.items()
        ]
    assert [row["score"] for row in rows] == pytest.approx([float(r["score"]) for r in held_out.values()], abs=1e-5)
    assert bad["error"].startswith("a tune needs notes")
    assert rows[0]["prediction"] == "mixed/out/deep/songbook-004.tune.predicted.tune"
    assert f"mode: {rows[0]['class']}\nconfidence:" in (tunes.folder / rows[0]["prediction"]).read_text()
    assert len(list((tunes.folder / "mixed/out").rglob("*"))) == len(rows) + 1


def test_a_prediction_replaces_neither_an_input_nor_another(tunes):
    (tunes.folder / "b").mkdir()
    for name in ("a.tune", "b/a.tune", "c.tune", "c.tune.predicted.tune"):
        (tunes.folder / name).write_text("C E G C")
    rows = rows_of(
        tunes, "outputs/latest", "a.tune", "b/a.tune", "c.tune", "c.tune.predicted.tune", "--out=.", expect=2
    )
    assert "is that of a.tune" in rows[1]["error"]
    assert "would replace the input" in rows[2]["error"]
    assert (tunes.folder / "c.tune.predicted.tune").read_text() == "C E G C"


@pytest.mark.parametrize("group", [[], ["data=tunes"]])
def test_another_folder_is_scored_whole_and_read_as_in_training(tunes, group):
    (tunes.folder / "requests/long.tune").write_text("mode: major\n" + "C# D# G# A# " * 9 + "C D E F G A B " * 9 + "C")
    rows, split = scored(tunes, "outputs/latest", *group, "data.path=requests")
    predicted = {Path(row["file"]).name: row["score"] for row in rows_of(tunes, "outputs/latest", "requests")}
    assert (split, {file: float(row["score"]) for file, row in rows.items()}) == ("all", pytest.approx(predicted))
    anew, _ = scored(tunes, "outputs/latest", *group, "data.path=requests", "data.length=auto")
    assert float(anew["long.tune"]["score"]) != pytest.approx(predicted["long.tune"])


def test_files_keep_their_split_when_one_is_added(tunes):
    before, _ = scored(tunes, "outputs/latest")
    shutil.copy(tunes.folder / "requests/requests-000.tune", tunes.folder / "songbook")
    assert scored(tunes, "outputs/latest")[0].keys() == before.keys()


def test_an_exported_file_reads_the_format_once_it_is_trusted(tunes):
    tunes.run("export", "outputs/latest", "--out", "model.onnx")
    expected = [row["score"] for row in rows_of(tunes, "outputs/latest", "requests")]
    with (tunes.folder / "tunes.py").open("a") as file:
        file.write("Path('imported').touch()\n")
    assert "data._target_: 'tunes.Tunes'" in tunes.refuse("predict", "model.onnx", "requests")
    assert not (tunes.folder / "imported").exists()
    rows = rows_of(tunes, "model.onnx", "requests", "--trust")
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_function_as_the_target(project, is_declared):
    (project.folder / "levels.py").write_text(LEVELS + ("load.file_reader = Reader\n" if is_declared else ""))
    (project.folder / "conf/data/levels.yaml").write_text("{_target_: levels.load, file: old.npy}")
    (project.folder / "conf/model/linear.yaml").write_text(
        "{_target_: torch.nn.Linear, in_features: 2, out_features: 2}"
    )
    old = 50 * np.random.default_rng(0).random((40, 2))
    for name, array in {"old": old, "new": np.concatenate([old, [[900, 0]]]), "one": old[0]}.items():
        np.save(project.folder / f"{name}.npy", array)
    project.run("data=levels", "model=linear", "engine.epochs=1", "engine.precision=fp32", "log.tensorboard=false")
    model = expt.load_model(project.latest)
    expected = float(model(torch.tensor(old[0] / old.max() + 1).float()).detach().softmax(0).max())
    [row] = rows_of(project, project.latest, "one.npy", *([] if is_declared else ["--reader", "levels.Reader"]))
    assert row["score"] == pytest.approx(expected)
    scores = json.loads(project.run("evaluate", project.latest, "data.file=new.npy", "--format", "json").out)
    assert scores["metrics"]["val/loss"] == pytest.approx(checkpoint(project.latest, "best.pt")["metrics"]["val/loss"])
    if is_declared:  # its file is never taken for a finished sample
        (project.folder / "levels.py").write_text(LEVELS)
        refusal = project.refuse("predict", project.latest, "one.npy", "--code", "present")
        assert "had a file_reader, but levels.load has none" in refusal


class Halving(expt.FileReader):
    def __init__(self, by):
        self.by = by

    def from_array(self, array):
        return array / self.by


class Halved(expt.Splits):
    file_reader = Halving

    def __init__(self, root="here", by=2, mirror="auto"):
        super().__init__(small.blobs(16), small.blobs(8, 1), num_classes=small.splits().num_classes)


def test_a_run_of_an_engine_is_given_its_reader(tmp_path):
    small.fit(tmp_path, model := small.mlp(), Halved())
    with pytest.raises(expt.ConfigError, match="pass a reader"):
        expt.Predictor(tmp_path, model=model)
    x = small.blobs(1).tensors[0]
    found = expt.Predictor(tmp_path, model=model, reader=Halving(2))(x[0]).output
    np.testing.assert_allclose(found, model(x / 2)[0].detach(), atol=1e-6)


def test_a_subclass_of_a_built_in_data_set_inherits_no_reader():
    class Mine(expt.data.GeneratedShapes):
        def __init__(self):
            super().__init__(4, 4, 4, num_points=8)

    assert (declared(Mine, "file_reader"), has_own_reader(Mine()), preprocessing_arguments(Mine)) == (None, False, [])
    assert declared(type("Further", (Halved,), {}), "file_reader") is Halving


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("preprocessing_arguments = ['scael']", "Did you mean scale?"),
        ("location_argument = 'foldr'", "Did you mean folder?"),
        ("arguments_outside_id = 'scale'", "Write ('scale',)"),
        ("file_reader = type('Reader', (expt.FileReader,), {'suffixes': '.a'})", "Write ('.a',)"),
    ],
)
def test_a_member_that_would_do_nothing_is_refused(project, member, message):
    (project.folder / "slip.py").write_text(f"import expt\ndef load(folder='a', scale=1): ...\nload.{member}")
    (project.folder / "conf" / "data" / "slip.yaml").write_text("_target_: slip.load")
    assert message in project.refuse("experiment=mine", "data=slip")


@pytest.mark.parametrize("name", ["CloudFolder", "ImageFolder", "Parts", "Survey", "ModelNet", "S3DIS"])
def test_a_subclass_may_name_the_members_of_a_built_in_data_set_again(name):
    base = getattr(expt.data, name)
    check_members(type("Mine", (base,), {"preprocessing_arguments": base.preprocessing_arguments}), "Mine")


def test_a_readers_arguments_come_from_the_config_its_defaults_or_the_settings():
    node = {"_target_": "mine.Halved"}
    assert preprocessing_arguments(Halved) == ["by"]
    assert reader_arguments(Halving, Halved, node) == {"by": 2}
    assert reader_arguments(Halving, Halved, node | {"_args_": ["there", 3]}) == {"by": 3}
    assert reader_arguments(Halving, expt.Splits, node, {"by": 4}) == {"by": 4}
    with pytest.raises(expt.ConfigError, match=r"Halving takes by, which the run's mine\.Halved was not given"):
        reader_arguments(Halving, expt.Splits, node)
    with pytest.raises(expt.ConfigError, match=r"must be a subclass of expt\.FileReader"):
        reader_arguments(np.load, Halved, node)


def test_settings_replace_only_auto_and_name_no_code():
    assert settled({"by": "auto"}, {"root": "/", "by": np.float32(3), "mirror": (1,)}, Halved) == {
        "by": 3,
        "mirror": [1],
    }
    assert settled({"_args_": ["there", "auto"]}, {"by": 3}, Halved) == {"_args_": ["there", 3]}
    with pytest.raises(expt.DataError, match="name a _target_"):
        settled({}, {"mirror": [{"_target_": "os.mkdir"}]}, Halved)
