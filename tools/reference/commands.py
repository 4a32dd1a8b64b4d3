"""The page of the commands, from their parsers. argparse's own help is laid out differently in each Python."""

import argparse
import textwrap
from collections.abc import Iterator

from expt._base.compat import actions_of
from expt.cli.main import COMMANDS, parser_of
from tools.reference.text import anchor, bullet, fenced, paragraph, sentence

# Hydra parses this command, so it has no parser to read.
_RUN = [
    fenced("expt run [-m] [GROUP=OPTION ...] [KEY=VALUE ...]", "text"),
    paragraph(
        "Train a run, resume it, or show its result if it has finished. `python -m expt.run` is the same command. "
        "[The config keys](config.md) are on their own page."
    ),
    "\n".join(
        [
            bullet("`-m`, `--multirun`: Make a run for each combination of values, as in `-m optim.lr=0.001,0.01`."),
            bullet("`--cfg job`: Print the config, and train nothing. With `--resolve`, interpolations are filled in."),
            bullet("`--help`: Show the groups, their options and the common overrides."),
            bullet("`--hydra-help`: Show Hydra's further flags."),
        ]
    ),
]


def _form(action: argparse.Action) -> str:
    """Write an argument as it is typed, such as `--top K`, or `[FILE ...]`."""
    choices = action.choices and f"{{{','.join(map(str, action.choices))}}}"
    value = str(action.metavar or choices or action.dest.upper())
    value = {"*": f"[{value} ...]", "+": f"{value} [{value} ...]", "?": f"[{value}]", 0: ""}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def _meaning(action: argparse.Action) -> str:
    text = (action.help or "") % vars(action)
    notes = [sentence(text)]
    if action.nargs != 0 and action.default not in (None, []) and "default" not in text:
        notes.append(f"The default is `{action.default}`.")
    if action.required and action.option_strings:
        notes.append("It is required.")
    if type(action).__name__ == "_AppendAction":
        notes.append("It may be given several times.")
    return " ".join(notes)


def _prose(text: str | None) -> Iterator[str]:
    """Turn help text into blocks. A part with indented lines, such as a list of examples, keeps its layout."""
    for part in textwrap.dedent(text or "").strip("\n").split("\n\n"):
        is_laid_out = any(line.startswith(" ") for line in part.splitlines())
        yield fenced(part, "text") if is_laid_out else paragraph(part)


def _blocks_of(parser: argparse.ArgumentParser) -> Iterator[str]:
    actions = [each for each in actions_of(parser) if each.dest != "help" and each.help != argparse.SUPPRESS]
    actions.sort(key=lambda each: (bool(each.option_strings), not (each.option_strings and each.required)))
    needed = [_form(each) for each in actions if each.required or not each.option_strings]
    if len(needed) < len(actions):
        needed.append("[OPTIONS]")
    yield fenced(" ".join([parser.prog, *needed]), "text")
    yield from _prose(parser.description)
    yield "\n".join(bullet(f"`{_form(each)}`: {_meaning(each)}") for each in actions)
    yield from _prose(parser.epilog)


def blocks() -> list[str]:
    text = ["# Commands", "Every command takes `--help`, and `expt --version` prints the version."]
    text.append(
        "\n".join(
            bullet(f"[`expt {name}`](#{anchor(f'expt {name}')}): {sentence(summary)}")
            for name, (_, summary) in COMMANDS.items()
        )
    )
    for name in COMMANDS:
        text += [
            f"## `expt {name}`",
            *(_RUN if name == "run" else _blocks_of(parser_of(name))),
        ]
    return text
