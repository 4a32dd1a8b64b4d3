"""Fields of points other than normals and colours, other programs' layouts, and clouds in other units."""

import h5py
import numpy as np
import pytest

import expt
from expt.data import CloudFolder, Parts, Survey
from tests.datasets.folders import cloud, filled, put
from tests.formats import writers
from tests.harness import checkpoint, result

SMALL = "model.width=8", "model.stages=1", "model.neighbours=4", "engine.precision=fp32"


def room(number, scale=1):
    """Only the intensity tells the label."""
    random = np.random.RandomState(number)
    labels = random.randint(0, 2, 150)
    rows = np.column_stack([random.rand(150, 3) * scale, 3e4 + 900 * labels + random.randint(0, 300, 150), labels])
    return rows, writers.text("x,y,z,Intensity,class", *(",".join(map(repr, row)) for row in rows.tolist()))


def rooms(root, scale=1):
    for number in range(8):
        put(root, f"{'train' if number < 6 else 'test'}/{number}.csv", room(number, scale)[1])
    return str(root)


def test_a_named_field_is_standardised_by_the_training_split_alone(tmp_path):
    data = Parts(rooms(tmp_path), features=["intensity"], val_fraction=0)
    training = np.concatenate([room(number)[0][:, 3] for number in range(6)])
    np.testing.assert_allclose(data.settings["feature_scales"], [[training.mean(), training.std()]])
    expected = (room(6)[0][:, 3:4] - training.mean()) / training.std()
    np.testing.assert_allclose(data.datasets["test"][0]["x"], expected, atol=1e-6)


def test_a_field_that_is_left_out_is_mentioned_at_each_start(tmp_path, caplog):
    rooms(tmp_path)
    for _ in range(2):
        caplog.clear()
        Parts(str(tmp_path))
        assert (
            "(and 7 more): not used: intensity; to give the model such a field, add 'data.features=[intensity]'"
            in caplog.text
        )
    with pytest.raises(expt.DataError, match=r"no field range, which data\.features asks for: it has intensity"):
        Parts(str(tmp_path), features=["range"])


def test_a_field_reaches_the_model_in_training_prediction_and_evaluation(project):
    rooms(project.folder / "rooms")
    length = "engine.max_steps=40", "engine.eval_every_epochs=40", "ckpt.every_epochs=40", "optim.lr=0.02"
    project.run("data=parts", "data.path=rooms", "data.features=[intensity]", *SMALL, *length)
    assert result(project.latest)["metrics"]["test/acc"] > 0.95
    rows, content = room(20)
    is_bright = rows[:, 4] == 1  # which would be centred if the statistics were the new data's
    lines = np.array(content.splitlines()[1:])[is_bright]
    path = put(project.folder, "new/bright.csv", b"\n".join([content.splitlines()[0], *lines]))
    assert expt.Predictor(project.latest)(path).labels.mean() > 0.95
    assert expt.evaluate(project.latest, f"data.path={path.parent}").metrics["all/acc"] > 0.95


def test_one_missing_normal_does_not_cost_the_others(tmp_path, caplog):
    filled(tmp_path, kind="binary.pcd")
    s = cloud(0, 0)
    s.normals[3] = np.nan
    put(tmp_path, "flat thing/0.pcd", writers.pcd(s, "binary"))
    data = CloudFolder(str(tmp_path), None)
    np.testing.assert_allclose(data.datasets["train"][0]["normal"], np.nan_to_num(s.normals), atol=1e-6)
    assert "0.pcd: the normal of 1 point(s) is NaN or missing, and became zero" in caplog.text


def test_a_run_keeps_the_features_that_it_began_with(project):
    filled(project.folder / "data", kind="a.csv")
    path = put(project.folder, "data/pôle/0.csv", writers.text(*cloud(1, 0).rows("points", "colours")))
    run = "data=cloud_folder", "data.path=data", "data.num_points=16", "model=pointnet_small", "engine.batch_size=8"
    project.run(*run, "engine.epochs=1")
    first = project.latest
    path.write_bytes(writers.written("a.csv", cloud(1, 0)))
    assert "keeps data.features=['colour']" in project.run(*run, "engine.epochs=2", f"ckpt.resume={first}").err
    assert checkpoint(project.latest)["data_settings"] == {"features": ["colour"]}
    assert "has changed" not in project.run(*run, "engine.epochs=1").err
    assert "The result is the same" in project.run("rerun", first).out
    project.run(*run, "engine.epochs=1", "ckpt.resume=never")
    assert checkpoint(project.latest)["data_settings"] == {"features": ["normal", "colour"]}


