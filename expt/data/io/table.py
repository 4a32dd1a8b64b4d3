"""Text files with one point a line: x, y and z come first, unless a header row puts them elsewhere."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from expt.data.geometry import Shape
from expt.data.io.columns import fitting_names, named_fields, text_columns, unnamed_fields
from expt.data.io.text import Lines
from expt.errors import DataError

_NUMBER = re.compile(r"""["']?[-+]?(?:[.,]?\d|nan\b|inf(?:inity)?\b)""", re.IGNORECASE)
_THREE_CELLS = re.compile(r"(?:[,;\t] *[-+]?[0-9.]+){3}")  # of a point between its name and a long description
_ONLY_DELIMITERS = re.compile(r"""[\s,;"]*""")
_COMMENT_LINE = re.compile(r"#(?!\s*[,;])")  # not "#,x,y,z" or "Point #,x,y,z", whose # names a column
_AXES = {"x", "y", "z"}
_SURVEYORS_NAMES = {"easting": "x", "northing": "y", "elevation": "z"}
_PTS_NAMES = ("x", "y", "z", "intensity", "r", "g", "b")


def _names_the_axes(line: str) -> bool:
    return set(re.split(r'[\s,;"]+', line.lower())) >= _AXES


def _is_data(line: str) -> bool:
    """Mostly numbers count too, so that a first point with one spoiled value is not taken for a title."""
    numeric = [bool(_NUMBER.match(word)) for word in re.split(r"[\s,;]+", line) if word]
    is_mostly_numbers = 2 * sum(numeric) > len(numeric) or bool(_THREE_CELLS.search(line))
    return numeric[0] or (is_mostly_numbers and not _names_the_axes(line))


def _delimiter(line: str) -> str | None:
    if line.count(";") >= min(2, line.count(",") + 1):
        return ";"
    words = line.split()
    spaced = len(words) >= 3 and not any(word[0] == "," or word[-1] == "," or word.count(",") > 1 for word in words[:2])
    return None if spaced or "," not in line else ","


def _fields(line: str, delimiter: str | None) -> list[str]:
    if delimiter and '"' in line and len(line) < csv.field_size_limit():
        return next(csv.reader([line], delimiter=delimiter))
    return line.split(delimiter)


def _widths(line: str, delimiter: str | None) -> tuple[int, int]:
    """Without and with the empty cells at its end, as each line may end in a delimiter."""
    return len(_fields(line.rstrip(",; \t"), delimiter)), len(_fields(line, delimiter))


def _column_names(header: str, delimiter: str | None) -> list[str]:
    """Without quotes, CloudCompare's slashes, or units in brackets."""
    if not delimiter or delimiter not in header:
        delimiter = "\t" if header.count("\t") >= 2 else None
    titles = _fields(header, delimiter)
    names = [re.sub(r"[(\[].*", "", title).strip("\"'/ \t").lower() for title in titles]
    return names if set(names) >= _AXES else [_SURVEYORS_NAMES.get(name, name) for name in names]


def _is_spoiled_point(line: str, point: str) -> bool:
    """Such as `P1,n/a,2,3,oak`, which must not pass for a title."""
    delimiter = _delimiter(point)
    cells = _fields(line, delimiter)
    numbers = sum(bool(_NUMBER.match(cell.strip())) for cell in cells)
    return numbers > 1 and len(cells) == len(_fields(point, delimiter)) and not _names_the_axes(line)


def _point_rows(lines: Lines) -> tuple[list[int], list[int], bool]:
    """The lines before the points, the points' lines, and whether their number stands first, as in PTS."""
    rows = [i for i, text in enumerate(lines.texts) if not _ONLY_DELIMITERS.fullmatch(text)]
    first = next((n for n, i in enumerate(rows) if _is_data(lines.texts[i])), None)
    if first is None:
        raise DataError("it has no line of numbers")
    while first and _is_spoiled_point(lines.texts[rows[first - 1]], lines.texts[rows[first]]):
        first -= 1
    titles, rows = rows[:first], rows[first:]
    if not re.fullmatch(r"[0-9]{1,18}", promised := lines.texts[rows[0]]):
        return titles, rows, False
    if int(promised) != len(rows) - 1 or len(rows) == 1:
        raise lines.error(rows[0], f"it promises {promised} points, but {len(rows) - 1} follow")
    return titles, rows[1:], True


