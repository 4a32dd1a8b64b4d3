"""ShapeNetPart (Yi et al., SIGGRAPH Asia 2016): shapes of 16 categories, which have 50 parts between them."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from expt.data.folds import FoldCount, Folds
from expt.datasets.arguments import Axis, Features, Normalisation, Scales, built_in
from expt.datasets.benchmarks.base import Benchmark, BenchmarkFiles, BenchmarkReader, Labels, Layout
from expt.datasets.labels import label_file
from expt.datasets.parts import point_labels
from expt.datasets.sample_readers import Reading
from expt.errors import DataError
from expt.formats import read_shape
from expt.formats.geometry import Shape
from expt.formats.tree import FileTree, topmost

# The folder of each, its name, and how many parts it has. The parts are numbered through in this order.
CATEGORIES = (
    ("02691156", "airplane", 4),
    ("02773838", "bag", 2),
    ("02954340", "cap", 2),
    ("02958343", "car", 4),
    ("03001627", "chair", 4),
    ("03261776", "earphone", 3),
    ("03467517", "guitar", 3),
    ("03624134", "knife", 2),
    ("03636649", "lamp", 4),
    ("03642806", "laptop", 2),
    ("03790512", "motorbike", 6),
    ("03797390", "mug", 2),
    ("03948459", "pistol", 3),
    ("04099429", "rocket", 3),
    ("04225987", "skateboard", 3),
    ("04379243", "table", 3),
)
_NUMBERS = {folder: number for number, (folder, _, _) in enumerate(CATEGORIES)}
_COLUMNS = ("x", "y", "z", "nx", "ny", "nz", "label")  # of the edition with normals


def _category(tree: FileTree, name: str) -> int | None:
    folder = tree.folder_of(name)
    return _NUMBERS.get(folder.parent.name if folder.name == "points" else folder.name)


@dataclass(frozen=True)
class _ShapeOfCategory(Shape):
    category: int = 0


@dataclass(frozen=True)
class ShapeNetPartReader(BenchmarkReader):
    """Reads a shape. The folder that it lies in gives its sample's `category`."""

    up: Axis = "y"
    if_unlabelled: ClassVar[str] = "it has no seventh column, and no .seg file in points_label"

    def points(self, tree: FileTree, name: str) -> Shape:
        if not name.endswith(".txt") or self.columns is not None:
            return super().points(tree, name)
        content = tree.read(name)
        has_normals = len(content.lstrip().partition(b"\n")[0].split()) in (6, 7)
        return read_shape(name, content, _COLUMNS if has_normals else None, self.named)

    def labels(self, tree: FileTree, name: str, shape: Shape) -> Labels | None:
        if (category := _category(tree, name)) is None:
            return None
        _, title, count = CATEGORIES[category]
        first = sum(parts for _, _, parts in CATEGORIES[:category])
        if name.endswith(".pts"):  # that edition counts each category's parts from 1
            if "/" not in name:  # the labels lie above the tree
                tree, name = FileTree(tree.path.absolute().parent), f"{tree.folder_of(name).name}/{name}"
            labels, lowest = point_labels(tree, name, shape) if label_file(tree, name) else None, 1
        else:
            labels, lowest = shape.labels(), first
        if labels is not None and len(outside := labels[(labels < lowest) | (labels >= lowest + count)]):
            raise DataError(f"it has the label {outside[0]}, but those of {title} are {lowest} to {lowest + count - 1}")
        return None if labels is None else labels - lowest + first

    def shape(self, tree: FileTree, name: str) -> Shape:
        shape, category = super().shape(tree, name), _category(tree, name)
        return shape if category is None else _ShapeOfCategory(**vars(shape), category=category)

    def reading(self, shape: Shape) -> Reading:
        reading = super().reading(shape)
        extra = {"category": np.int64(shape.category)} if isinstance(shape, _ShapeOfCategory) else {}
        return dataclasses.replace(reading, sample=reading.sample | extra)

    def whole_fields(self, tree: FileTree, files: Sequence[str]) -> dict[str, Any]:
        return {"category": np.array([_category(tree, file) for file in files], np.int64)}


def _listed(listing: BenchmarkFiles) -> dict[str, str]:
    """Read the split of each CATEGORY/SHAPE from the official lists."""
    splits: dict[str, str] = {}
    for split in ("train", "val", "test"):
        file = f"shuffled_{split}_file_list.json"
        if not (name := topmost(listing.all_names, file)):
            raise DataError(
                f"{listing.tree.path} lacks train_test_split/{file}, which comes with the data set. "
                "Name the folder that holds train_test_split, or unpack the archive again."
            )
        path = listing.tree.path / name
        try:
            entries = json.loads(listing.tree.read(name))
        except (DataError, ValueError, RecursionError) as error:
            raise DataError(f"{path} cannot be read ({error}). Unpack it again.") from error
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise DataError(f"{path} is not a list of entries like shape_data/02691156/NAME. Unpack it again.")
        for shape in ("/".join(entry.split("/")[-2:]) for entry in entries):
            if splits.setdefault(shape, split) != split:
                raise DataError(f"{path} names {shape}, as does the list of {splits[shape]}. Unpack both again.")
    return splits


@built_in
class ShapeNetPart(Benchmark):
    """The ShapeNetPart benchmark: shapes of 16 categories, with 50 parts. This is `data=shapenet_part`.

    It reads shapenetcore_partanno_segmentation_benchmark_v0, or its edition with normals, in the split of its lists.
    Samples are as those of `Parts`, with a `category` from 0 to 15. A model is given that if its `forward` has the
    argument.

    Args:
        path: A folder or a zip archive with the categories' folders and train_test_split in it.
        features: The fields that the model gets beside the coordinates. `auto` takes the normals of the edition that
            has them.

    Raises:
        DataError: The path does not hold such data, or a file cannot be read.
    """

    file_reader = ShapeNetPartReader
    layout = Layout(
        "ShapeNetPart",
        [f"{name}_{part + 1}" for _, name, parts in CATEGORIES for part in range(parts)],
        "02691156/NAME.txt or 02691156/points/NAME.pts",
        re.compile(rf"/(?P<category>{'|'.join(_NUMBERS)})/(points/|points_label/)?(?P<shape>[^/]+)\.(txt|pts|seg)$"),
    )

    def __init__(
        self,
        path: str,
        features: Features = "auto",
        normalise: Normalisation = "sphere",
        up: Axis = "y",
        ignore_index: int = -1,
        skip_bad_files: bool = False,
        feature_scales: Scales = "auto",
        folds: FoldCount | None = None,
        fold: int | None = None,
        group_by: str | None = None,
    ) -> None:
        reader, listing = ShapeNetPartReader(None, features, normalise, up), BenchmarkFiles(path, self.layout)
        shapes = {
            "/".join(shape): listing.only(found)
            for shape, names in listing.members.items()
            if (found := [name for name in names if not name.endswith(".seg")])
        }
        splits, folding = listing.compare_with_lists(_listed(listing), shapes), Folds(folds, fold, group_by)
        super().__init__(listing, splits, reader, ignore_index, feature_scales, skip_bad_files, folding)
