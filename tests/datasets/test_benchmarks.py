"""The benchmarks' layouts. Only one scan of SemanticKITTI is real."""

import pickle
import shutil

import numpy as np
import pytest

import expt
from expt.data import S3DIS, Parts, ScanNet, SemanticKITTI, ShapeNetPart, sample_reader
from expt.formats import read_shape
from expt.formats.fields import NO_LABEL
from expt.formats.tree import FileTree
from tests.datasets import benchmarks as written, copies


def files(data, split):
    return data.datasets[split].files


def labels_for_viewing(kind, path):
    labels = kind.file_reader().shape(FileTree(path.parent), path.name).fields["label"]
    return np.where(labels == NO_LABEL, -1, labels).tolist()


@pytest.mark.parametrize("form", ["raw", "prepared", "zip"])
def test_s3dis_holds_out_an_area_and_chooses_on_rooms_of_the_others(tmp_path, form):
    root = written.s3dis(tmp_path / "s", prepared=form == "prepared")
    data = S3DIS(str(copies.zipped(root) if form == "zip" else root), test_area=3)
    assert ["Area_3/" in file for file in files(data, "test")] == [True, True]
    assert [len(data.datasets[split]) for split in ("train", "val")] == [5, 5]
    assert not any("Area_3" in file for file in files(data, "train") + files(data, "val"))
    (table, labels), sample = written.room(3, 1), data.datasets["test"][0]
    assert sample["original_y"].tolist() == labels.tolist()
    np.testing.assert_allclose(sample["pos"], table[:, :3] - table[:, :3].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(sample["colour"], table[:, 3:] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "colour"),
    [
        (b"22.350 6.692 3.048 185\x10187 182", [185, 187, 182]),
        (b"22.350 6.692 3.048 167.\x1000000 175.000000 177.000000", [167, 175, 177]),
        (b"22.350 6.692 3.048 185187 182", None),
    ],
)
def test_a_faulty_line_of_s3dis_is_mended_or_left_out_and_named(tmp_path, caplog, line, colour):
    path = written.s3dis(tmp_path, areas=[1, 5]) / "Area_5/office_1/Annotations/ceiling_1.txt"
    path.write_bytes(line + b"\r\n" + path.read_bytes())
    sample = S3DIS(str(tmp_path)).datasets["test"][0]
    assert len(sample["y"]) == written.POINTS + bool(colour)
    assert colour is None or (sample["colour"][0] * 255).round().tolist() == colour
    assert "ceiling_1.txt: line 1: it is damaged" in caplog.text


def test_a_raw_room_needs_only_its_objects_and_goes_by_its_own_file(tmp_path):
    area = written.s3dis(tmp_path, areas=[1, 5]) / "Area_5"
    (area / "office_1/office_1.txt").rename(area / "office_1/of_fice_1.txt")  # as Area_6's copy_Room_1.txt
    (area / "office_2/office_2.txt").unlink()
    data = S3DIS(str(tmp_path))
    assert files(data, "test") == ["Area_5/office_1/of_fice_1.txt", "Area_5/office_2/Annotations"]
    assert [len(data.datasets["test"][at]["y"]) for at in range(2)] == [written.POINTS] * 2
    shutil.rmtree(area / "office_1/Annotations")
    with pytest.raises(expt.DataError, match="neither a folder Annotations"):
        S3DIS(str(tmp_path))


def test_s3dis_refuses_what_is_not_the_release(tmp_path):
    with pytest.raises(expt.DataError, match="no file of S3DIS"):
        S3DIS(str(tmp_path))
    root = written.s3dis(tmp_path / "aligned", areas=[1, 2])
    with pytest.raises(expt.DataError, match="no rooms of Area_5"):
        S3DIS(str(root))
    (root / "Area_1/office_1/Annotations/wall_1.txt").write_text("1 2 3\n" * 9)
    with pytest.raises(expt.DataError, match=r"wall_1\.txt: line 4: expected x y z r g b"):
        S3DIS(str(root), test_area=2)
    shutil.copytree(root, tmp_path / "unaligned")
    with pytest.raises(expt.DataError, match="one sample twice"):
        S3DIS(str(tmp_path), test_area=2)


def test_a_file_on_its_own_has_the_labels_that_lie_around_it(tmp_path):
    room = written.s3dis(tmp_path / "s", areas=[1]) / "Area_1/office_1/office_1.txt"
    assert labels_for_viewing(S3DIS, room) == written.room(1, 1)[1][::-1].tolist()
    scan = written.semantickitti(tmp_path / "k") / "dataset/sequences/08/velodyne/000000.bin"
    assert labels_for_viewing(SemanticKITTI, scan)[:8] == list(written.KITTI.values())
    shape = written.shapenet_part(tmp_path / "p", normals=False) / "03001627/points/1f0.pts"
    assert labels_for_viewing(ShapeNetPart, shape)[:4] == [12, 13, 14, 15]


@pytest.mark.parametrize("prepared", [False, True])
def test_scannet_has_the_official_split_the_20_classes_and_the_true_colours(tmp_path, prepared):
    data = ScanNet(str(written.scannet(tmp_path, prepared=prepared) / ("" if prepared else "scans")))
    assert {split: len(dataset) for split, dataset in data.datasets.items()} == {"train": 8, "val": 2}
    (_, colours, codes), sample = written.scan("scene0011_00"), data.datasets["val"][0]
    assert sample["y"].tolist() == [written.NYU40[code] for code in codes]
    assert (sample["colour"] * 255).round().tolist() == colours.tolist()
    assert (data.num_classes, data.class_names[12]) == (20, "desk")


