"""Rows of cells as text. A cell's text stays text: no format reads it as a formula, a link or a control code."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.cells import cell_len

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _inert(cell: Any) -> Any:
    """Mark text that looks like a formula with an apostrophe, by which spreadsheets know it for text."""
    if not isinstance(cell, str):
        return cell
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") and not _NUMBER.fullmatch(cell) else cell


def write_csv(header: Sequence[str], rows: Iterable[Sequence[Any]], stream: TextIO) -> None:
    # All text is quoted, since some spreadsheets also split at semicolons.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_inert(cell) for cell in row] for row in [header, *rows])


def _padded(lines: list[list[str]]) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [[cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)] for line in lines]


def aligned(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns that are never cut or wrapped. rich's Table takes seconds for a thousand rows."""
    lines = _padded([[printable(cell) for cell in row] for row in [header, *rows]])
    lines.insert(1, ["-" * cell_len(cell) for cell in lines[0]])
    return "\n".join("  ".join(line).rstrip() for line in lines)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # An underscore within a word has no meaning.
    special = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    lines = _padded([[special.sub(r"\\\g<0>", printable(cell)) for cell in row] for row in [header, *rows]])
    lines.insert(1, ["-" * cell_len(cell) for cell in lines[0]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


_IN_LATEX = str.maketrans(
    {letter: "\\" + letter for letter in "&%$#_{}"}
    | {letter: "{" + letter + "}" for letter in "[]*`"}  # after a line's end, or a ? or !, they would be read with it
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
)


def latex(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """A `tabular` with the rules of the booktabs package. The first `labels` columns are set flush left."""
    cells = [[re.sub("-(?=-)", "-{}", printable(cell).translate(_IN_LATEX)) for cell in row] for row in [header, *rows]]
    first, *others = (" & ".join(line) + r" \\" for line in _padded(cells))
    begin = r"\begin{tabular}{" + "l" * labels + "r" * (len(header) - labels) + "}"
    return "\n".join([begin, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"])
