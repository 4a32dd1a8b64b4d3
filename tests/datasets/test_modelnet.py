import functools
import multiprocessing
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial import cKDTree

import expt
from expt.data import ModelNet
from tests.datasets import copies
from tests.harness import result


def load(root, **arguments):
    return ModelNet(**{"root": str(root), "num_points": 64, "download": False} | arguments)


def arrays(dataset):
    return np.stack([sample["pos"] for sample in dataset]), [sample["y"] for sample in dataset]


PACKAGINGS = {
    "npy": copies.folders,
    "xyz": functools.partial(copies.folders, suffix=".xyz"),
    "off": functools.partial(copies.folders, suffix=".off"),
    "hdf5": copies.hdf5,
    "resampled": copies.resampled,
}


@pytest.mark.parametrize("form", ["folder", "zip", "root itself"])
@pytest.mark.parametrize("packaging", PACKAGINGS)
def test_every_packaging_gives_the_same_upright_clouds(tmp_path, packaging, form):
    folder = PACKAGINGS[packaging](tmp_path)
    for litter in (".DS_Store", "__MACOSX/table/train/._a.off", "table/train/._table_0001.npy"):
        (folder / litter).parent.mkdir(parents=True, exist_ok=True)
        (folder / litter).write_bytes(b"\0junk")
    if form == "zip":
        copies.zipped(folder)
    data = load(folder if form == "root itself" else tmp_path, val_fraction=0)
    assert data.class_names == copies.CLASSES
    for split in ("train", "test"):
        labels, clouds = zip(*((label, c - c.mean(0)) for s, label, _, c in copies.shapes() if s == split), strict=True)
        points, found = arrays(data.datasets[split])
        np.testing.assert_allclose(points, [c / np.linalg.norm(c, axis=1).max() for c in clouds], atol=1e-6)
        assert found == list(labels)


@pytest.mark.parametrize("packaging", ["hdf5", "resampled"])
def test_modelnet10_within_the_packagings_of_forty(tmp_path, packaging):
    PACKAGINGS[packaging](tmp_path)
    data = load(tmp_path, classes=10)
    assert data.class_names == ["night_stand", "table"]
    assert arrays(data.datasets["test"])[1] == [0, 0, 1, 1]
    assert len(load(tmp_path).datasets["test"]) == 6


def test_other_data_is_never_substituted(tmp_path):
    copies.folders(tmp_path).rename(tmp_path / "ModelNet10")
    with pytest.raises(expt.DataError, match=r"ModelNet40 is not in .*modelnet40_ply_hdf5_2048"):
        load(tmp_path)


def test_a_stratified_part_of_the_training_set_is_held_out(tmp_path, caplog):
    copies.folders(tmp_path)
    (train, _), (val, labels), (test, _) = map(arrays, load(tmp_path, val_fraction=0.2).datasets.values())
    assert labels == [0, 0, 1, 1, 2, 2]
    assert len({cloud.tobytes() for cloud in (*train, *val, *test)}) == 36
    assert "where ModelNet40 has 2,468" in caplog.text


def caches():
    return list(Path(os.environ["EXPT_CACHE"]).glob("prepared/*/*/points.float32"))


def test_the_cache_is_built_once_and_rebuilt_when_sources_change_or_it_is_damaged(tmp_path):
    source = copies.folders(tmp_path) / "table" / "test" / "table_0101.npy"
    first = load(tmp_path)
    (cache,) = caches()
    built = cache.stat().st_mtime_ns
    assert isinstance(load(tmp_path).datasets["train"]._values.base, np.memmap)
    assert cache.stat().st_mtime_ns == built
    cache.unlink()
    source.touch()
    assert load(tmp_path).fingerprint == first.fingerprint
    os.truncate(caches()[0], 100)
    assert load(tmp_path).fingerprint == first.fingerprint
    status = source.stat()
    np.save(source, -np.load(source))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = load(tmp_path)
    assert changed.fingerprint != first.fingerprint
    assert np.array_equal(changed.datasets["test"][5]["pos"], -first.datasets["test"][5]["pos"])
    assert len(caches()) == 1


def test_runs_that_start_together_prepare_once(project, tmp_path):
    copies.folders(tmp_path / "data", ".xyz")
    arguments = (
        "data=modelnet",
        f"data.root={tmp_path / 'data'}",
        "data.download=false",
        "model=pointnet_small",
        "experiment=smoke",
        "accept=[partial_benchmark]",
    )
    jobs = [project.start(*arguments, f"seed={seed}") for seed in range(3)]
    assert [job.wait().status for job in jobs] == [0, 0, 0]
    assert sum(job.out.count("Preparing 36 files") for job in jobs) == 1


