"""The packagings in which ModelNet comes, and reading their files into the arrays of the cache."""

import functools
import hashlib
import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from expt.datasets.preparing import bad_files_error, reading
from expt.errors import DataError
from expt.formats import READERS, geometry, read_shape
from expt.formats.hdf5 import read_hdf5
from expt.formats.text import read_text
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)

SPLITS = ("train", "test")


@dataclass(frozen=True)
class Clouds:
    points: NDArray[np.float32]  # (clouds, points, 3), in the unit sphere, z up
    classes: list[str]
    remark: str | None = None


@dataclass(frozen=True)
class ShapeFile:
    name: str
    split: str
    label: str
    resampled: bool = False  # that packaging is y up, and in farthest-point order

    def read(self, content: bytes, num_points: int) -> Clouds:
        shape = read_shape(self.name, content)
        if shape.triangles is not None:
            points = geometry.sample_surface(shape.vertices, shape.triangles, num_points)
        else:
            points = geometry.resize(shape.vertices, num_points, any_prefix_is_even=self.resampled)
        points = geometry.y_up_to_z_up(points) if self.resampled else points
        return Clouds(geometry.to_unit_sphere(points)[None], [self.label], shape.remark)


@dataclass(frozen=True)
class Hdf5File:
    name: str
    split: str
    class_names: list[str]

    def read(self, content: bytes, num_points: int) -> Clouds:
        data, labels, _ = read_hdf5(content)
        if not np.isin(labels, range(len(self.class_names))).all():
            raise DataError(f"it has a label outside 0 to {len(self.class_names) - 1}, the lines of shape_names.txt")
        upright = (geometry.y_up_to_z_up(cloud.astype(np.float64)) for cloud in data)
        points = [geometry.to_unit_sphere(geometry.resize(c, num_points, any_prefix_is_even=True)) for c in upright]
        return Clouds(np.stack(points), [self.class_names[int(label)] for label in labels])


SourceFile = ShapeFile | Hdf5File


def _lines(tree: FileTree, names: Collection[str], file_name: str) -> tuple[str, list[str]]:
    """The folder of a list file within the tree, and its lines."""
    matches = [name for name in names if PurePosixPath(name).name == file_name]
    if not matches:
        raise DataError(f"{tree.path} is incomplete: it has no {file_name}.")
    name = min(matches, key=len)
    try:
        lines = [line.strip() for line in read_text(tree.read(name)).splitlines() if line.strip()]
    except DataError as error:
        raise DataError(f"{tree.path / name}: {error}.") from error
    return name.removesuffix(file_name), lines


def _list_hdf5(tree: FileTree, names: Collection[str]) -> list[SourceFile]:
    folder, class_names = _lines(tree, names, "shape_names.txt")
    return [
        # The lists carry the path that the files had on their author's machine.
        Hdf5File(folder + PurePosixPath(line.replace("\\", "/")).name, split, class_names)
        for split in SPLITS
        for line in _lines(tree, names, f"{split}_files.txt")[1]
    ]


def _list_resampled(tree: FileTree, names: Collection[str], classes: int) -> list[SourceFile]:
    files: list[SourceFile] = []
    for split in SPLITS:
        folder, shapes = _lines(tree, names, f"modelnet{classes}_{split}.txt")
        for shape in sorted(shapes):
            label = shape.rpartition("_")[0]
            files.append(ShapeFile(f"{folder}{label}/{shape}.txt", split, label, resampled=True))
    return files


def _list_folders(tree: FileTree, names: Collection[str]) -> list[SourceFile]:
    paths = [path for path in map(PurePosixPath, names) if len(path.parts) > 2 and path.parts[-2].lower() in SPLITS]
    preference = list(READERS)
    readable = sorted(
        (path for path in paths if path.suffix.lower() in READERS),
        key=lambda path: -preference.index(path.suffix.lower()),
    )
    shapes = {path.with_suffix(""): path for path in readable}
    if len(copies := {path.parents[2] for path in readable}) > 1:
        listed = " and ".join(str(tree.path / copy) for copy in sorted(copies)[:2])
        raise DataError(f"There are class folders both in {listed}, which would count shapes twice.")
    if unread := [path for path in paths if path.with_suffix("") not in shapes]:
        log.warning("Left out %d file(s) that are not %s, such as %s", len(unread), ", ".join(READERS), unread[0])
    return [ShapeFile(str(path), path.parts[-2].lower(), path.parts[-3]) for path in sorted(shapes.values())]


def list_files(tree: FileTree, names: Collection[str], packaging: str, classes: int) -> list[SourceFile]:
    if packaging == "hdf5":
        files = _list_hdf5(tree, names)
    elif packaging == "resampled":
        files = _list_resampled(tree, names, classes)
    else:
        files = _list_folders(tree, names)
    if missing := [file.name for file in files if file.name not in names]:
        raise DataError(f"{tree.path} is incomplete: {len(missing)} listed file(s) are missing, such as {missing[0]}.")
    for split in SPLITS:
        if not any(file.split == split for file in files):
            layout = f" in <class>/{split}/ folders" if packaging == "folders" else ""
            raise DataError(f"{tree.path} has no {split} shapes{layout}.")
    return files


POINTS_FILE = "points.float32"
INDEX_FILE = "index.json"


def _read(num_points: int, tree: FileTree, file: SourceFile) -> Clouds:
    return file.read(tree.read(file.name), num_points)


def prepare(tree: FileTree, files: Sequence[SourceFile], num_points: int, folder: Path) -> None:
    """Write the points of all clouds, and an index with each one's class and split."""
    classes: list[str] = []
    splits: list[str] = []
    bad, digest = [], hashlib.sha256()
    with (
        reading(tree, files, functools.partial(_read, num_points)) as results,
        (folder / POINTS_FILE).open("wb") as points,
    ):
        for file, clouds in results:
            if isinstance(clouds, DataError):
                bad.append(f"{file.name}: {clouds}")
                continue
            if clouds.remark:
                log.warning("%s: %s", file.name, clouds.remark)
            points.write(content := clouds.points.tobytes())
            digest.update(content)
            classes += clouds.classes
            splits += [file.split] * len(clouds.classes)
    if bad:
        raise bad_files_error(tree, bad)
    digest.update(json.dumps([classes, splits]).encode())
    (folder / INDEX_FILE).write_text(json.dumps({"classes": classes, "splits": splits, "sha256": digest.hexdigest()}))
