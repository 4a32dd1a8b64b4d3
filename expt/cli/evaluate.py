"""`expt evaluate`"""

import argparse
import functools

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import add_score_options, parser_for, print_scores
from expt.dist.environment import rank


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
    add_score_options(parser)
    return parser


def main() -> None:
    arguments = vars(parser().parse_intermixed_args())
    with exit_on_error():
        speaks = rank() == 0
    with exit_on_error(speaks):
        from expt.config.jobs import Job
        from expt.inference.evaluating import run_evaluation
        from expt.inference.scorer import EvaluationOptions
        from expt.launch.supervisor import execute

        form, options = arguments.pop("format"), EvaluationOptions(**arguments)
        execute(
            Job.doing(functools.partial(print_scores, functools.partial(run_evaluation, options), form), options.dist)
        )
