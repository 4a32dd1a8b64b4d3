"""`expt predict`"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import parser_for
from expt.config.targets import import_from, locate
from expt.errors import DataError


def _parse() -> argparse.Namespace:
    parser = parser_for("predict", "Predict on files with a trained run. It needs no training data.")
    parser.add_argument("files", metavar="FILE", nargs="+", help="a file, or a folder, which is searched throughout")
    parser.add_argument("--format", choices=["table", "json", "csv"], default="table")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="classes to list for each file (default 3)")
    parser.add_argument(
        "--out", type=Path, default=Path("predictions"), metavar="DIR", help="for the labels of a segmentation"
    )
    parser.add_argument("--up", choices=["x", "y", "z"], help="the files' vertical axis, if it is not the data's")
    parser.add_argument("--columns", type=lambda text: text.split(","), help="of tables without a header: x,y,z,r,g,b")
    parser.add_argument("--reader", metavar="MODULE.NAME", help="your function from a file's path to a sample")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    arguments = parser.parse_intermixed_args()
    if arguments.top < 1:
        parser.error("--top must be 1 or more")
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
        from expt.inference.prediction_files import as_text, predict_files
        from expt.inference.predictor import Predictor
        from expt.log.messages import messages_to_console

        # Standard output is for the result alone, whatever the user's model prints.
        with contextlib.redirect_stdout(sys.stderr), messages_to_console("warning"):
            options = {name: getattr(arguments, name) for name in ("weights", "device", "up", "columns", "trust")}
            predictor = Predictor(arguments.run, reader=_reader(arguments.reader), **options)
            rows = list(predict_files(predictor, arguments.files, arguments.top, arguments.out))
        bad = sum("error" in row for row in rows)
        if bad < len(rows) or arguments.format != "table":
            print_line(as_text(rows, arguments.format))
        if bad:
            raise SystemExit(DataError.exit_status)
