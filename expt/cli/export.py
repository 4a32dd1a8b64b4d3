"""`expt export`"""

import argparse
from pathlib import Path

from expt.cli.exits import exit_on_error
from expt.cli.stored_runs import parser_for


def _shape(text: str) -> list[int]:
    sizes = text.split(",")
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 3,224,224")
    return list(map(int, sizes))


def parser() -> argparse.ArgumentParser:
    parser = parser_for("export", "Write a run's model for use elsewhere, and check the file against the model.")
    parser.add_argument(
        "--format",
        choices=["safetensors", "onnx", "huggingface"],
        help="by default, that of the file's suffix; huggingface writes a folder",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--shape", type=_shape, help="the shape of one ONNX input, if not the training data's: 2048,3")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    with exit_on_error():
        from expt.inference.exporting import export

        export(**vars(arguments))
