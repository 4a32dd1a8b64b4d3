"""SemanticKITTI (Behley et al., ICCV 2019): single scans of a car's LiDAR, with the 19 classes of its benchmark."""

import logging
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from expt.data.folds import FoldCount, Folds
from expt.datasets.arguments import Features, Scales, built_in
from expt.datasets.benchmarks.base import Benchmark, BenchmarkFiles, BenchmarkReader, Labels, Layout
from expt.datasets.cache import refuse_bad_files
from expt.datasets.labels import Classes
from expt.errors import DataError
from expt.formats import READERS
from expt.formats.fields import NO_LABEL, Parsed, to_shape
from expt.formats.geometry import Coordinates, Shape
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
# With their codes in the label files. Those from 252 are of moving things.
CLASSES = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_IGNORED_CODES = (0, 1, 52, 99)
_SPLITS = {f"{sequence:02}": "val" if sequence == 8 else "train" for sequence in range(11)}
_SIZES = {"train": 19_130, "val": 4_071}
_COLUMNS = ("x", "y", "z", "remission")
_POINT_BYTES, _LABEL_BYTES, _MOST_LISTED = 16, 4, 20


def _check_sizes(scan: int, labels: int | None = None) -> None:
    if not scan or scan % _POINT_BYTES:
        raise DataError(f"it is cut off, or no KITTI scan: its {scan} bytes are not points of four float32 each")
    if labels is not None and labels * _POINT_BYTES != scan * _LABEL_BYTES:
        raise DataError(f"it has {scan // _POINT_BYTES} points, but its .label file has {labels / _LABEL_BYTES:.10g}")


def _label_file(name: str) -> str:
    return re.sub(r"velodyne/([^/]+)\.bin$", r"labels/\1.label", name)


@dataclass(frozen=True)
class SemanticKITTIReader(BenchmarkReader):
    """Reads a scan and leaves its points where they are, as their place beside the sensor tells much about them."""

    features: Features = ("remission",)
    # A sequence's text files are its poses, times and calibration.
    suffixes: ClassVar[tuple[str, ...]] = (".bin", *(each for each in READERS if each != ".txt"))
    if_unlabelled: ClassVar[str] = "its .label file is missing"

    def points(self, tree: FileTree, name: str) -> Shape:
        if not name.lower().endswith(".bin"):
            return super().points(tree, name)
        _check_sizes(len(content := tree.read(name)))
        table = np.frombuffer(content, "<f4").reshape(-1, len(_COLUMNS))
        return to_shape(Parsed(lambda which: table[:, which], len(_COLUMNS), _COLUMNS), features=self.named)

    def labels(self, tree: FileTree, name: str, shape: Shape) -> Labels | None:
        if "/" not in name and (folder := tree.folder_of(name)).name == "velodyne":  # the labels lie above the tree
            tree, name = FileTree(tree.path.absolute().parent), f"{folder.name}/{name}"
        if (file := _label_file(name)) == name or not tree.holds(file):
            return None
        count = len(shape.vertices if shape.kept is None else shape.kept)
        _check_sizes(count * _POINT_BYTES, len(content := tree.read(file)))
        codes = np.frombuffer(content, "<u4").astype(np.int64) & 0xFFFF  # the upper half numbers the objects
        labels = Classes(CLASSES).numbers(codes)
        if len(unknown := np.setdiff1d(codes[labels == NO_LABEL], _IGNORED_CODES)):
            raise DataError(f"its .label file has the code {unknown[0]}, which is none of SemanticKITTI's")
        return labels if shape.kept is None else labels[shape.kept]

    def _placed(self, upright: Coordinates) -> NDArray[Any]:
        return np.ascontiguousarray(upright, np.float32)


def _usable(listing: BenchmarkFiles, splits: dict[str, str], skip_bad_files: bool) -> dict[str, str]:
    """Check the files' sizes, so that a download that was cut off fails at once and not hours into the run."""
    causes = {}
    for name in splits:
        try:
            if (labels := listing.stamps.get(_label_file(name))) is None or _label_file(name) == name:
                raise DataError(f"{SemanticKITTIReader.if_unlabelled}; unpack the labels into the same sequences/")
            _check_sizes(listing.stamps[name][0], labels[0])
        except DataError as error:
            causes[name] = f"{name}: {error}"
    if not causes:
        return splits
    if len(causes) == len(splits) > _MOST_LISTED:
        raise DataError(f"No scan in {listing.tree.path} can be used. The first is {next(iter(causes.values()))}.")
    refuse_bad_files(listing.tree, list(causes.values()), len(causes) < len(splits), skip_bad_files)
    log.warning("Skipped %d scan(s) in %s, such as %s", len(causes), listing.tree.path, next(iter(causes.values())))
    return {name: split for name, split in splits.items() if name not in causes}


@built_in
class SemanticKITTI(Benchmark):
    """The SemanticKITTI benchmark: scans of a car's LiDAR, with 19 classes. This is `data=semantickitti`.

    Sequence 08 is the validation split, and the others up to 10 train. With `folds`, sequence 08 is the test split, and
    folds keep sequences together. Scans are read on demand, and never copied. Samples are as those of `Parts`.

    Args:
        path: A folder with sequences/NN/velodyne and sequences/NN/labels in it.
        features: `["remission"]` gives the model the strength of each return. An empty list does not.
        ignore_index: The label given to points that are of none of the 19 classes. It must be the task's.
        skip_bad_files: Whether to leave out the scans whose files are missing or have the wrong size.
        feature_scales: The mean and deviation of the remission, as a list of one pair. `auto` takes those of 32
            training scans.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = SemanticKITTIReader
    absent_iou = 0.0  # as in the benchmark's own script, whose mean is over all 19 classes
    is_cached = False
    layout = Layout(
        "SemanticKITTI",
        tuple(CLASSES),
        "sequences/00/velodyne/000000.bin",
        re.compile(r"/(?P<sequence>\d\d)/(velodyne|labels)/(?P<scan>[^/]+)\.(bin|label)$"),
    )

    def __init__(
        self,
        path: str,
        features: Features = ("remission",),
        ignore_index: int = -1,
        skip_bad_files: bool = False,
        feature_scales: Scales = "auto",
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        reader, listing = SemanticKITTIReader(None, features), BenchmarkFiles(path, self.layout)
        scans = {
            listing.only(found): sequence
            for (sequence, _), names in listing.members.items()
            if (found := [name for name in names if name.endswith(".bin")])
        }
        if not scans:
            raise DataError(f"{listing.tree.path} has labels but no scans. Unpack KITTI's velodyne data into it too.")
        splits = {name: _SPLITS[sequence] for name, sequence in scans.items() if sequence in _SPLITS}
        if len(splits) < len(scans):
            log.info("Left out %d scan(s) of the sequences from 11 on, which have no labels.", len(scans) - len(splits))
        splits = _usable(listing, splits, skip_bad_files)
        folding = Folds(folds, fold, group_by or (r"(\d+)/velodyne/" if folds else None))
        super().__init__(
            listing, splits, reader, ignore_index, feature_scales, skip_bad_files, folding, published=_SIZES
        )