def test_scannet_without_its_lists_is_split_by_scene(tmp_path):
    data = ScanNet(str(written.scannet(tmp_path, lists=False)))
    train, val = ({file.split("/")[1][:9] for file in files(data, split)} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (4, 1, set())
    assert "held out in place of the official ones" in data.postponed["partial_benchmark"]
    (tmp_path / "scannetv2_val.txt").write_text("scene0011_00")
    with pytest.raises(expt.DataError, match=r"Add scannetv2_train\.txt"):
        ScanNet(str(tmp_path))


def test_the_colours_of_a_label_mesh_are_never_features(tmp_path):
    root = str(written.scannet(tmp_path, colours=False))
    with pytest.raises(expt.DataError, match="only the label meshes"):
        ScanNet(root)
    for data in (ScanNet(root, features="auto"), ScanNet(root, features=[]), Parts(root, pattern="*.ply")):
        assert data.datasets["train"][0].keys() == {"pos", "y"}
    with pytest.raises(expt.DataError, match="colours show the labels"):
        Parts(root, pattern="*.ply", features=["colour"])
    mesh = tmp_path / "scans/scene0011_00/scene0011_00_vh_clean_2.labels.ply"
    for target in ("Parts", "ScanNet"):  # as `expt predict` reads
        with pytest.raises(expt.DataError, match="colours show the labels"):
            sample_reader({"_target_": f"expt.data.{target}", "features": ["colour"]}).read(mesh)


def test_a_label_mesh_is_told_by_its_content_and_takes_the_colours_of_its_twin(tmp_path):
    points, colours, codes = written.scan("scene0011_00")
    anew = "int", "<i4"
    for content, is_spoiled in [
        (written.mesh(points, written.painted(codes), codes, anew), True),
        (written.mesh(points, written.painted(codes + 100), codes), True),
        (written.mesh(points, written.painted(codes + 100), codes, anew), False),
        (written.mesh(points, colours, codes), False),
    ]:
        assert isinstance(read_shape("any.ply", content).fields["colour"], expt.DataError) == is_spoiled
    mesh = written.scannet(tmp_path) / "scans/scene0011_00/scene0011_00_vh_clean_2.labels.ply"
    assert (
        ScanNet.file_reader(features=["colour"]).read(mesh).sample["colour"] * 255
    ).round().tolist() == colours.tolist()
    with pytest.raises(expt.DataError, match="use data=scannet"):
        Parts(str(tmp_path), pattern="*.ply")


def test_semantickitti_is_read_on_demand_in_its_sequences(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPT_CACHE", str(tmp_path / "cache"))
    data = SemanticKITTI(str(written.semantickitti(tmp_path / "k")))
    assert [file.split("/")[2] for file in files(data, "train")] == [f"{n:02}" for n in range(11) if n != 8]
    assert list(data.datasets) == ["train", "val"]
    (table, codes), sample = written.sweep(8, 0), pickle.loads(pickle.dumps(data.datasets["val"]))[0]
    assert sample["y"].tolist() == [written.KITTI[code] for code in codes]
    assert sample["pos"].tolist() == table[:, :3].tolist()
    [(mean, deviation)] = data.settings["feature_scales"]
    np.testing.assert_allclose(sample["x"][:, 0] * deviation + mean, table[:, 3], atol=1e-6)
    assert not (tmp_path / "cache").exists()


def test_semantickitti_names_files_that_are_cut_off_before_training(tmp_path):
    sequences = written.semantickitti(tmp_path) / "dataset/sequences"
    (sequences / "03/labels/000000.label").write_bytes(bytes(40))
    (sequences / "04/labels/000000.label").unlink()
    with pytest.raises(expt.DataError, match=r"(?s)has 10\n.*04/velodyne/000000\.bin: its \.label file is missing"):
        SemanticKITTI(str(tmp_path))
    assert len(SemanticKITTI(str(tmp_path), skip_bad_files=True).datasets["train"]) == 8


def test_a_real_scan_of_semantickitti(real_data):
    data = SemanticKITTI(str(real_data / "formats/semantickitti"))
    sample = data.datasets["train"][0]
    codes = np.fromfile(real_data / "formats/semantickitti/sequences/00/labels/000000.label", "<u2")[::2]
    road = sample["y"] == data.class_names.index("road")
    assert road.tolist() == np.isin(codes, [40, 60]).tolist()
    assert np.median(sample["pos"][road, 2]) == pytest.approx(-1.73, abs=0.15)  # the sensor's height


def test_both_editions_of_shapenet_part_give_the_same_parts(tmp_path):
    plain, with_normals = (ShapeNetPart(str(written.shapenet_part(tmp_path / str(n), n))) for n in (False, True))
    assert [len(each) for each in plain.datasets.values()] == [6, 3, 6]
    assert (plain.num_classes, plain.class_names[12], plain.class_names[49]) == (50, "chair_1", "table_3")
    for index, category in enumerate([0, 4, 4, 15, 15, 15]):
        first, second = plain.datasets["test"][index], with_normals.datasets["test"][index]
        assert (first["y"].tolist(), first["category"]) == (second["y"].tolist(), category)
        assert second.keys() - first.keys() == {"normal"}


def test_shapenet_part_refuses_foreign_parts_and_missing_lists(tmp_path):
    written.shapenet_part(tmp_path)
    shutil.copy(tmp_path / "03001627/1f0.txt", tmp_path / "02691156/0f0.txt")
    with pytest.raises(expt.DataError, match="label 12, but those of airplane are 0 to 3"):
        ShapeNetPart(str(tmp_path))
    shutil.rmtree(tmp_path / "train_test_split")
    with pytest.raises(expt.DataError, match="lacks train_test_split"):
        ShapeNetPart(str(tmp_path))
