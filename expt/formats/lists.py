"""Text files with one entry a line: the labels of a cloud's points, or the names of classes."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from expt._base.text import SAVE_AS_UTF8, is_garbled
from expt.errors import DataError
from expt.formats.text import Lines, read_text
from expt.formats.values import labels


def read_labels(content: bytes) -> NDArray[np.int64]:
    lines = Lines(content)
    rows = range(len(lines.texts))
    if rows and lines.texts[0].strip("\"'")[:1].isalpha() and lines.texts[0].lower() not in ("nan", "inf"):
        rows = rows[1:]  # a header
    if not rows:
        raise DataError("it has no labels")
    for index in rows:
        if len(lines.texts[index].split()) > 1:
            raise lines.error(index, f"expected one label a line, found {lines.texts[index][:60]!r}")
    return labels(lines.numbers(rows, [0], np.float64, "a class number", value="a label"))


def read_names(content: bytes) -> list[str]:
    """Blank lines and lines that start with # do not count."""
    lines = (line.strip() for line in unicodedata.normalize("NFC", read_text(content)).splitlines())
    names = [line for line in lines if line and not line.startswith("#")]
    if not names:
        raise DataError("it names no class")
    if garbled := next(filter(is_garbled, names), None):
        raise DataError(f"the name {garbled!r} is in another encoding; {SAVE_AS_UTF8}")
    if len(set(names)) < len(names):
        raise DataError(f"it names {next(name for name in names if names.count(name) > 1)!r} twice")
    return names
