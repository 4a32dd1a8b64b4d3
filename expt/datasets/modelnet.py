"""ModelNet40 and ModelNet10 (Wu et al., CVPR 2015), in each of their usual packagings."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import FractionBelowOne
from expt.data.folds import FoldCount, Folds
from expt.data.splits import Splits
from expt.datasets.arguments import PointCount, built_in
from expt.datasets.cache import cached_folder, data_root, reading, refuse_bad_files
from expt.datasets.download import Archive, download
from expt.datasets.published import check_whole
from expt.datasets.sample_readers import CloudReader
from expt.datasets.splitting import LabelledRows, Splitter
from expt.datasets.store import check_folder_names
from expt.errors import ConfigError, DataError, amended
from expt.formats import READERS, geometry, read_shape
from expt.formats.arrays import read_hdf5
from expt.formats.text import read_names
from expt.formats.tree import FileTree, topmost

log = logging.getLogger(__name__)

SPLITS = ("train", "test")
_CACHE_VERSION = 2  # raise it whenever the same files would give other points
_SIZES = {40: (9843, 2468), 10: (3991, 908)}  # of the training and the test split, by the number of classes
# In ModelNet40 these classes hold exactly the shapes of ModelNet10, in the same splits.
_TEN_CLASSES = ["bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet"]
_OTHER_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_POINTS_FILE, _INDEX_FILE = "points.float32", "index.json"
_HDF5 = Archive(
    "modelnet40_ply_hdf5_2048.zip",
    "https://huggingface.co/datasets/Msun/modelnet40/resolve/"
    "d5dc795541800feeb7a4b3bd3142729a0d2adf7a/modelnet40_ply_hdf5_2048.zip",
    435_335_111,
    "f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
)
_MESHES_40 = Archive(
    "ModelNet40.zip",
    "https://modelnet.cs.princeton.edu/ModelNet40.zip",
    2_039_180_837,
    "42dc3e656932e387f554e25a4eb2cc0e1a1bd3ab54606e2a9eae444c60e536ac",
)
_MESHES_10 = Archive(
    "ModelNet10.zip",
    "https://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
    473_402_300,
    "9d8679435fc07d1d26f13009878db164a7aa8ea5e7ea3c8880e42794b7307d51",
)
# What is downloaded, by the number of classes and data.packaging.
_ARCHIVES = {
    40: {"auto": _HDF5, "hdf5": _HDF5, "folders": _MESHES_40},
    10: {"auto": _MESHES_10, "hdf5": _HDF5, "folders": _MESHES_10},
}


def _names(classes: int) -> list[tuple[str, str]]:
    """List each packaging with a name that it goes by, the preferred first."""
    own = [
        ("hdf5", f"modelnet{classes}_ply_hdf5_2048"),
        ("hdf5", f"modelnet{classes}_hdf5_2048"),
        ("resampled", f"modelnet{classes}_normal_resampled"),
        ("folders", f"ModelNet{classes}"),
    ]
    if classes == 40:
        return own
    return [*own, ("resampled", "modelnet40_normal_resampled"), ("hdf5", "modelnet40_ply_hdf5_2048")]


def _entries(root: Path) -> dict[str, Path]:
    """List what `root` holds, by lower-case name, and `root` itself, which may be the data set."""
    try:
        return {path.name.lower(): path for path in [root, *(root.iterdir() if root.is_dir() else ())]}
    except OSError as error:
        raise DataError(f"Cannot list data.root, {root}: {error.strerror}.") from error


def _find_or_download(
    root: Path, classes: int, packaging: str, may_download: bool, url: str | None, sha256: str | None
) -> tuple[str, FileTree]:
    """Find or fetch a copy, and return its packaging and its files."""
    entries = _entries(root)
    names = [(kind, name) for kind, name in _names(classes) if packaging in ("auto", kind)]
    for kind, name in names:
        for path in filter(None, (entries.get(name.lower()), entries.get(f"{name.lower()}.zip"))):
            # An empty folder is where someone wants the download to go.
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                return kind, FileTree(path)
    others = [name.lower() + suffix for _, name in names for suffix in _OTHER_ARCHIVES]
    if packed := next(filter(None, map(entries.get, others)), None):
        raise DataError(f"Only zip archives are read in place. Unpack {packed} beside itself.")
    archive = _ARCHIVES[classes].get(packaging)
    if archive is None or not may_download:
        raise DataError(
            f"ModelNet{classes} is not in {root}, and "
            f"{'data.download is false' if archive else 'that packaging cannot be downloaded'}. Put one of these "
            f"there, as a folder or a .zip file, or change data.root: {', '.join(name for _, name in names)}."
        )
    archive = dataclasses.replace(archive, url=url or archive.url, sha256=sha256 or archive.sha256)
    return "hdf5" if "hdf5" in archive.name else "folders", FileTree(download(archive, root))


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
        points = geometry.upright(points, "y" if self.resampled else "z")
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
        upright = (geometry.upright(cloud.astype(np.float64), "y") for cloud in data)
        points = [geometry.to_unit_sphere(geometry.resize(c, num_points, any_prefix_is_even=True)) for c in upright]
        return Clouds(np.stack(points), [self.class_names[int(label)] for label in labels])


SourceFile = ShapeFile | Hdf5File


def _lines(tree: FileTree, names: Collection[str], file_name: str) -> tuple[str, list[str]]:
    """Read a list file, and return its folder within the tree and its lines."""
    if (name := topmost(names, file_name)) is None:
        raise DataError(f"{tree.path} is incomplete: it has no {file_name}.")
    with amended(f"{tree.path / name}: ", "."):
        return name.removesuffix(file_name), read_names(tree.read(name))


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


def _list_files(tree: FileTree, names: Collection[str], packaging: str, classes: int) -> list[SourceFile]:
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


def _read(num_points: int, tree: FileTree, file: SourceFile) -> Clouds:
    return file.read(tree.read(file.name), num_points)


def _prepare(tree: FileTree, files: Sequence[SourceFile], num_points: int, folder: Path) -> None:
    """Write the points of all clouds, and an index with each one's class and split."""
    classes: list[str] = []
    splits: list[str] = []
    bad, digest = [], hashlib.sha256()
    read = functools.partial(_read, num_points)
    with reading(tree, files, read) as results, (folder / _POINTS_FILE).open("wb") as points:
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
    refuse_bad_files(tree, bad)
    digest.update(json.dumps([classes, splits]).encode())
    (folder / _INDEX_FILE).write_text(json.dumps({"classes": classes, "splits": splits, "sha256": digest.hexdigest()}))


