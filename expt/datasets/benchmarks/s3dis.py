"""S3DIS (Armeni et al., CVPR 2016): the rooms of six areas, of which one is held out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import FractionBelowOne, Range, check_value
from expt.data.folds import FoldCount, Folds
from expt.datasets.arguments import Features, Normalisation, Scales, built_in
from expt.datasets.benchmarks.base import Benchmark, BenchmarkFiles, BenchmarkReader, Labels, Layout, prepared_labels
from expt.datasets.splitting import stratified_holdout
from expt.errors import DataError, amended
from expt.formats.arrays import POINTS_FILE
from expt.formats.fields import NO_LABEL
from expt.formats.geometry import Shape
from expt.formats.text import Lines
from expt.formats.tree import FileTree

Area = Annotated[int, Range(at_least=1, at_most=6)]
CLASSES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
_ROOMS = {1: 44, 2: 40, 3: 23, 4: 49, 5: 68, 6: 48}  # of each area
_OBJECTS = "Annotations"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_POINT = re.compile(r"\s+".join([r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"] * 6), re.ASCII)
_MOST_FAULTS = 3  # in one file; more are not the release's own


def _mended(text: str) -> str | None:
    """Mend a line of the release in which a control character has taken the place of a space or of a digit."""
    return next(filter(_POINT.fullmatch, (_CONTROL.sub(filler, text).strip() for filler in " 0")), None)


def _table(content: bytes) -> tuple[NDArray[np.float64], list[str]]:
    """A file's x, y, z, r, g and b; and what was wrong with single lines."""
    lines = Lines(content)
    faults: list[str] = []
    if not lines.texts:
        return np.empty((0, 6)), []
    if (table := lines.table(range(len(lines.texts)), 6)) is None or not np.isfinite(table).all():
        texts: list[str | None] = list(lines.texts)
        for index in (index for index, text in enumerate(lines.texts) if not _POINT.fullmatch(text)):
            texts[index] = _mended(lines.texts[index])
            if len(faults) == _MOST_FAULTS or not (texts[index] or len(texts) > _MOST_FAULTS):
                raise lines.error(index, f"expected x y z r g b, found {lines.texts[index][:60]!r}")
            faults.append(str(lines.error(index, f"it is damaged, and was {'mended' if texts[index] else 'left out'}")))
        table = np.loadtxt(list(filter(None, texts)), ndmin=2)
    if table[:, 3:].min() < 0 or table[:, 3:].max() > 255:
        raise DataError("its columns 4 to 6 are not colours from 0 to 255")
    return table, faults


def _cloud(table: NDArray[np.float64], remarks: list[str]) -> Shape:
    if not len(table):
        raise DataError("it has no points")
    fields, columns = {"colour": table[:, 3:] / 255}, ["x", "y", "z", "r", "g", "b"]
    return Shape(table[:, :3], remark="; ".join(remarks) or None, fields=fields, columns=columns)


def _objects(tree: FileTree, folder: str) -> Shape:
    """A room as the sum of its objects, each of which is a file that is named after its class."""
    tables, classes, remarks = [], [], []
    for path in (PurePosixPath(name) for name in tree.beside(f"{folder}/") if name.endswith(".txt")):
        with amended(f"{path.name}: "):
            table, faults = _table(tree.read(str(path)))
        kind = path.stem.partition("_")[0].lower()
        if kind not in (*CLASSES, "stairs"):  # the release's stairs are clutter by custom
            faults.append("its name is no class, so it counts as clutter")
        tables.append(table)
        classes.append(CLASSES.index(kind if kind in CLASSES else "clutter"))
        remarks += [f"{path.name}: {fault}" for fault in faults]
    shape = _cloud(np.concatenate([np.empty((0, 6)), *tables]), remarks)
    return shape.with_field("label", np.repeat(classes, list(map(len, tables))))


def _folder_of_objects(tree: FileTree, name: str) -> str | None:
    """The folder of a raw room's objects, if it has one."""
    folder = str(PurePosixPath(name).with_name(_OBJECTS))
    is_there = bool(tree.beside(f"{folder}/")) if tree.is_archive else (tree.path / folder).is_dir()
    return folder if is_there and not name.endswith(POINTS_FILE) else None


def _room(listing: BenchmarkFiles, names: Sequence[str]) -> str:
    """The file that stands for a room: its coord.npy, its own text file, or else its folder of objects."""
    folder = listing.only([re.sub(rf"({_OBJECTS}/)?[^/]+$", "", name) for name in names])
    if any(name.endswith(".npy") for name in names):
        return folder + POINTS_FILE
    return next((name for name in names if "/" not in name.removeprefix(folder)), folder + _OBJECTS)