def _names_of_columns(lines: Lines, titles: list[int], first_row: int, delimiter: str | None) -> list[str] | None:
    """From the header row, or from a comment that fits, as NumPy writes one. None if neither names x, y and z."""
    filled, width = _widths(lines.texts[first_row], delimiter)
    headers = [lines.texts[row] for row in titles[:-3:-1]]  # a row of units may follow the header
    written = map(lines.above, [first_row, *titles[-1:]])
    headers += [line.replace("#", "") for line in written if not _COMMENT_LINE.match(line)]
    names = next((each for line in headers if set(each := _column_names(line, delimiter)) >= _AXES), None)
    if names is None:
        names = list(filter(None, _column_names(lines.above(first_row).lstrip("# "), delimiter)))
        return names if set(names) >= _AXES and len(names) == filled else None
    names = list(filter(None, names)) if len(names) > width else names  # "// x y z", "x [m] y [m] z [m]"
    if not filled <= len(names) <= width or any(names.count(axis) > 1 for axis in _AXES):
        raise lines.error(first_row, f"its {filled} column(s) do not fit the header row: {', '.join(names)[:80]}")
    return names


def _even_out(lines: Lines, rows: list[int], delimiter: str | None, axes: list[int]) -> None:
    """Check that all rows are equally wide, and turn decimal commas into points."""
    width = len(_fields(lines.texts[rows[0]], delimiter))
    if max(axes) >= width:
        raise lines.error(rows[0], f"expected x, y and z, found {width} column(s)")
    (x, y, z), with_comma, has_point = axes, None, False
    for i in rows:
        if len(fields := _fields(lines.texts[i], delimiter)) != width:
            raise lines.error(i, f"it has {len(fields)} column(s), but the first point has {width}")
        if delimiter != ",":
            coordinates = fields[x] + fields[y] + fields[z]
            has_point = has_point or "." in coordinates
            with_comma = i if with_comma is None and "," in coordinates else with_comma
            lines.texts[i] = lines.texts[i].replace(",", ".")
    if has_point and with_comma is not None:
        raise lines.error(with_comma, "its numbers have both commas and points; save it without thousands separators")


def read_table(content: bytes, columns: Sequence[str] | None = None) -> Shape:
    """`columns` serves where the file names none. Those that it skips may hold text."""
    lines = Lines(content, spaced=False)
    titles, rows, is_counted = _point_rows(lines)
    delimiter = _delimiter(lines.texts[rows[0]])
    names = _names_of_columns(lines, titles, rows[0], delimiter)
    filled, width = _widths(lines.texts[rows[0]], delimiter)
    if not names and is_counted and filled == len(_PTS_NAMES):
        names = list(_PTS_NAMES)
    elif not names and columns is not None:
        names = fitting_names(columns, filled, width)
    axes = [names.index(axis) for axis in "xyz"] if names else [0, 1, 2]
    _even_out(lines, rows, delimiter, axes)
    vertices = lines.numbers(rows, axes, np.float64, "numbers for x, y and z", delimiter)
    if names:
        return Shape(vertices, fields=named_fields(names, text_columns(lines, rows, delimiter)))
    is_unclear = titles and len(_column_names(lines.texts[titles[-1]], delimiter)) == filled > 3
    remark = "its header row names no x, y and z, so the first three columns were taken" if is_unclear else None
    return Shape(vertices, None, remark, unnamed_fields(filled, text_columns(lines, rows, delimiter, value=None)))
