"""What commands print: lines, progress and tables.

Users' text stays text: nothing reads it as a formula, a link or a control code.
"""

import contextlib
import csv
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from expt._base.masking import hidden

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_IN_LATEX = str.maketrans(
    {letter: "\\" + letter for letter in "&%$#_{}"}
    | {letter: "{" + letter + "}" for letter in "[]*`"}  # after a line's end, or a ? or !, they would be read with it
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
)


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
    text = hidden(text)
    if is_interactive():
        console.print(text, soft_wrap=True)  # above the progress bar, if one is shown
    else:
        _write(text, sys.stdout)


def print_problem(text: str) -> None:
    """Print a warning or an error. Control codes, as from a quoted file, are shown and not obeyed."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], hidden(text))
    if is_interactive() and os.isatty(2):
        console.print(text, style="yellow", soft_wrap=True)
    else:
        _write(text, sys.stderr)


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar, or in a pipe a line now and then. The block gets a function to call with each amount done."""
    log.info("%s", description)
    if is_interactive():
        columns = TextColumn(" "), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info("  %d%% done", 100 * done // max(total, done))
            last_line = time.monotonic()

    yield advance


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _is_guarded(text: str) -> bool:
    """Whether CSV has this text behind an apostrophe: a formula, also one with apostrophes of its own before it."""
    return text.lstrip("'").lstrip()[:1] in tuple("=+-@") and not _NUMBER.fullmatch(text)


def _inert(cell: Any) -> Any:
    """Mark text that looks like a formula with an apostrophe, by which spreadsheets know it for text."""
    if not isinstance(cell, str):
        return cell
    cell = printable(cell)
    return f"'{cell}" if _is_guarded(cell) else cell


def read_csv(text: str) -> list[dict[str, str]]:
    """The rows that `write_csv` wrote, without the apostrophes that it added."""
    header, *rows = (
        [cell[1:] if cell.startswith("'") and _is_guarded(cell[1:]) else cell for cell in row]
        for row in csv.reader(text.splitlines() or [""])
    )
    return [dict(zip(header, row, strict=False)) for row in rows]


def write_csv(header: Sequence[str], rows: Iterable[Sequence[Any]], stream: TextIO) -> None:
    # All text is quoted, since some spreadsheets also split at semicolons.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_inert(cell) for cell in row] for row in [header, *rows])


def _padded(lines: list[list[str]]) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [[cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)] for line in lines]


def aligned(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose columns are never cut or wrapped. rich's Table takes seconds for a thousand rows."""
    lines = _padded([[printable(cell) for cell in row] for row in [header, *rows]])
    lines.insert(1, ["-" * cell_len(cell) for cell in lines[0]])
    return "\n".join("  ".join(line).rstrip() for line in lines)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # An underscore within a word has no meaning.
    special = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    lines = _padded([[special.sub(r"\\\g<0>", printable(cell)) for cell in row] for row in [header, *rows]])
    lines.insert(1, ["-" * cell_len(cell) for cell in lines[0]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """A `tabular` with the rules of the booktabs package. The first `labels` columns are set flush left."""
    cells = [[re.sub("-(?=-)", "-{}", printable(cell).translate(_IN_LATEX)) for cell in row] for row in [header, *rows]]
    first, *others = (" & ".join(line) + r" \\" for line in _padded(cells))
    begin = r"\begin{tabular}{" + "l" * labels + "r" * (len(header) - labels) + "}"
    return "\n".join([begin, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"])
