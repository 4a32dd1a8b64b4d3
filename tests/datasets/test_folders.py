"""Folders of clouds, of labelled points and of images."""

import io
import os
import pickle
import shutil
import struct
import unicodedata
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import expt
from expt.data import CloudFolder, ImageFolder, ModelNet, Parts, pack_clouds, sample_reader
from expt.datasets.sample_readers import CloudReader, ImageReader
from expt.formats.image import read_image
from tests.configs import config_of
from tests.datasets.folders import CLASSES, cloud, encoded, filled, put
from tests.formats import writers


def sizes(data):
    return {split: len(dataset) for split, dataset in data.datasets.items()}


def everything(data):
    return {split: list(dataset) for split, dataset in data.datasets.items()}


@pytest.mark.parametrize(
    "layout", ["{split}/{name}/{number}", "my scans/{name}/{split}/day 1/{number}", "{split}ing/{name}/é {number}"]
)
@pytest.mark.parametrize("as_zip", [False, True])
def test_every_layout_gives_the_same_data(tmp_path, layout, as_zip):
    expected = CloudFolder(filled(tmp_path / "clean", "{name}/{split}/{number}"), 32)
    assert (sizes(expected), expected.class_names) == ({"train": 12, "val": 2, "test": 6}, CLASSES)
    path = filled(tmp_path / "other", layout, "big.ply")
    for file in list((tmp_path / "other").rglob("*.ply"))[::2]:  # as another system would name it
        put(tmp_path, unicodedata.normalize("NFD", str(file.with_suffix(".PLY"))), file.read_bytes())
        file.unlink()
    for litter in (".DS_Store", "__MACOSX/train/x/._1.ply", "train/Thumbs.db", "README.txt", "train/x/a.mtl"):
        put(tmp_path / "other", litter, b"\0junk")
    found = CloudFolder(shutil.make_archive(path, "zip", path) if as_zip else path, 32)
    np.testing.assert_equal(everything(found), everything(expected))
    assert found.class_names == CLASSES


def test_without_split_folders_each_class_is_split_by_a_fixed_rule(tmp_path):
    data = CloudFolder(filled(tmp_path), 8, test_fraction=0.2)
    assert data.datasets["test"].files == [f"{name}/{number}.csv" for name in CLASSES for number in (2, 7)]
    assert data.datasets["val"].files == [f"{name}/5.csv" for name in CLASSES]
    assert sizes(data)["train"] == 14
    assert [sample["y"] for sample in data.datasets["test"]] == [0, 0, 1, 1]
    assert sizes(CloudFolder(str(tmp_path), 8, val_fraction=0, test_fraction=0)) == {"train": 20}


@pytest.mark.parametrize("layout", ["{name}/{number}", "{split}/{name}/{number}", "{name}/{split}/{number}"])
def test_a_class_may_be_called_train(tmp_path, layout):
    filled(tmp_path, layout)
    for folder in list(tmp_path.rglob("pôle")):
        folder.rename(folder.with_name("train"))
    data = CloudFolder(str(tmp_path), 8)
    assert data.class_names == ["flat thing", "train"]
    assert sizes(data)["test"] == (6 if "split" in layout else 2)


def test_a_val_folder_is_used_as_it_is_and_classes_can_be_fixed(tmp_path):
    filled(tmp_path, "{split}/{name}/{number}")
    (tmp_path / "test").rename(tmp_path / "Validation")
    data = CloudFolder(str(tmp_path), 8, class_names=["other", *CLASSES[::-1]])
    assert (sizes(data), data.datasets["val"][0]["y"]) == ({"train": 14, "val": 6}, 2)
    with pytest.raises(expt.DataError, match="'pôle', which is not among"):
        CloudFolder(str(tmp_path), 8, class_names=CLASSES[:1])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "does not exist"),
        (["a/1.e57"], "holds no file that ends in"),
        (["1.xyz", "2.xyz"], "a folder for each of two or more classes"),
        (["a/train/1.xyz", "b/2.xyz"], "a/train/1.xyz belongs to a split but b/2.xyz to none"),
        (["test/a/1.xyz", "test/b/1.xyz"], "no train split"),
    ],
)
def test_a_folder_that_makes_no_sense(tmp_path, names, cause):
    for name in names:
        put(tmp_path / "data", name, b"1 2 3\n4 5 6")
    with pytest.raises(expt.DataError, match=cause):
        CloudFolder(str(tmp_path / "data"))


