"""`expt view`"""

import argparse
import contextlib
import sys
from pathlib import Path

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import READING_OPTIONS, add_reading_options, parser_for
from expt.errors import DataError


def parser() -> argparse.ArgumentParser:
    parser = parser_for("view", "Write one page that shows clouds, labels, predictions and errors in 3D, offline.")
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="a file or a folder; by default, files that the run held out"
    )
    parser.add_argument("--out", type=Path, default=Path("view.html"), metavar="PAGE", help="by default view.html")
    parser.add_argument(
        "--max-points",
        type=int,
        default=2_000_000,
        metavar="N",
        help="of the whole page; larger clouds are thinned evenly (default 2000000)",
    )
    add_reading_options(parser)
    return parser


def _parse() -> argparse.Namespace:
    arguments = parser().parse_intermixed_args()
    if arguments.max_points < 1:
        parser().error("--max-points must be 1 or more")
    return arguments


def main() -> None:
    arguments = _parse()
    with exit_on_error():
        from expt._base.terminal import print_line
        from expt.clouds.predictor import Predictor
        from expt.log.messages import messages_to_console
        from expt.viewer.viewing import view

        # Standard output is for the result alone, whatever the user's model prints.
        with contextlib.redirect_stdout(sys.stderr), messages_to_console("warning"):
            predictor = Predictor(arguments.run, **{name: getattr(arguments, name) for name in READING_OPTIONS})
            with messages_to_console("info" if predictor.windows else "warning"):  # a survey may take minutes
                viewed = view(predictor, arguments.files, arguments.out, arguments.max_points)
        print_line(viewed.summary)
        if viewed.bad:
            raise SystemExit(DataError.exit_status)
