"""What the commands on a trained run share."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"expt {command}", description=description, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="a run folder, whose best checkpoint is taken, or a checkpoint")
    parser.add_argument(
        "--weights",
        choices=["auto", "raw", "ema"],
        default="auto",
        help="auto (the default) takes those that ckpt.monitor watched",
    )
    parser.add_argument(
        "--trust", action="store_true", help="let someone else's checkpoint import and run the code that it names"
    )
    return parser


def add_score_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for the files; by default under evaluations/"
    )
    parser.add_argument("--format", choices=["table", "json"], default="table", help="how the result is printed")


def print_scores(score: Callable[[], Any], form: str) -> None:
    """Print the Evaluation that `score` makes. JSON is alone on standard output, whatever the user's code prints."""
    from expt._base.terminal import print_line
    from expt.log.messages import messages_to_console

    with contextlib.redirect_stdout(sys.stderr if form == "json" else sys.stdout), messages_to_console():
        evaluation = score()
    print_line(evaluation.as_json().rstrip() if form == "json" else f"\n{evaluation}")


READING_OPTIONS = ("weights", "trust", "device", "up", "columns", "units", "votes")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that go to a Predictor. With those of `parser_for`, they are the READING_OPTIONS."""
    parser.add_argument("--up", choices=["x", "y", "z"], help="the files' vertical axis, if it is not the data's")
    parser.add_argument(
        "--columns", type=lambda text: text.split(","), help="the columns of tables without a header: x,y,z,r,g,b"
    )
    parser.add_argument(
        "--units", choices=["m", "cm", "mm", "ft", "us_ft"], help="the units of surveys that state none"
    )
    parser.add_argument("--votes", type=int, metavar="N", help="average N passes through data.transforms.vote")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="where the model runs")
