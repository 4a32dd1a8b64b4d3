"""`expt predict`"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import READING_OPTIONS, add_reading_options, parser_for
from expt.config.targets import import_from, locate
from expt.errors import DataError


def _codes(text: str) -> dict[str, int]:
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    if not all(name and code.strip().isdecimal() for name, _, code in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list like wire=14,pole=15")
    return {name.strip(): int(code) for name, _, code in pairs}


def parser() -> argparse.ArgumentParser:
    parser = parser_for("predict", "Predict on files with a trained run. It needs no training data.")
    parser.add_argument("files", metavar="FILE", nargs="+", help="a file, or a folder, which is searched throughout")
    parser.add_argument("--format", choices=["table", "json", "csv"], default="table", help="how the result is printed")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="classes to list for each file (default 3)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="the folder for the predictions that are files",
    )
    parser.add_argument("--confidence", action="store_true", help="add each class's probability to LAS and LAZ files")
    parser.add_argument("--codes", type=_codes, help="other LAS codes for some of the run's classes: wire=14,pole=15")
    parser.add_argument("--overwrite", action="store_true", help="replace any LAS or LAZ file in --out but an input")
    parser.add_argument("--embeddings", metavar="LAYER", help="write a layer's output as .npy; auto: the head's input")
    parser.add_argument("--reader", metavar="MODULE.NAME", help="your FileReader, or function from a path to a sample")
    add_reading_options(parser)
    return parser


def _parse() -> argparse.Namespace:
    arguments = parser().parse_intermixed_args()
    if arguments.top < 1:
        parser().error("--top must be 1 or more")
    if arguments.embeddings and (arguments.confidence or arguments.codes):
        parser().error("--embeddings writes no classes, so drop --confidence and --codes")
    return arguments


def _reader(name: str | None) -> Callable[[Path], Any] | None:
    if name is None:
        return None
    import_from(Path.cwd())
    return locate(name, "--reader")


def main() -> None:
    arguments = _parse()
    with exit_on_error():
        from expt._base.terminal import print_line
        from expt.clouds.outputs import CloudOutputs, LasOptions
        from expt.clouds.predictor import Predictor
        from expt.inference.prediction_files import as_text, input_files, predict_files
        from expt.log.messages import messages_to_console

        # Standard output is for the result alone, whatever the user's model prints.
        with contextlib.redirect_stdout(sys.stderr), messages_to_console("warning"):
            options = {name: getattr(arguments, name) for name in READING_OPTIONS}
            predictor = Predictor(arguments.run, reader=_reader(arguments.reader), **options)
            with messages_to_console("info" if predictor.windows else "warning"):  # a survey may take minutes
                las = LasOptions(arguments.confidence, arguments.codes or {}, arguments.overwrite)
                inputs = list(input_files(predictor, arguments.files, arguments.out))
                outputs = CloudOutputs(predictor, inputs, arguments.out, arguments.top, arguments.embeddings, las)
                rows = list(predict_files(predictor, inputs, outputs))
        bad = sum("error" in row for row in rows)
        if bad < len(rows) or arguments.format != "table":
            print_line(as_text(rows, arguments.format))
        if bad:
            raise SystemExit(DataError.exit_status)
