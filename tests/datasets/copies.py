"""A tiny ModelNet in each packaging: poles along z, with a foot that sticks out along +x and +y."""

import shutil

import h5py
import numpy as np

CLASSES = ["airplane", "night_stand", "table"]
COUNTS = {"train": 10, "test": 2}


def shapes():
    rng = np.random.RandomState(0)
    for split, count in COUNTS.items():
        for label, name in enumerate(CLASSES):
            for number in range(count):
                cloud = rng.rand(64, 3) * [0.1, 0.1, 4]
                cloud[:16] = rng.rand(16, 3) * [1, 0.5, 0.1]
                yield split, label, f"{name}_{number + 100 * (split == 'test'):04d}", cloud


def y_up(cloud):
    return cloud[:, [0, 2, 1]] * [-1, 1, 1]


def folders(root, suffix=".npy"):
    for split, label, name, cloud in shapes():
        path = root / "ModelNet40" / CLASSES[label] / split / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".npy":
            np.save(path, cloud)
        else:
            np.savetxt(path, cloud, header="OFF\n64 0 0" if suffix == ".off" else "", comments="")
    return root / "ModelNet40"


def hdf5(root):
    folder = root / "modelnet40_ply_hdf5_2048"
    folder.mkdir(parents=True)
    (folder / "shape_names.txt").write_text("\r\n".join(CLASSES))
    for wanted in COUNTS:
        chosen = [(label, y_up(cloud)) for split, label, _, cloud in shapes() if split == wanted]
        for part, members in enumerate((chosen[:4], chosen[4:])):
            with h5py.File(folder / f"ply_data_{wanted}{part}.h5", "w") as file:
                file["data"] = np.array([cloud for _, cloud in members], np.float32)
                file["label"] = np.array([[label] for label, _ in members], np.uint8)
        (folder / f"{wanted}_files.txt").write_text(
            "".join(f"data/{folder.name}/ply_data_{wanted}{i}.h5\n" for i in (0, 1))
        )
    return folder


def resampled(root):
    folder = root / "modelnet40_normal_resampled"
    for split, label, name, cloud in shapes():
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / CLASSES[label] / f"{name}.txt", np.hstack([y_up(cloud), cloud]), delimiter=",")
        for edition in (40, 10) if label else (40,):
            with (folder / f"modelnet{edition}_{split}.txt").open("a") as file:
                print(name, file=file)
    return folder


def zipped(folder):
    archive = shutil.make_archive(str(folder), "zip", folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.with_name(archive.rpartition("/")[2])
