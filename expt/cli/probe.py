"""`expt probe`"""

import argparse
import contextlib
import sys
from pathlib import Path

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import parser_for


def parser() -> argparse.ArgumentParser:
    parser = parser_for("probe", "Fit a linear classifier to a frozen run's embeddings, and score it.")
    parser.add_argument(
        "overrides", metavar="OVERRIDE", nargs="*", help="other data, such as data=cloud_folder data.path=DIR"
    )
    parser.add_argument("--layer", default="auto", help="a module's name, or output; auto: the head's input")
    parser.add_argument("--rows", type=int, metavar="N", help="fit on at most N samples or points (default 200,000)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for the files; by default under evaluations/"
    )
    parser.add_argument("--format", choices=["table", "json"], default="table", help="how the result is printed")
    return parser


def main() -> None:
    arguments = vars(parser().parse_intermixed_args())
    with exit_on_error():
        from expt._base.terminal import print_line
        from expt.inference.probing import ROWS, run_probe
        from expt.inference.scorer import EvaluationOptions
        from expt.log.messages import messages_to_console

        form, layer, rows = (arguments.pop(name) for name in ("format", "layer", "rows"))
        with contextlib.redirect_stdout(sys.stderr if form == "json" else sys.stdout), messages_to_console():
            evaluation = run_probe(EvaluationOptions(**arguments), layer, ROWS if rows is None else rows)
        print_line(evaluation.as_json().rstrip() if form == "json" else f"\n{evaluation}")
