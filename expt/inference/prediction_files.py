"""Predictions on many files, as rows."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from expt._base.tables import aligned, printable, write_csv
from expt._base.terminal import print_problem
from expt.data.folders.listing import Listing
from expt.data.progress import progress
from expt.data.tree import FileTree
from expt.errors import DataError
from expt.inference.label_files import MARK, LabelFiles
from expt.inference.predictor import Prediction, Predictor
from expt.inference.score_files import Row, as_cell
from expt.runs.records import to_json


def _files_in(folder: str, suffixes: Sequence[str] | None) -> list[str]:
    if suffixes is not None:
        return Listing(folder, suffixes, "*", [".seg"]).files
    if found := sorted(FileTree(Path(folder).absolute()).stamps()):
        return found
    raise DataError(f"{folder} holds no file.")


def _files(names: Sequence[str], suffixes: Sequence[str] | None) -> Iterator[tuple[str, DataError | None]]:
    """A folder stands for its files in order of name, or for an error."""
    for name in names:
        if not Path(name).is_dir():
            yield name, None
            continue
        try:
            found = [file for file in _files_in(name, suffixes) if Path(Path(file).stem).suffix != MARK]
        except DataError as error:
            yield name, DataError(str(error).removesuffix(" Check data.path."))
            continue
        yield from ((str(Path(name, file)), None) for file in found)
        if not found:
            yield name, DataError(f"{name} holds only the labels of earlier predictions. Name the input files.")


def _row(file: str, prediction: Prediction, top: int) -> Row:
    row: Row = {"file": file, "class": prediction.class_name, "score": prediction.score}
    if not prediction.scores:
        return row | {"output": json.loads(to_json(prediction.output.tolist()))}
    if prediction.chosen is not None:
        row["chosen"] = prediction.chosen
    ranked = itertools.islice(prediction.scores.items(), min(top, len(prediction.scores)))
    return row | {"top": [{"class": name, "score": score} for name, score in ranked]}


def predict_files(predictor: Predictor, names: Sequence[str], top: int, out: Path) -> Iterator[Row]:
    """A bad file is named on standard error, and gets a row with its `error`. Labels of points go into `out`."""
    files = list(_files(names, predictor.suffixes))
    label_files = LabelFiles(out, (Path(file) for file, _ in files), predictor.class_names)
    with progress(f"Predicting on {len(files):,} file(s)", len(files)) as advance:
        for file, problem in files:
            try:
                if problem is not None:
                    raise problem
                prediction = predictor(file)
            except DataError as error:
                print_problem(f"Error: {printable(str(error))}")
                yield {"file": file, "class": None, "score": None, "error": str(error).removeprefix(f"{file}: ")}
            else:
                row = _row(file, prediction, top)
                if prediction.labels is not None and prediction.points is not None:
                    row["points"] = len(prediction.labels)
                    row |= label_files.write(Path(file), prediction.points, prediction.labels)
                yield row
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
    last = ("points", "ply", "labels", "error")
    header = sorted(dict.fromkeys(name for row in flat for name in row), key=last.__contains__)
    if form == "csv":
        write_csv(header, ([row.get(name) for name in header] for row in flat), text := io.StringIO())
        return text.getvalue().removesuffix("\n")

    shown = [name for name in header if name != "error" and any(row.get(name) is not None for row in flat)]
    return aligned(shown, ([as_cell(row.get(name)) for name in shown] for row in flat if "error" not in row))