def test_all_bad_files_are_listed_and_nothing_is_left(tmp_path):
    folder = copies.folders(tmp_path) / "table" / "train"
    (folder / "a.off").write_text("OFF\n3 1 0\n0 0 0\n1 x 0\n0 1 0\n3 0 1 2\n")
    (folder / "b.npy").write_bytes(b"")
    with pytest.raises(expt.DataError, match=r"(?s)2 file.*a\.off: line 4: .*b\.npy: the file is empty"):
        load(tmp_path)
    assert [path.name for path in Path(os.environ["EXPT_CACHE"]).glob("prepared/*/*")] in ([], ["lock"])
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("content", "cause"), [(None, "cut off"), (b"<!DOCTYPE html><html>", "a web page")])
def test_a_bad_archive_in_place(tmp_path, content, cause):
    archive = copies.zipped(copies.folders(tmp_path))
    archive.write_bytes(content or archive.read_bytes()[:5000])
    with pytest.raises(expt.DataError, match=rf"(?s){archive} is {cause}.*Put a whole copy of ModelNet40 at {archive}"):
        load(tmp_path)


def test_an_incomplete_copy_is_refused(tmp_path):
    (copies.hdf5(tmp_path) / "ply_data_train1.h5").unlink()
    with pytest.raises(expt.DataError, match=r"incomplete.*ply_data_train1\.h5"):
        load(tmp_path)


def test_an_archive_writes_nothing(tmp_path):
    archive = copies.zipped(copies.folders(tmp_path / "data"))
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("../../escaped.txt", "x")
    load(tmp_path / "data")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]


@pytest.mark.slow
def test_real_modelnet40(real_data):
    data = load(real_data, num_points=1024)
    assert [len(dataset) for dataset in data.datasets.values()] == [8858, 985, 2468]
    assert len(set(arrays(data.datasets["val"])[1])) == data.num_classes == 40


@pytest.mark.slow
def test_the_real_resampled_clouds_lie_on_the_real_upright_ones(real_data, tmp_path):
    folder = shutil.copytree(
        real_data / "formats" / "modelnet40_normal_resampled", tmp_path / "modelnet40_normal_resampled"
    )
    with pytest.raises(expt.DataError, match="12302 listed file"):
        load(tmp_path)
    names = sorted(path.stem for path in folder.glob("*/*.txt"))
    for split in ("train", "test"):
        (folder / f"modelnet40_{split}.txt").write_text("\n".join(names))
    for name, sample in zip(names, load(tmp_path, num_points=1024).datasets["test"], strict=True):
        upright = np.load(next(real_data.glob(f"ModelNet40/*/*/{name}.npy")))
        assert cKDTree(sample["pos"]).query(upright)[0].mean() < 0.08


@pytest.mark.slow
def test_learning_from_the_real_meshes(real_data, project):
    project.run(
        "data=modelnet10",
        "accept=[partial_benchmark]",
        "data.download=false",
        "model=pointnet_small",
        "data.num_points=256",
        "engine.epochs=12",
        "optim.lr=0.005",
    )
    assert result(project.latest)["metrics"]["val/acc"] > 0.6


def test_selecting_on_the_test_set_holds_nothing_out_and_says_so(tmp_path, caplog):
    copies.folders(tmp_path)
    data = load(tmp_path, select_on_test=True).datasets
    assert len(data["train"]) == sum(split == "train" for split, *_ in copies.shapes())
    np.testing.assert_array_equal(arrays(data["val"])[0], arrays(data["test"])[0])
    assert "The val split is the test set" in caplog.text


@pytest.mark.parametrize(("train", "is_partial"), [(9840, False), (9000, True)])
def test_the_usual_hdf5_packaging_is_whole_with_three_shapes_fewer(tmp_path, train, is_partial):
    (folder := tmp_path / "modelnet40_ply_hdf5_2048").mkdir()
    (folder / "shape_names.txt").write_text("\n".join(f"class{number}" for number in range(40)))
    for split, size in {"train": train, "test": 2468}.items():
        with h5py.File(folder / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = np.random.RandomState(0).rand(size, 2, 3).astype("f4")
            file["label"] = np.arange(size)[:, None] % 40
        (folder / f"{split}_files.txt").write_text(f"data/{folder.name}/ply_data_{split}0.h5\n")
    data = expt.data.ModelNet(root=str(tmp_path), num_points=2, download=False)
    assert ("partial_benchmark" in data.objections, data.postponed) == (is_partial, {})
