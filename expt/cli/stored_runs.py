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


READING_OPTIONS = ("weights", "trust", "device", "up", "columns", "units", "votes")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Of the commands that put files through a Predictor. With those of `parser_for`, they are READING_OPTIONS."""
    parser.add_argument("--up", choices=["x", "y", "z"], help="the files' vertical axis, if it is not the data's")
    parser.add_argument(
        "--columns", type=lambda text: text.split(","), help="the columns of tables without a header: x,y,z,r,g,b"
    )
    parser.add_argument(
        "--units", choices=["m", "cm", "mm", "ft", "us_ft"], help="the units of surveys that state none"
    )
    parser.add_argument("--votes", type=int, metavar="N", help="average N passes through data.transforms.vote")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="where the model runs")
