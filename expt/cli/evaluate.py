"""`expt evaluate`"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import parser_for
from expt.dist.environment import rank

if TYPE_CHECKING:
    from expt.inference.scorer import EvaluationOptions


def parser() -> argparse.ArgumentParser:
    parser = parser_for("evaluate", "Score a trained run, on its own data or on other data.")
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        help="changes to the run's config, such as data=cloud_folder data.path=DIR, or dist.nproc=2",
    )
    parser.add_argument(
        "--split", help="train, val, test, all, or a named set such as val/clean; by default, the held-out ones"
    )
    parser.add_argument("--votes", type=int, metavar="N", help="average N passes through data.transforms.vote")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the votes (default 0)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for the files; by default under evaluations/"
    )
    parser.add_argument("--format", choices=["table", "json"], default="table", help="how the result is printed")
    return parser


def _evaluate(options: "EvaluationOptions", form: str) -> None:
    from expt._base.terminal import print_line
    from expt.inference.evaluating import run_evaluation
    from expt.log.messages import messages_to_console

    # JSON is alone on standard output, whatever the user's code prints.
    with contextlib.redirect_stdout(sys.stderr if form == "json" else sys.stdout), messages_to_console():
        evaluation = run_evaluation(options)
    print_line(evaluation.as_json().rstrip() if form == "json" else f"\n{evaluation}")


def main() -> None:
    arguments = vars(parser().parse_intermixed_args())
    with exit_on_error():
        speaks = rank() == 0
    with exit_on_error(speaks):
        from expt.config.jobs import Job
        from expt.inference.scorer import EvaluationOptions
        from expt.launch.supervisor import execute

        form, options = arguments.pop("format"), EvaluationOptions(**arguments)
        execute(Job.doing(functools.partial(_evaluate, options, form), options.dist))
