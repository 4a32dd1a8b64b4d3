"""The console that every part writes to."""

import os
import re
import sys
from typing import TextIO

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        _discard(sys.stdout)


# Markup and emoji codes are off, so that users' names and paths are shown as they are.
console = _Console(markup=False, emoji=False, highlight=False)


def is_interactive() -> bool:
    return sys.stdout.isatty() and not console.is_dumb_terminal


def _discard(stream: TextIO) -> None:
    """Drop the output to a stream that nobody reads, as when Ctrl-C ended a `tee`. The run must still save."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        _discard(stream)


def print_line(text: str) -> None:
    if is_interactive():
        console.print(text, soft_wrap=True)  # above the progress bar, if one is shown
    else:
        _write(text, sys.stdout)


def print_problem(text: str) -> None:
    """Print a warning or an error. Control codes, as from a quoted file, are shown and not obeyed."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)
    if is_interactive() and os.isatty(2):
        console.print(text, style="yellow", soft_wrap=True)
    else:
        _write(text, sys.stderr)
