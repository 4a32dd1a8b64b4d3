"""ScanNet v2 (Dai et al., CVPR 2017): meshes of rooms, with the 20 classes of its benchmark."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import ClassVar

import numpy as np

from expt._base.validation import FractionBelowOne, check_value
from expt.accepting import refuse
from expt.data.folds import FoldCount, Folds
from expt.datasets.arguments import Features, Normalisation, Scales, built_in
from expt.datasets.benchmarks.base import Benchmark, BenchmarkFiles, BenchmarkReader, Labels, Layout, prepared_labels
from expt.datasets.labels import Classes
from expt.datasets.splitting import stratified_holdout
from expt.errors import DataError, amended
from expt.formats import READERS, read_shape
from expt.formats.arrays import POINTS_FILE
from expt.formats.fields import field_name
from expt.formats.geometry import Shape
from expt.formats.ply import COLOURS_ARE_LABELS, LABEL_MESH, SCAN_MESH
from expt.formats.text import read_names
from expt.formats.tree import FileTree, topmost

log = logging.getLogger(__name__)
# With their numbers among the 40 classes of NYU Depth v2, which the label meshes hold.
CLASSES = {
    "wall": 1,
    "floor": 2,
    "cabinet": 3,
    "bed": 4,
    "chair": 5,
    "sofa": 6,
    "table": 7,
    "door": 8,
    "window": 9,
    "bookshelf": 10,
    "picture": 11,
    "counter": 12,
    "desk": 14,
    "curtain": 16,
    "refrigerator": 24,
    "shower curtain": 28,
    "toilet": 33,
    "sink": 34,
    "bathtub": 36,
    "otherfurniture": 39,
}
_LISTS = {"train": "scannetv2_train.txt", "val": "scannetv2_val.txt"}
_SIZES = {"train": 1_201, "val": 312}
_FIRST_TEST_SCAN = "scene0707_00"


def _twin(tree: FileTree, name: str, shape: Shape) -> Shape | None:
    """Read a scan's other mesh, which has the same vertices."""
    own, other = (SCAN_MESH, LABEL_MESH) if name.endswith(SCAN_MESH) else (LABEL_MESH, SCAN_MESH)
    if not tree.holds(file := name.removesuffix(own) + other):
        return None
    with amended(f"{PurePosixPath(file).name}: "):
        twin = read_shape(file, tree.read(file))
    if len(twin.vertices) != len(shape.vertices):
        raise DataError(
            f"it has {len(shape.vertices)} vertices, but {PurePosixPath(file).name} has {len(twin.vertices)}"
        )
    return twin


@dataclass(frozen=True)
class ScanNetReader(BenchmarkReader):
    """Reads a scan by either of its two meshes. Colours come only from the one, and labels from the other."""

    normalise: Normalisation = "centre"
    suffixes: ClassVar[tuple[str, ...]] = tuple(each for each in READERS if each != ".txt")  # a scan's is no cloud
    if_unlabelled: ClassVar[str] = f"neither its {LABEL_MESH} nor a segment20.npy lies beside it"

    def points(self, tree: FileTree, name: str) -> Shape:
        shape = super().points(tree, name)
        if not name.endswith(LABEL_MESH):
            return shape
        twin = _twin(tree, name, shape)
        return shape.with_field("colour", twin.fields.get("colour") if twin else DataError(COLOURS_ARE_LABELS))

    def labels(self, tree: FileTree, name: str, shape: Shape) -> Labels | None:
        if not name.endswith((SCAN_MESH, LABEL_MESH)):
            return prepared_labels(tree, name, "segment20", len(CLASSES))
        mesh = shape if name.endswith(LABEL_MESH) else _twin(tree, name, shape)
        codes = None if mesh is None else mesh.labels()
        return None if codes is None else Classes(CLASSES).numbers(codes)


def _scans(listing: BenchmarkFiles) -> dict[str, str]:
    """Find the file of each scan, but for those of the test set, whose labels are not public."""
    scans = {}
    for (scan,), names in listing.members.items():
        folder = listing.only([name.rpartition("/")[0] for name in names])
        is_labelled = any(name.endswith((LABEL_MESH, "segment20.npy")) for name in names)
        is_test = {"scans_test", "test"} & {*listing.tree.folder_of(names[0]).parts[-2:]} or scan >= _FIRST_TEST_SCAN
        if is_labelled or not is_test:
            found = (name for end in (SCAN_MESH, LABEL_MESH) for name in names if name.endswith(end))
            scans[scan] = next(found, str(PurePosixPath(folder, POINTS_FILE)))
    if tests := len(listing.members) - len(scans):
        log.info("Left out %d test scan(s), which have no labels.", tests)
    return scans