def test_pointcepts_and_shapenets_layouts_give_the_data_of_plain_files(tmp_path):
    for number in range(4):
        s, split = cloud(0, number), "train" if number else "val"
        arrays = {"coord": s.points, "color": s.colours, "normal": s.normals, "segment": s.labels}
        put(tmp_path, f"plain/{split}/{number}.npz", writers.written("a.npz", s))
        for name, array in (arrays | {"instance": s.labels + 7}).items():
            put(tmp_path, f"pointcept/{split}/{number}/{name}.npy", writers.npy(array))
        put(tmp_path, f"shapenet/{split}/points/{number}.pts", writers.text(*s.rows("points", "normals", "colours")))
        put(tmp_path, f"shapenet/{split}/points_label/{number}.seg", writers.text(*s.labels))
    found = [Parts(str(tmp_path / name)) for name in ("plain", "pointcept", "shapenet")]
    assert {(data.fingerprint, len(data.datasets["train"])) for data in found} == {(found[0].fingerprint, 3)}


def test_exports_beside_other_files_are_not_counted_twice(tmp_path, caplog):
    expected = CloudFolder(filled(tmp_path), 8).fingerprint
    put(tmp_path, "pôle/0.asc", writers.written("a.xyz", cloud(1, 0)))
    assert CloudFolder(str(tmp_path), 8).fingerprint == expected
    assert "0.asc" in caplog.text
    assert CloudFolder(str(tmp_path), 8, pattern="*.*").fingerprint != expected


@pytest.mark.parametrize(("scale", "fault"), [(3000, "holds no neighbour"), (0.003, "voxels of"), (0.5, None)])
def test_sizes_that_do_not_suit_the_clouds_units_are_mentioned_with_ones_that_do(project, scale, fault):
    rooms(project.folder / "rooms", scale)
    run = "data=scenes", "data.path=rooms", *SMALL, "engine.max_steps=1"
    output = project.run(*run).err
    assert ("units wide" in output) == bool(fault)
    if fault:
        assert fault in output
        remedy = output.partition("For these units, try ")[2].splitlines()[0].split()
        assert "units wide" not in project.run(*run, *remedy).err


def test_class_lists_that_lie_equally_high_must_agree(tmp_path):
    for split, names in {"train": b"floor\nwall", "val": b"wall\nfloor"}.items():
        put(tmp_path, f"{split}/a.xyz", b"1 2 3 0\n4 5 6 1\n")
        put(tmp_path, f"{split}/classes.txt", names)
    with pytest.raises(expt.DataError, match=r"train/classes\.txt and val/classes\.txt name different classes"):
        expt.data.Parts(str(tmp_path))


@pytest.mark.parametrize("kind", [Parts, Survey])
@pytest.mark.parametrize(
    ("names", "ignored", "is_refused"),
    [
        ("Classes\nfloor\nwall", -1, True),
        ("# Classes\nfloor\nwall", -1, False),
        ("0,floor\n1,wall\n2,door", -1, False),
        ("floor\nwall\nunlabelled", 2, False),
        ("floor\nwall\ndoor\nwindow", -1, False),
    ],
)
def test_one_name_more_than_the_labels_use_may_be_a_title(tmp_path, kind, names, ignored, is_refused):
    rooms(tmp_path)
    put(tmp_path, "classes.txt", names.encode())
    data = kind(str(tmp_path), ignore_index=ignored)
    assert (data.untrainable is not None) == is_refused
    assert is_refused or data.class_names[:2] == ["floor", "wall"]


def test_a_title_in_the_class_list_stops_training_but_not_an_evaluation(project):
    rooms(project.folder / "rooms")
    run = "data=scenes", f"data.path={project.folder / 'rooms'}", *SMALL, "engine.max_steps=1"
    put(project.folder, "rooms/classes.txt", b"floor\nwall\ndoor")
    assert "has 3 names, but the labels run only from 0 to 1. If its first line, 'floor'" in project.refuse(*run)
    put(project.folder, "rooms/classes.txt", b"0,floor\n1,wall\n2,door")
    project.run(*run)
    put(project.folder, "rooms/classes.txt", b"floor\nwall\ndoor")
    assert "test/acc" in expt.evaluate(project.latest).metrics


def test_a_title_in_the_class_list_of_hdf5_files(tmp_path):
    with h5py.File(tmp_path / "clouds.h5", "w") as file:
        file["data"], file["label"] = np.random.RandomState(0).rand(8, 20, 3), np.arange(8) % 2
    put(tmp_path, "shape_names.txt", b"Shapes\nbed\nchair")
    assert "'Shapes', is a title" in str(CloudFolder(str(tmp_path), 16).untrainable)


def test_a_last_column_of_many_values_is_a_label_only_by_name(tmp_path):
    put(tmp_path, "a.xyz", b"".join(b"%d.5 2 3 %d\n" % (2 * row, row) for row in range(100)))
    with pytest.raises(expt.DataError, match=r"100 values.*'data\.columns=\[x,y,z,label\]'.*intensity"):
        expt.data.Parts(str(tmp_path))
    assert len(expt.data.Parts(str(tmp_path), columns=["x", "y", "z", "label"]).class_names) == 100