def _prepared_folder(tree: FileTree, packaging: str, classes: int, num_points: int) -> Path:
    name = f"ModelNet{classes}"
    remedy = f"\nPut a whole copy of {name} at {tree.path}, or move that away to have one downloaded."

    def build(folder: Path) -> None:
        with amended("", remedy):
            files = _list_files(tree, stamps, packaging, classes)
        _prepare(tree, files, num_points, folder)

    with amended("", remedy):
        stamps = tree.stamps()
    return cached_folder(name, [_CACHE_VERSION, str(tree.path.resolve()), num_points], stamps, build)


@built_in
class ModelNet(Splits):
    """ModelNet40 or ModelNet10, as clouds in the unit sphere with z up. This is `data=modelnet`.

    A sample is a dict with `pos` (points, 3) and the class number `y`.

    Args:
        classes: 40 or 10.
        val_fraction: The share of each training class that is held out for validation.
        packaging: Which copy to read, of `hdf5`, `resampled` and `folders`. `auto` takes one that is present.
        url: A mirror of the archive that would be downloaded.
        sha256: The checksum of the mirror's archive, if it differs.
        select_on_test: True holds nothing out and lets the test set pick the epoch, as most papers do. That flatters
            the test score.

    Raises:
        ConfigError: `select_on_test` is combined with `folds`.
        DataError: The copy is damaged, or is missing and cannot be downloaded.
    """

    file_reader = CloudReader
    arguments_outside_id = "root", "download", "url", "sha256"

    def __init__(
        self,
        classes: Literal[10, 40] = 40,
        root: str | None = None,
        num_points: PointCount = 1024,
        val_fraction: FractionBelowOne = 0.1,
        packaging: Literal["auto", "folders", "hdf5", "resampled"] = "auto",
        download: bool = True,
        url: str | None = None,
        sha256: str | None = None,
        select_on_test: bool = False,
        folds: FoldCount | None = None,
        fold: int | None = None,
    ) -> None:
        folding = Folds(folds, fold)
        if select_on_test and folds:
            raise ConfigError("Cross-validation holds out a fold, not the test set. Set data.select_on_test=false.")
        found, tree = _find_or_download(data_root(root), classes, packaging, download, url, sha256)
        folder = _prepared_folder(tree, found, classes, num_points)
        index = json.loads((folder / _INDEX_FILE).read_text())
        points = np.memmap(folder / _POINTS_FILE, np.float32, "r").reshape(-1, num_points, 3)

        row_classes = np.array(index["classes"])
        wanted = np.isin(row_classes, _TEN_CLASSES) | (classes == 40 or found != "hdf5")
        names = np.unique(row_classes[wanted])
        check_folder_names(tree, names.tolist())
        if len(names) > classes:
            raise DataError(f"{tree.path} has {len(names)} classes, so it is not ModelNet{classes}. Check data.root.")
        labels = np.searchsorted(names, row_classes).astype(np.int64)
        splits = np.where(wanted, index["splits"], "unused").tolist()
        sizes = dict(zip(SPLITS, _SIZES[classes], strict=True))
        self.objections = check_whole(tree.path, f"ModelNet{classes}", Counter(splits), sizes)
        rows = Splitter(0 if select_on_test else val_fraction, 0, folding).rows(splits, labels)
        if select_on_test:
            rows["val"] = rows["test"]
            log.warning("The val split is the test set, so the test score is that of its own best epoch: too high.")
        source = f"ModelNet as {found}"
        datasets: dict[str, Any] = {split: LabelledRows(points, labels, each, source) for split, each in rows.items()}
        description = f"ModelNet{classes} from {tree.path}"
        super().__init__(**datasets, class_names=names.tolist(), description=description, fingerprint=index["sha256"])