def _listed(listing: BenchmarkFiles) -> dict[str, str]:
    """Read each scan's split from the official lists, which may also lie beside a data.path that is scans/."""
    root, places = listing.tree.path, {}
    for split, file in _LISTS.items():
        if name := topmost(listing.all_names, file):
            places[split] = listing.tree, name
        elif root.name == "scans" and (root.parent / file).is_file():
            places[split] = FileTree(root.parent), file
    if len(places) == 1:
        missing = next(file for split, file in _LISTS.items() if split not in places)
        raise DataError(
            f"{root} has only one of the split lists. Add {missing}, from Tasks/Benchmark of ScanNet's code."
        )
    splits: dict[str, str] = {}
    for split, (tree, name) in places.items():
        with amended(f"{tree.path / name} is no list of scans (", "). Fetch it again."):
            scans = read_names(tree.read(name))
        if both := splits.keys() & set(scans):
            raise DataError(f"Both split lists of {root} name {min(both)}. Fetch them again.")
        splits |= dict.fromkeys(scans, split)
    return splits


def _scene(scan: str) -> str:
    return scan.partition("_")[0]


def _official_splits(listing: BenchmarkFiles, scans: Mapping[str, str]) -> dict[str, str] | None:
    folders = {file: listing.tree.folder_of(file).parent.name for file in scans.values()}
    if set(folders.values()) <= {"train", "val", "test"}:
        splits = folders
    elif listed := _listed(listing):
        splits = listing.compare_with_lists(listed, scans)
    else:
        return None
    trained = {_scene(scan) for scan, file in scans.items() if splits.get(file) == "train"}
    held_out = [scan for scan, file in scans.items() if splits.get(file, "train") != "train"]
    if seen := [scan for scan in held_out if _scene(scan) in trained]:
        refuse(
            "trained_on",
            f"{len(seen)} held-out scan(s) in {listing.tree.path}, such as {seen[0]}, show a scene that is trained on, "
            "so the scores would be too high. Use the official split, which has no such scans.",
        )
    return splits


def _drawn_splits(
    listing: BenchmarkFiles, scans: Mapping[str, str], val_fraction: float, folding: Folds
) -> dict[str, str]:
    files = dict(sorted((_scene(scan), file) for scan, file in scans.items()))  # one scan stands for its scene
    scenes, groups = list(files), folding.groups_of(list(files.values()))
    held = set(np.array(scenes)[stratified_holdout(np.zeros(len(scenes), np.int64), val_fraction, groups)])
    refuse(
        "partial_benchmark",
        f"{listing.tree.path} lacks {' and '.join(_LISTS.values())}, so some of its scenes would be held out in place "
        "of the official ones. Add those lists, from Tasks/Benchmark of ScanNet's code.",
    )
    return {file: "val" if _scene(scan) in held else "train" for scan, file in scans.items()}


@built_in
class ScanNet(Benchmark):
    """The ScanNet v2 benchmark: rooms with one of 20 classes for each point. This is `data=scannet`.

    It reads the vertices of the scans' meshes, or Pointcept's prepared folders. Samples are as those of `Parts`. There
    is no test split, except with `folds`: then the official `val` is the test split, and folds keep scenes together.

    Args:
        path: A folder or a zip archive with scans/ and the split lists, or with the prepared train/ and val/.
        val_fraction: The share of the scenes that is held out, if the official split is not at hand.
        features: The fields that the model gets beside the coordinates, of `colour` and `normal`.
        ignore_index: The label given to points that are of none of the 20 classes. It must be the task's.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = ScanNetReader
    layout = Layout(
        "ScanNet",
        tuple(CLASSES),
        f"scans/scene0000_00/scene0000_00{SCAN_MESH} or train/scene0000_00/{POINTS_FILE}",
        re.compile(r"/(?P<scan>scene\d{4}_\d\d)(_vh_clean_2(\.labels)?\.ply|/(coord|color|normal|segment20)\.npy)$"),
    )

    def __init__(
        self,
        path: str,
        val_fraction: FractionBelowOne = 0.2,
        features: Features = ("colour",),
        normalise: Normalisation = "centre",
        ignore_index: int = -1,
        skip_bad_files: bool = False,
        feature_scales: Scales = "auto",
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        check_value("val_fraction", val_fraction, FractionBelowOne)
        reader, listing = ScanNetReader(None, features, normalise), BenchmarkFiles(path, self.layout)
        scans = _scans(listing)
        has_only_labels = bool(scans) and all(file.endswith(LABEL_MESH) for file in scans.values())
        if has_only_labels and "colour" in map(field_name, features):
            raise DataError(
                f"{listing.tree.path} has only the label meshes, whose colours show the labels and must not reach a "
                f"model. Download each scan's {SCAN_MESH} too, or do without colours: 'data.features=[]' "
                "data/transforms=scenes"
            )
        official = _official_splits(listing, scans)
        folding = Folds(folds, fold, group_by or (r"scene\d+" if folds else None))
        splits = _drawn_splits(listing, scans, val_fraction, folding) if official is None else official
        drawn = ["val"] if official is None else []
        super().__init__(listing, splits, reader, ignore_index, feature_scales, skip_bad_files, folding, drawn, _SIZES)
