"""Predictions that go back into a copy of their LAS or LAZ file."""

import filecmp
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.files import expanded, unnamed_writer
from expt.errors import ConfigError, DataError, suggest
from expt.formats import LAS_SUFFIXES
from expt.formats.las.reading import LasFile
from expt.formats.las.rewriting import Rewriter, check_codes
from expt.formats.tree import open_file
from expt.inference.label_files import LasOptions, folded
from expt.inference.predictor import Predictor
from expt.inference.score_files import check_writable
from expt.surveys.predicted_files import is_prediction, remember_prediction


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file."""
    return (status.st_dev, status.st_ino) if os.path.isfile(path) and (status := path.stat()) else None  # noqa: PTH113


class LasFiles:
    """Writes into `folder`. It never replaces one of the `inputs`, and another file only if nothing is lost with it."""

    def __init__(self, predictor: Predictor, folder: Path, inputs: Iterable[Path], options: LasOptions) -> None:
        self._predictor, self._folder, self._options, codes = predictor, expanded(folder), options, options.codes
        if self._folder.suffix.lower() in LAS_SUFFIXES and not self._folder.is_dir():
            raise ConfigError(
                f"--out names a folder, in which each copy keeps its name. Give one in place of {folder}."
            )
        self._inputs, self._written = set(map(_identity, inputs)) - {None}, dict[str, Path]()
        for name in (name for name in codes if name not in predictor.class_names):
            raise ConfigError(f"--codes names {name}, no class of the run. {suggest(name, predictor.class_names)}")
        self._codes = [codes.get(*pair) for pair in zip(predictor.class_names, predictor.codes, strict=True)]

    def _destination(self, source: Path, name: str) -> Path:
        path = self._folder / name
        if _identity(path) in self._inputs:
            raise DataError(f"its copy would replace the input {path}; choose another folder with --out")
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is no ordinary file; choose another folder with --out")
        if (other := self._written.setdefault(folded(name), source)) != source:
            raise DataError(f"the copy of {other} is {path} too; name the folder that holds both, or use another --out")
        if path.exists() and not (self._options.overwrite or is_prediction(path) or filecmp.cmp(path, source, False)):
            raise DataError(
                f"its copy would replace {path}, which is not known as an earlier prediction and may hold true "
                "classes; choose another folder with --out, or add --overwrite"
            )
        return path

    def write(self, source: Path, name: str) -> tuple[Path, NDArray[np.int64]]:
        """As `name` within the folder. Returns the copy's path and the number of points of each class."""
        counts, codes = np.zeros(len(self._codes), np.int64), np.array(self._codes)

        def next_classes(count: int) -> tuple[NDArray[Any], NDArray[Any]]:
            labels, confidence = classes.take(count)
            counts[:] += np.bincount(labels, minlength=len(counts))
            return codes[labels], confidence

        with open_file(source) as file:
            las, path, before = LasFile(file), self._destination(source, name), source.stat()
            check_codes(las, zip(self._predictor.class_names, self._codes, strict=True))
            rewriter = Rewriter(las, self._options.confidence)
            check_writable(path.parent)
            with self._predictor.point_classes(source) as classes:
                if (source.stat().st_mtime_ns, len(classes)) != (before.st_mtime_ns, las.count):
                    raise DataError("it changed while it was predicted; try again")
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with unnamed_writer(path) as out:
                        rewriter.write(out, next_classes)
                except OSError as error:
                    raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
        remember_prediction(path)
        return path, counts
