"""`expt probe`"""

import argparse

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import add_score_options, parser_for, print_scores


def parser() -> argparse.ArgumentParser:
    parser = parser_for("probe", "Fit a linear classifier to a frozen run's embeddings, and score it.")
    parser.add_argument(
        "overrides", metavar="OVERRIDE", nargs="*", help="other data, such as data=cloud_folder data.path=DIR"
    )
    parser.add_argument("--layer", default="auto", help="a module's name, or output; auto: the head's input")
    parser.add_argument("--rows", type=int, metavar="N", help="fit on at most N samples or points (default 200,000)")
    add_score_options(parser)
    return parser


def main() -> None:
    arguments = vars(parser().parse_intermixed_args())
    with exit_on_error():
        from expt.inference.probing import ROWS, run_probe
        from expt.inference.scorer import EvaluationOptions

        form, layer, rows = (arguments.pop(name) for name in ("format", "layer", "rows"))
        print_scores(lambda: run_probe(EvaluationOptions(**arguments), layer, ROWS if rows is None else rows), form)
