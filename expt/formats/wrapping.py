"""OFF and PLY do not tie a row to a line: some programs wrap rows, or write several in one line."""

from collections.abc import Sequence
from typing import Literal

from expt.errors import DataError
from expt.formats.text import Lines, count

# One number; a count and as many more; such a list, of which only the count is kept; what is left of the line.
Item = Literal["number", "list", "unused list", "rest"]


class _Words:
    def __init__(self, lines: Lines, first: int) -> None:
        self._lines, self.line = lines, first - 1
        self._left: list[str] = []  # of the current line, the last first

    def are_spent(self) -> bool:
        return not self._left and self.line + 1 >= len(self._lines.texts)

    def _next(self) -> str:
        if self.are_spent():
            raise DataError("it is cut off: it holds fewer numbers than its header promises")
        if not self._left:
            self.line += 1
            self._left = self._lines.texts[self.line].split()[::-1]
        return self._left.pop()

    def take(self, item: Item) -> list[str]:
        if item == "rest":
            return [self._next() for _ in range(len(self._left))]
        word = self._next()
        members = [] if item == "number" else [self._next() for _ in range(count(self._lines, self.line, word))]
        return [word, *members] if item == "list" else [word]


def one_row_a_line(lines: Lines, first: int, tables: Sequence[tuple[int, Sequence[Item]]]) -> Lines:
    """`tables` begin at the line `first`. Each has a number of rows, and what a row holds. No word may be left over."""
    words, texts, origins = _Words(lines, first), lines.texts[:first], list(range(first))
    for rows, items in tables:
        for _ in range(rows):
            texts.append(" ".join(word for item in items for word in words.take(item)))
            origins.append(words.line)
    if not words.are_spent():
        raise lines.error(words.line, "more numbers follow than the header counts")
    return lines.regrouped(texts, origins)
