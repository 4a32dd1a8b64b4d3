"""Predictions on many files: their rows, and a label for each point as a coloured PLY file and as text."""

import colorsys
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from expt._base.files import atomic_writer, write_atomically
from expt._base.tables import aligned, printable, write_csv
from expt._base.terminal import print_problem
from expt.data.folders.listing import Listing
from expt.data.progress import progress
from expt.data.tree import FileTree
from expt.errors import ConfigError, DataError
from expt.inference.predictor import Prediction, Predictor
from expt.inference.score_files import Row, as_cell
from expt.runs.records import to_json

MARK = ".labels"  # before the suffix, so that these files are not taken for inputs
_VERTEX = [("x", "<f8"), ("y", "<f8"), ("z", "<f8"), ("red", "u1"), ("green", "u1"), ("blue", "u1"), ("label", "<i4")]
_PLY_TYPES = {"<f8": "double", "u1": "uchar", "<i4": "int"}


def palette(count: int) -> NDArray[np.uint8]:
    """Hues a golden angle apart, in three shades, so that no two nearby classes look alike."""
    shades = ((0.85, 0.95), (0.55, 1.0), (0.95, 0.65))
    colours = [colorsys.hsv_to_rgb(number * 0.381966 % 1, *shades[number % 3]) for number in range(count)]
    return np.asarray(np.round(255 * np.array(colours)), np.uint8)


def _ply(points: NDArray[np.float64], labels: NDArray[np.int64], class_names: Sequence[str]) -> bytes:
    vertices = np.empty(len(points), _VERTEX)
    columns = (*points.T, *palette(int(labels.max()) + 1)[labels].T, labels)
    for (name, _), column in zip(_VERTEX, columns, strict=True):
        vertices[name] = column
    header = [
        "ply",
        "format binary_little_endian 1.0",
        # Some readers end the header at its keyword wherever that stands.
        *(
            f"comment label {n}: {ascii(name)[1:-1].replace('end_header', 'end header')}"
            for n, name in enumerate(class_names)
        ),
        f"element vertex {len(points)}",
        *(f"property {_PLY_TYPES[kind]} {name}" for name, kind in _VERTEX),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()


class LabelFiles:
    """Writes into `folder`, and never over one of the `inputs` or a file that it has written."""

    def __init__(self, folder: Path, inputs: Iterable[Path], class_names: Sequence[str]) -> None:
        self._folder, self._class_names = folder, class_names
        self._taken = {str(path.resolve()).casefold() for path in inputs}  # some file systems ignore case

    def _free_paths(self, stem: str) -> list[Path]:
        stem, number = stem.encode(errors="replace")[:200].decode(errors="ignore"), 1
        while True:
            paths = [self._folder / f"{stem}{f'-{number}' * (number > 1)}{MARK}{end}" for end in (".ply", ".txt")]
            if not (names := {str(path.resolve()).casefold() for path in paths}) & self._taken:
                self._taken |= names
                return paths
            number += 1

    def write(self, source: Path, points: NDArray[np.float64], labels: NDArray[np.int64]) -> dict[str, str]:
        """Returns the paths of `ply` and `labels`."""
        ply, text = self._free_paths(source.stem)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_writer(ply) as file:
                file.write(_ply(points, labels, self._class_names))
            write_atomically(text, "".join(f"{label}\n" for label in labels.tolist()))
        except OSError as error:
            raise ConfigError(f"Cannot write into {self._folder}: {error.strerror}. Choose another --out.") from error
        return {"ply": str(ply), "labels": str(text)}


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
    ranked = itertools.islice(prediction.scores.items(), top)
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
