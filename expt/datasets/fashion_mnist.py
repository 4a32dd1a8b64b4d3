"""Fashion-MNIST (Xiao et al., 2017)."""

import functools
import gzip
import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from expt._base.validation import FractionBelowOne, PositiveInt
from expt.data.folds import FoldCount, Folds
from expt.data.splits import Splits
from expt.datasets.arguments import built_in
from expt.datasets.cache import cached_folder, data_root
from expt.datasets.download import Archive, download
from expt.datasets.sample_readers import ImageReader, ImageSize
from expt.datasets.splitting import LabelledRows, Splitter
from expt.errors import DataError

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_FOLDERS = ("fashion-mnist", "fashion_mnist", "FashionMNIST/raw", "")
_TRAIN_SIZE = 60_000
_MOST_BYTES = 2**26
# The checksums are of the unpacked files, because Debian packs them anew.
_FILES = {
    "train-images-idx3-ubyte": (26_421_880, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"),
    "t10k-images-idx3-ubyte": (4_422_102, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
    "train-labels-idx1-ubyte": (29_515, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    "t10k-labels-idx1-ubyte": (5_148, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
}


def _find_or_download(root: Path, name: str, may_download: bool, url: str | None) -> Path:
    folders = [*(root / folder for folder in _FOLDERS), DEBIAN_FOLDER]
    for path in (folder / f"{name}{suffix}" for folder in folders for suffix in (".gz", "")):
        if path.is_file():
            return path
    if not may_download:
        raise DataError(
            f"Fashion-MNIST is not in {root}, and data.download is false. Put {name}.gz and its three fellows in "
            f"{folders[0]}, or install Debian's package dataset-fashion-mnist."
        )
    archive = Archive(f"{name}.gz", f"{(url or _ADDRESS).rstrip('/')}/{name}.gz", *_FILES[name], is_gzip=True)
    return download(archive, folders[0])


def _unpack(paths: dict[str, Path], folder: Path) -> None:
    for name, path in paths.items():
        try:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                content = file.read(_MOST_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {path}: {error}. Replace or remove it.") from error
        if hashlib.sha256(content).hexdigest() != _FILES[name][1]:
            raise DataError(f"{path} is damaged, or is not Fashion-MNIST's. Remove it, or change data.root.")
        kind, header = ("images", 16) if "images" in name else ("labels", 8)
        with (folder / kind).open("ab") as out:
            out.write(content[header:])


@dataclass(frozen=True)
class _Reader(ImageReader):
    size: ImageSize = 28
    channels: Literal[1, 3] = 1


@built_in
class FashionMNIST(Splits):
    """Fashion-MNIST: grey images of ten kinds of clothing. This is `data=fashion_mnist`.

    A sample is a dict with `x` (1, 28, 28), from 0 to 1, and the class number `y`.

    Args:
        val_fraction: The share of each training class that is held out for validation.
        train_size: Keep only this many training images, the same number of each class. None keeps all.
        url: A mirror of the folder that holds the four files.

    Raises:
        DataError: The files are damaged, or are missing and cannot be downloaded.
    """

    file_reader = _Reader
    arguments_outside_id = "root", "download", "url"

    def __init__(
        self,
        root: str | None = None,
        val_fraction: FractionBelowOne = 0.1,
        train_size: PositiveInt | None = None,
        download: bool = True,
        url: str | None = None,
        folds: FoldCount | None = None,
        fold: int | None = None,
    ) -> None:
        paths = {name: _find_or_download(data_root(root), name, download, url) for name in _FILES}
        checksums = [checksum for _, checksum in _FILES.values()]
        folder = cached_folder("Fashion-MNIST", checksums, None, functools.partial(_unpack, paths))
        pixels = np.memmap(folder / "images", np.uint8, "r").reshape(-1, 1, 28, 28)
        labels = np.fromfile(folder / "labels", np.uint8).astype(np.int64)
        splits = ["train"] * _TRAIN_SIZE + ["test"] * (len(labels) - _TRAIN_SIZE)
        rows = Splitter(val_fraction, 0, Folds(folds, fold)).rows(splits, labels)
        if train_size is not None:
            by_class = [rows["train"][labels[rows["train"]] == label] for label in range(len(CLASSES))]
            in_turn = np.concatenate([np.arange(len(each)) for each in by_class]).argsort(kind="stable")
            rows["train"] = np.sort(np.concatenate(by_class)[in_turn[:train_size]])
        datasets: dict[str, Any] = {split: LabelledRows(pixels, labels, members) for split, members in rows.items()}
        super().__init__(
            **datasets,
            class_names=CLASSES,
            description=f"Fashion-MNIST from {next(iter(paths.values())).parent}",
            fingerprint=" ".join(checksum[:16] for checksum in checksums),
        )