def test_all_bad_files_are_listed_and_skipping_them_is_a_choice(tmp_path, caplog):
    expected = CloudFolder(filled(tmp_path), 8)
    for number in range(60):
        put(tmp_path, f"pôle/bad {number}.xyz", b"1 2 3\n\n4 nan 6")
    (tmp_path / "pôle" / "gone.ply").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pôle" / "pipe.ply")
    with pytest.raises(
        expt.DataError, match=r"(?s)62 file.*gone\.ply: it cannot be read.*skip_bad_files=true"
    ) as error:
        CloudFolder(str(tmp_path), 8)
    assert str(error.value).count(".xyz: line 3: a coordinate is not a finite number") == 60
    for _ in range(2):  # from the cache too
        caplog.clear()
        assert CloudFolder(str(tmp_path), 8, skip_bad_files=True).fingerprint == expected.fingerprint
        assert "bad 59.xyz: line 3" in caplog.text


def test_features_are_used_where_every_file_has_them(tmp_path, caplog):
    data = CloudFolder(filled(tmp_path), 8)
    assert (data.settings, data.find_in_channels(expt.Transforms())) == ({"features": ["normal", "colour"]}, 9)
    put(tmp_path, "pôle/0.csv", writers.text(*cloud(1, 0).rows("points", "colours")))
    changed = CloudFolder(str(tmp_path), 8)
    assert changed.datasets["train"][0].keys() == {"pos", "colour", "y"}
    assert "normals (pôle/0.csv has not)" in caplog.text
    assert changed.fingerprint != data.fingerprint
    with pytest.raises(expt.DataError, match=r"0\.csv: it has no normals"):
        CloudFolder(str(tmp_path), 8, features=["normal"])


