"""Predictions on many files, as rows."""

import contextlib
import io
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from expt._base.files import atomic_writer, expanded
from expt._base.tables import aligned, printable, write_csv
from expt._base.terminal import print_problem
from expt.data.progress import progress
from expt.datasets.folders.listing import Listing
from expt.errors import ConfigError, DataError
from expt.formats import LAS_SUFFIXES
from expt.formats.tree import FileTree
from expt.inference.label_files import MARK, LabelFiles, LasOptions, folded
from expt.inference.predictor import Prediction, Predictor
from expt.inference.score_files import Row, as_cell, check_writable
from expt.inference.sources import naming_input
from expt.runs.records import to_json
from expt.surveys.predicted_files import is_prediction

_EMBEDDINGS = ".embeddings.npy"


def _files_in(folder: str, suffixes: Sequence[str] | None) -> list[str]:
    if suffixes is not None:
        return Listing(folder, suffixes, "*", [".seg"]).files
    if found := sorted(FileTree(Path(folder).absolute()).stamps()):
        return found
    raise DataError(f"{folder} holds no file.")


def input_files(
    names: Sequence[str], suffixes: Sequence[str] | None, out: Path | None = None
) -> Iterator[tuple[str, DataError | None]]:
    """A folder stands for its files in order of name, or for an error. Earlier predictions in `out` are left out."""
    for name in names:
        if not Path(name).is_dir():
            yield name, None
            continue
        try:
            found = [Path(name, file) for file in _files_in(name, suffixes) if not _is_output(file)]
        except DataError as error:
            yield name, DataError(str(error).removesuffix(" Check data.path."))
            continue
        if out is not None and Path(name).resolve() in (written := expanded(out).resolve()).parents:
            found = [file for file in found if not (written in file.resolve().parents and is_prediction(file))]
        yield from ((str(file), None) for file in found)
        if not found:
            yield name, DataError(f"{name} holds only the labels of earlier predictions. Name the input files.")


def _is_output(file: str) -> bool:
    return Path(Path(file).stem).suffix == MARK or file.endswith(_EMBEDDINGS)


def _is_las(file: str | Path) -> bool:
    return Path(file).suffix.lower() in LAS_SUFFIXES


def _row(file: str, prediction: Prediction, top: int) -> Row:
    row: Row = {"file": file, "class": prediction.class_name, "score": prediction.score}
    if not prediction.scores:
        return row | {"output": json.loads(to_json(prediction.output.tolist()))}
    if prediction.chosen is not None:
        row["chosen"] = prediction.chosen
    ranked = itertools.islice(prediction.scores.items(), min(top, len(prediction.scores)))
    return row | {"top": [{"class": name, "score": score} for name, score in ranked]}


class _Outputs:
    """Makes each file's row, and writes the labels of its points."""

    def __init__(self, predictor: Predictor, files: Sequence[Path], top: int, out: Path, las: LasOptions) -> None:
        self._predictor, self._top = predictor, top
        self._label_files, self._las_files = LabelFiles(out, files, predictor.class_names), None
        if predictor.segments and predictor.suffixes and any(map(_is_las, files)):
            from expt.surveys.las_files import LasFiles

            self._las_files = LasFiles(predictor, out, files, las)
        elif las != LasOptions():
            raise ConfigError(
                "--confidence, --codes and --overwrite are for a segmentation of LAS or LAZ files. Drop them."
            )

    def row(self, file: str, name: str) -> Row:
        """`name` is that of a LAS file's copy."""
        started = time.perf_counter()
        if self._las_files and _is_las(file):
            with naming_input(file):
                path, counts = self._las_files.write(Path(file), name)
            names, order = self._predictor.class_names, np.argsort(-counts, kind="stable")
            shares = {names[number]: float(counts[number] / counts.sum()) for number in order if counts[number]}
            prediction = Prediction(output=np.empty(0, np.float32), scores=shares)
            row: Row = _row(file, prediction, self._top) | {"points": int(counts.sum()), "las": str(path)}
        else:
            row = _row(file, prediction := self._predictor(file), self._top)
            if prediction.labels is not None and prediction.points is not None:
                row["points"] = len(prediction.labels)
                row |= self._label_files.write(Path(file), prediction.points, prediction.labels)
        if "las" in row or (self._predictor.windows and "points" in row):
            row["points_per_second"] = round(row["points"] / (time.perf_counter() - started))
        return row


class _Embeddings:
    """Writes each file's as `NAME.embeddings.npy`, where NAME keeps its suffix and its path within a folder."""

    def __init__(self, predictor: Predictor, layer: str, out: Path) -> None:
        self._predictor, self._layer, self._out = predictor, layer, expanded(out)
        self._written: dict[str, str] = {}
        check_writable(self._out)

    def row(self, file: str, name: str) -> Row:
        path = self._out / f"{name}{_EMBEDDINGS}"
        if (other := self._written.setdefault(folded(name), file)) != file:
            raise DataError(f"{file}: {path} is that of {other}; name the folder that holds both.")
        values = self._predictor.embed(file, self._layer)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_writer(path) as target:
                np.save(target, values)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
        return {"file": file, "shape": list(values.shape), "embeddings": str(path)}


def predict_files(
    predictor: Predictor,
    names: Sequence[str],
    top: int,
    out: Path,
    las: LasOptions | None = None,
    embeddings: str | None = None,
) -> Iterator[Row]:
    """A bad file is named on standard error, and gets a row with its `error`. Labels of points go into `out`.

    `embeddings` names a layer, whose output is then written in their place.
    """
    files = [
        (file, os.path.relpath(file, name) if file != name else Path(file).name, problem)
        for name in names
        for file, problem in input_files([name], predictor.suffixes, out)
    ]
    las = las or LasOptions()
    paths = [Path(file) for file, _, _ in files]
    outputs = _Embeddings(predictor, embeddings, out) if embeddings else _Outputs(predictor, paths, top, out, las)
    bar = progress(f"Predicting on {len(files):,} file(s)", len(files))
    with contextlib.nullcontext(lambda _: None) if predictor.windows else bar as advance:  # each file then has a bar
        for file, name, problem in files:
            try:
                if problem is not None:
                    raise problem
                yield outputs.row(file, name)
            except DataError as error:
                print_problem(f"Error: {printable(str(error))}")
                yield {"file": file, "class": None, "score": None, "error": str(error).removeprefix(f"{file}: ")}
            advance(1)


def _flattened(row: Row) -> Row:
    """With a column for each further class, and for each number of an output."""
    flat = {name: value for name, value in row.items() if name not in ("top", "output")}
    if "chosen" in row:
        flat["chosen"] = "; ".join(row["chosen"])
    for place, runner_up in enumerate(row.get("top", ())[1:], 2):
        flat |= {f"class_{place}": runner_up["class"], f"score_{place}": runner_up["score"]}
    if "output" in row:
        flat |= {f"output_{index}": value for index, value in enumerate(np.ravel(row["output"]).tolist())}
    return flat


def as_text(rows: list[Row], form: str) -> str:
    if form == "json":
        return json.dumps(rows, indent=2)
    flat = [_flattened(row) for row in rows]
    last = ("points", "points_per_second", "las", "ply", "labels", "error")
    header = sorted(dict.fromkeys(name for row in flat for name in row), key=last.__contains__)
    if form == "csv":
        write_csv(header, ([row.get(name) for name in header] for row in flat), text := io.StringIO())
        return text.getvalue().removesuffix("\n")

    shown = [name for name in header if name != "error" and any(row.get(name) is not None for row in flat)]
    return aligned(shown, ([as_cell(row.get(name)) for name in shown] for row in flat if "error" not in row))
