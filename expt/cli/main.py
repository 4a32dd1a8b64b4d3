"""Picks the subcommand."""

import argparse
import importlib
import sys

COMMANDS = {
    "run": ("expt.run", "train, resume or sweep; see `expt run --help`"),
    "compare": ("expt.cli.compare", "runs side by side, as a table or a plot"),
    "evaluate": ("expt.cli.evaluate", "score a run, on its own data or on other data"),
    "probe": ("expt.cli.probe", "score a linear classifier on a frozen run's embeddings"),
    "predict": ("expt.cli.predict", "predict on your files"),
    "view": ("expt.cli.view", "clouds, labels, predictions and errors in 3D, as one page"),
    "export": ("expt.cli.export", "write a run's model as safetensors or ONNX"),
    "rerun": ("expt.cli.rerun", "train a run again from its stored config and code, and compare"),
    "clean": ("expt.cli.clean", "show what can be deleted among the runs, and delete it if told to"),
    "completion": ("expt.cli.completion", "tab completion for bash and zsh"),
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        importlib.import_module(COMMANDS[sys.argv.pop(1)][0]).main()  # each command parses the rest itself
    else:
        _parser().parse_args(sys.argv[1:2] or ["--help"])  # shows the help, the version or the mistake, and exits


def _parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    description = "Experiments in which a run is a function of its config."
    parser = argparse.ArgumentParser(prog="expt", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"expt {version('expt')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