def test_an_archive_writes_nothing_and_unpacks_no_more_than_the_limit(tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "data" / "a", "zip", filled(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        for name in ("../../escaped.xyz", "pôle/../../../escaped.xyz", "pôle\\..\\..\\..\\escaped.xyz"):
            file.writestr(name, "1 2 3\n4 5 6")
        file.writestr("pôle/bomb.xyz", "1 2 3\n" * 10**5)
    monkeypatch.setattr(expt.formats.limits, "MOST_BYTES", 10**5)
    with pytest.raises(expt.DataError, match=r"(?s)1 file.*bomb\.xyz: it unpacks to 600,000 bytes"):
        CloudFolder(archive)
    assert sum(sizes(CloudFolder(archive, skip_bad_files=True)).values()) == 20
    assert [str(path) for path in tmp_path.rglob("*") if path.is_file()] == [archive]


def test_a_data_set_is_not_copied_into_a_spawned_worker(tmp_path):
    dataset = CloudFolder(filled(tmp_path), 4096).datasets["train"]
    content = pickle.dumps(dataset)
    assert len(content) < 4096
    np.testing.assert_equal(pickle.loads(content)[3], dataset[3])


def put_hdf5(path, count):
    with h5py.File(path, "w") as file:
        file["data"] = np.stack([cloud(number % 2, number).points[:60] for number in range(count)]).astype("f4")
        file["label"], file["mask"] = np.arange(count) % 2, np.zeros((count, 60))


def test_hdf5_as_scanobjectnn_ships_it(tmp_path):
    for edition in ("objectdataset", "objectdataset_augmentedrot_scale75"):
        put_hdf5(tmp_path / f"training_{edition}.h5", 20 if "75" in edition else 30)
        put_hdf5(tmp_path / f"test_{edition}.h5", 4)
    with pytest.raises(expt.DataError, match=r"two versions of the same clouds.*data\.pattern"):
        CloudFolder(str(tmp_path))
    data = CloudFolder(str(tmp_path), 60, up="y", pattern="*scale75.h5")
    assert (sizes(data), data.class_names) == ({"train": 18, "val": 2, "test": 4}, ["0", "1"])
    sample = data.datasets["test"][3]
    expected = expt.formats.geometry.to_unit_sphere(cloud(1, 3).points[:60])[:, [0, 2, 1]] * [-1, 1, 1]
    np.testing.assert_allclose(sample["pos"], expected, atol=1e-6)
    assert sample["y"] == 1
    put(tmp_path, "shape_names.txt", b"bag\r\nbin\r\nbox\r\n")
    alone = CloudFolder(str(tmp_path / "training_objectdataset.h5"))
    assert (sizes(alone), alone.class_names) == ({"train": 26, "val": 4}, ["bag", "bin", "box"])


def test_labels_in_a_column_an_array_or_a_seg_file(tmp_path):
    kinds = ["a.csv", "a.xyz", "a.npz", "big.ply", "compressed.pcd"]
    found = [Parts(filled(tmp_path / kind, "{split}/{name} {number}", kind)) for kind in kinds]
    filled(tmp_path / "seg", "{split}/{name} {number}", "a.txt")
    for path in list((tmp_path / "seg").rglob("*.txt")):
        name, number = path.stem.rsplit(" ", 1)
        path.with_suffix(".SEG").write_bytes(writers.text(*cloud(CLASSES.index(name), int(number)).labels))
    found.append(Parts(shutil.make_archive(tmp_path / "seg", "zip", tmp_path / "seg")))
    assert len({data.fingerprint for data in found}) == 1
    assert (sizes(found[0]), found[0].class_names) == ({"train": 13, "val": 1, "test": 6}, list("0123"))
    sample = found[0].datasets["test"][5]
    assert sample["original_y"].tolist() == sample["y"].tolist() == cloud(1, 9).labels.tolist()
    assert "inverse" not in found[0].datasets["train"][0]


def test_labels_that_do_not_fit(tmp_path):
    points = b"0 0 0\n1 1 1\n"
    files = {"a.xyz": points, "b.xyz": points, "b.seg": b"1", "c.xyz": points, "c.seg": b"1\nleg"}
    files |= {"d.xyz": b"0 0 0 1\n1 1 1 0.5", "e.xyz": b"0 0 0 1\n1 1 1 255", "classes.txt": b"leg\ntop\n"}
    for name, content in files.items():
        put(tmp_path, name, content)
    causes = "a.xyz: it has no labels", "b.seg has 1 labels", "c.seg: line 2", "label 0.5", "label 255.*ignore_index"
    with pytest.raises(expt.DataError, match="(?s)" + ".*".join(causes)):
        Parts(str(tmp_path))
    data = Parts(str(tmp_path), ignore_index=255, skip_bad_files=True)
    assert (data.class_names, data.datasets["train"][0]["y"].tolist()) == (["leg", "top"], [1, 255])


def test_a_scene_keeps_its_metres_far_from_the_origin(tmp_path):
    points = np.random.RandomState(0).rand(50, 3) * 30
    put(tmp_path, "a.npz", writers.npz(points=points + np.array([5e5, 5e6, 300]), labels=np.ones(50)))
    pos = Parts(str(tmp_path), normalise="centre").datasets["train"][0]["pos"]
    np.testing.assert_allclose(pos, points - points.mean(axis=0), atol=2e-6)


def test_packing_keeps_every_field():
    samples = [
        {"pos": np.full((n, 3), n, "f4"), "mask": torch.ones(n), "y": n, "id": f"c{n}", "boxes": np.ones((n + 1, 2))}
        | {"inverse": np.arange(5) % n, "pose": np.eye(3), "other": None}
        for n in (3, 2)
    ]
    batch = pack_clouds(samples)
    assert (batch["pos"][:, 0].tolist(), len(batch["mask"]), batch["pose"].shape) == ([3, 3, 3, 2, 2], 5, (2, 3, 3))
    assert [batch[name].tolist() for name in ("offsets", "y", "original_offsets")] == [[3, 5], [3, 2], [5, 10]]
    assert batch["inverse"].tolist() == [0, 1, 2, 0, 1, 3, 4, 3, 4, 3]
    assert (batch["id"], list(map(len, batch["boxes"])), batch["other"]) == (["c3", "c2"], [4, 3], [None, None])
    with pytest.raises(expt.DataError, match="same fields"):
        pack_clouds([samples[0], {"pos": samples[1]["pos"]}])


@pytest.mark.parametrize(
    ("option", "kind", "make"),
    [("cloud_folder", "a.csv", CloudFolder), ("parts", "a.npz", Parts), ("image_folder", "a.png", ImageFolder)],
)
def test_one_file_alone_gives_the_data_sets_sample(tmp_path, option, kind, make):
    data = make(filled(tmp_path / "data", kind=kind))
    expected, source = data.datasets["test"][1], tmp_path / "data" / data.datasets["test"].files[1]
    path = source.rename(tmp_path / f"another name{source.suffix.upper()}")
    shutil.rmtree(tmp_path / "data")
    reader = sample_reader(config_of(f"data={option}", "data.path=gone")["data"] | data.settings)
    np.testing.assert_equal(
        reader.read(path).sample, {k: v for k, v in expected.items() if k not in ("y", "original_y")}
    )


@pytest.mark.slow
def test_the_real_meshes_give_modelnets_samples(real_data, tmp_path):
    for name in ("chair", "sofa"):
        for path in (sorted((real_data / "ModelNet10" / name / split).iterdir())[0] for split in ("train", "test")):
            put(tmp_path, path.relative_to(real_data), path.read_bytes())
    expected = everything(ModelNet(10, str(tmp_path), download=False))
    np.testing.assert_equal(everything(CloudFolder(str(tmp_path))), expected)
    reading = sample_reader(config_of("data=modelnet10")["data"]).read(path)
    np.testing.assert_equal(reading.sample["pos"], expected["test"][1]["pos"])
    with pytest.raises(expt.ConfigError, match=r"how expt\.Splits turns a file"):
        sample_reader({"_target_": "expt.Splits"})


@pytest.mark.slow
def test_the_real_parts(real_data):
    data = Parts(str(real_data / "psb-parts"))
    assert (sizes(data), data.num_classes, data.class_names[0]) == (
        {"train": 86, "val": 10, "test": 24},
        22,
        "airplane_body",
    )
    assert len({name.split("_")[0] for name in data.datasets["val"].files}) == 6
    stored = np.load(real_data / "psb-parts" / data.datasets["test"].files[7])
    np.testing.assert_array_equal(data.datasets["test"][7]["original_y"], stored["labels"])


GREY = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)


def turned_with_a_note():
    (exif := Image.Exif())[0x0112] = 6
    return encoded(np.rot90(GREY), exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        *(encoded(GREY, form) for form in ("PNG", "BMP", "GIF", "TIFF", "PPM")),
        encoded(GREY, "WEBP", lossless=True),
        encoded(GREY.astype(np.uint16) * 257),
        encoded(GREY / np.float32(255), "TIFF"),
        encoded(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
        encoded(np.dstack([0 * GREY, 255 - GREY])),  # black ink on nothing
        turned_with_a_note(),
    ],
    ids=range(11),
)
def test_images_as_people_save_them(content):
    for channels in (1, 3):
        np.testing.assert_array_equal(ImageReader(8, channels).pixels_of(read_image(content)), [GREY] * channels)


def test_how_an_image_becomes_square():
    content = encoded(np.repeat([[50] * 8 + [200] * 32 + [50] * 8], 16, axis=0).astype(np.uint8))
    crop, pad, stretch = (
        ImageReader(12, 1, fit).pixels_of(read_image(content))[0] for fit in ("crop", "pad", "stretch")
    )
    assert (crop == 200).all()
    assert pad[:, 6].tolist() == [0] * 4 + [200] * 4 + [0] * 4
    assert stretch[0, [0, 6]].tolist() == pytest.approx((50, 200), abs=3)


def claiming_png(side):
    content = bytearray(encoded(GREY))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def test_bad_images_are_listed(tmp_path):
    filled(tmp_path, kind="a.png")
    photo = encoded(Image.open(io.BytesIO(encoded(GREY))).resize((99, 99)), "JPEG")
    bad = {"a.jpg": photo[:-200], "b.png": b"", "c.jpg": b"<html>", "d.png": claiming_png(11_000)}
    for name, content in (bad | {"e.png": claiming_png(10**6), "fine.JPEG": photo}).items():
        put(tmp_path, f"pôle/{name}", content)
    with pytest.raises(expt.DataError, match=r"(?s)5 file.*cut off.*empty.*a web page.*limit.*limit"):
        ImageFolder(str(tmp_path), 16)


def test_a_reading_process_that_is_killed_gets_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(CloudReader, "shape", lambda *_: os._exit(1))
    with pytest.raises(expt.DataError, match="died, perhaps for lack of memory"):
        CloudFolder(filled(tmp_path, "{name}/{split}/{number}"), 32)


def test_class_names_may_be_an_array():
    assert expt.Splits([(0, 0)], class_names=np.array(["a", "b"])).class_names == ["a", "b"]
