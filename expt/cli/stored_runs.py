"""The arguments that the commands on a trained run share."""

import argparse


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
