"""What `expt predict` writes of a segmented cloud: label files, or a copy of its LAS or LAZ file."""

import filecmp
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.files import expanded, unnamed_writer
from expt.clouds.label_files import LabelFiles
from expt.clouds.predictor import Predictor
from expt.datasets.sample_readers import CloudReader
from expt.errors import ConfigError, DataError, suggest
from expt.formats import LAS_SUFFIXES
from expt.formats.tree import open_file
from expt.inference.prediction_files import Input, Outputs, folded
from expt.inference.predictor import Prediction, naming_input
from expt.inference.score_files import Row, check_writable, writing
from expt.runs.outputs import OutputGuard, note_output


@dataclass(frozen=True)
class LasOptions:
    """How labels go into a copy of a LAS file. `codes` has other codes for some classes, by name."""

    confidence: bool = False
    codes: Mapping[str, int] = field(default_factory=dict)
    overwrite: bool = False


def _is_las(file: str | Path) -> bool:
    return Path(file).suffix.lower() in LAS_SUFFIXES


def _identity(path: Path) -> tuple[int, int] | None:
    """Numbers that are the same for every name of one file."""
    return (status.st_dev, status.st_ino) if os.path.isfile(path) and (status := path.stat()) else None  # noqa: PTH113


class LasFiles:
    """Writes classified copies. It never replaces one of the `inputs`, and another file only if nothing is lost."""

    def __init__(self, predictor: Predictor, folder: Path, inputs: Iterable[Path], options: LasOptions) -> None:
        self._predictor, self._folder, self._options, codes = predictor, expanded(folder), options, options.codes
        if _is_las(self._folder) and not self._folder.is_dir():
            raise ConfigError(
                f"--out names a folder, in which each copy keeps its name. Give one in place of {folder}."
            )
        self._guard = OutputGuard(predictor.stored.path, self._folder)
        self._inputs, self._written = set(map(_identity, inputs)) - {None}, dict[str, Path]()
        if unknown := [name for name in codes if name not in predictor.class_names]:
            hint = suggest(unknown[0], predictor.class_names)
            raise ConfigError(f"--codes names {unknown[0]}, no class of the run. {hint}")
        self._codes = [codes.get(*pair) for pair in zip(predictor.class_names, predictor.codes, strict=True)]

    def _destination(self, source: Path, name: str) -> Path:
        path = self._folder / name
        if _identity(path) in self._inputs:
            raise DataError(f"its copy would replace the input {path}; choose another folder with --out")
        if (other := self._written.setdefault(folded(name), source)) != source:
            raise DataError(f"the copy of {other} is {path} too; name the folder that holds both, or use another --out")
        if objection := self._guard.objection(path, overwrite=True):
            raise DataError(f"{path} {objection}; choose another folder with --out")
        objection = self._guard.objection(path, overwrite=self._options.overwrite)
        if objection and not filecmp.cmp(path, source, shallow=False):
            raise DataError(
                f"its copy would replace {path}, which {objection} and may hold true classes; choose another folder "
                "with --out, or add --overwrite"
            )
        return path

    def write(self, source: Path, name: str) -> tuple[Path, NDArray[np.int64]]:
        """Write the copy as `name` within the folder, and give its path and the number of points of each class."""
        from expt.formats.las import LasFile, Rewriter, check_codes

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
                with writing(path), unnamed_writer(path) as out:
                    rewriter.write(out, next_classes)
        note_output(path, path)
        return path, counts


class CloudOutputs(Outputs):
    """Outputs with the labels of a cloud's points, unless the data set's reader writes predictions itself."""

    _predictor: Predictor

    def __init__(
        self,
        predictor: Predictor,
        inputs: Sequence[Input],
        out: Path,
        top: int,
        embeddings: str | None,
        las: LasOptions,
    ) -> None:
        super().__init__(predictor, inputs, out, top, embeddings)
        files = [Path(each.path) for each in inputs]
        self._label_files, self._las_files = LabelFiles(out, files, predictor.class_names), None
        if embeddings:
            return
        if predictor.segments and isinstance(predictor.reader, CloudReader) and any(map(_is_las, files)):
            self._las_files = LasFiles(predictor, out, files, las)
        elif las != LasOptions():
            raise ConfigError(
                "--confidence, --codes and --overwrite are for a segmentation of LAS or LAZ files. Drop them."
            )

    def row(self, source: Input) -> Row:
        started = time.perf_counter()
        if self._las_files and _is_las(source.path):
            row = self._las_row(self._las_files, source)
        else:
            row = super().row(source)
        if "las" in row or (self._predictor.windows and "points" in row):
            row["points_per_second"] = round(row["points"] / (time.perf_counter() - started))
        return row

    def _las_row(self, files: LasFiles, source: Input) -> Row:
        with naming_input(source.path):
            path, counts = files.write(Path(source.path), source.name)
        names, order = self._predictor.class_names, np.argsort(-counts, kind="stable")
        shares = {names[number]: float(counts[number] / counts.sum()) for number in order if counts[number]}
        prediction = Prediction(output=np.empty(0, np.float32), scores=shares)
        return self._row_of(source, prediction) | {"points": int(counts.sum()), "las": str(path)}

    def _write_otherwise(self, source: Input, prediction: Prediction) -> Row:
        if prediction.labels is None or prediction.points is None:
            return {}
        paths = self._label_files.write(Path(source.path), prediction.points, prediction.labels)
        return {"points": len(prediction.labels), **paths}