@dataclass(frozen=True)
class S3DISReader(BenchmarkReader):
    """Reads a room. A raw one has its points twice: in one file, and with their classes in its folder of objects."""

    normalise: Normalisation = "centre"
    if_unlabelled: ClassVar[str] = f"neither a folder {_OBJECTS} nor a segment.npy lies beside it"

    def points(self, tree: FileTree, name: str) -> Shape:
        if name.endswith(".txt") and self.columns is None:
            return _cloud(*_table(tree.read(name)))
        return super().points(tree, name)

    def labels(self, tree: FileTree, name: str, shape: Shape) -> Labels | None:
        if (folder := _folder_of_objects(tree, name)) is None:
            return prepared_labels(tree, name, "segment", len(CLASSES))
        objects = _objects(tree, folder)  # which have the room's points in another order
        both = np.concatenate([objects.vertices, shape.vertices])
        # Millimetres in 21 bits for each axis: one number sorts many times faster than three.
        keys = (np.round(np.fmod(both, 2000) * 1000).astype(np.int64) % 2**21) @ [1, 2**21, 2**42]
        places = np.unique(keys, return_inverse=True)[1]
        labels = np.full(len(both), NO_LABEL)
        labels[places[: len(objects.vertices)]] = objects.fields["label"]
        return labels[places[len(objects.vertices) :]]

    def shape_in_data_set(self, tree: FileTree, name: str) -> Shape:
        folder = _folder_of_objects(tree, name)
        return self.shape(tree, name) if folder is None else _objects(tree, folder)


@built_in
class S3DIS(Benchmark):
    """The S3DIS benchmark: rooms of six areas, with one of 13 classes for each point. This is `data=s3dis`.

    It reads Stanford3dDataset_v1.2, aligned or not, or Pointcept's prepared folders. Samples are as those of `Parts`.

    Args:
        path: A folder or a zip archive with Area_1 to Area_6 in it.
        test_area: The area that is the test split.
        val_fraction: The share of each other area's rooms that is held out for validation.
        features: The fields that the model gets beside the coordinates. Only prepared folders may have normals.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = S3DISReader
    absent_iou = 0.0  # the customary mean is over all 13 classes
    layout = Layout(
        "S3DIS",
        CLASSES,
        f"Area_1/office_1/{_OBJECTS}/wall_1.txt or Area_1/office_1/{POINTS_FILE}",
        re.compile(rf"/[Aa]rea_(?P<area>[1-6])/(?P<room>(?![Aa]rea_)[^/]+)/(({_OBJECTS}/)?[^/]+\.txt|[^/]+\.npy)$"),
    )

    def __init__(
        self,
        path: str,
        test_area: Area = 5,
        val_fraction: FractionBelowOne = 0.1,
        features: Features = ("colour",),
        normalise: Normalisation = "centre",
        ignore_index: int = -1,
        skip_bad_files: bool = False,
        feature_scales: Scales = "auto",
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        check_value("test_area", test_area, Area)
        check_value("val_fraction", val_fraction, FractionBelowOne)
        reader, listing = S3DISReader(None, features, normalise), BenchmarkFiles(path, self.layout)
        areas = {_room(listing, names): int(area) for (area, _), names in listing.members.items()}
        found = sorted(set(areas.values()))
        if test_area not in found:
            raise DataError(
                f"{listing.tree.path} has no rooms of Area_{test_area}, which data.test_area holds out. It has those "
                f"of the area(s) {', '.join(map(str, found))}. Name the folder of all areas, or change data.test_area."
            )
        folding = Folds(folds, fold, group_by)
        others = {room: area for room, area in areas.items() if area != test_area}
        groups = folding.groups_of(list(others))
        # Each area gives its share of the rooms, but a group may be a whole area.
        strata = np.array(list(others.values())) if groups is None else np.zeros(len(others), np.int64)
        is_val = dict(zip(others, stratified_holdout(strata, val_fraction, groups), strict=True))
        splits = {room: "test" if room not in others else "val" if is_val[room] else "train" for room in areas}
        sizes = {"train": sum(_ROOMS.values()) - _ROOMS[test_area], "test": _ROOMS[test_area]}
        super().__init__(listing, splits, reader, ignore_index, feature_scales, skip_bad_files, folding, ["val"], sizes)
        self.description = f"{self.description}, tested on Area_{test_area}"
