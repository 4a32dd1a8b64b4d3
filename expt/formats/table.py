"""Text files with one point a line: x, y and z come first, unless a header row puts them elsewhere."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from expt.errors import DataError
from expt.formats.columns import (
    AXES,
    COLOUR,
    NORMAL,
    Columns,
    check_not_transposed,
    fitting_names,
    misfit_error,
    override,
)
from expt.formats.fields import Parsed
from expt.formats.geometry import Coordinates
from expt.formats.text import Lines

_NUMBER = re.compile(r"""["']?[-+]?(?:[.,]?\d|nan\b|inf(?:inity)?\b)""", re.IGNORECASE)
_WHOLE_CELL = re.compile(r'[ "]*[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?[ "]*')
_THREE_CELLS = re.compile(r"(?:[,;\t] *[-+]?[0-9.]+){3}")  # of a point between its name and a long description
_ONLY_DELIMITERS = re.compile(r"""[\s,;"|`]*""")
_COUNT = re.compile(r"[0-9]{1,18}")
_SUMS = r"(?:grand |sub-?)?(?:totals?|totale|totaal|sum|summe|somme|suma|gesamt(?:ergebnis|summe)?|итого|合计|合計)"
_STATISTICS = (
    r"(?:average|avg|mean|median|count|(?:min|max)(?:imum)?|sd|stdev|std\.?(?: ?dev)?|standard deviation|variance"
    r"|(?:sum|total) of [a-z ]{1,30})"
)
_ENDS_CELL = r"""(?:\ \(.*?\))?["':\ ]*(?:[,;\t|]|(?<=\ )[-+.\d]|$)"""
_TOTAL = re.compile(rf"""[\s,;"'|]*{_SUMS}{_ENDS_CELL}""", re.IGNORECASE)
# Only below the last point, as a point may have such a name.
_LAST_TOTAL = re.compile(rf"""(?:^[\s,;"'|]*{_STATISTICS}|(?<![^\s,;"'|]){_SUMS}){_ENDS_CELL}""", re.IGNORECASE)
_COMMENT_LINE = re.compile(r"#(?!\s*[,;])")  # not "#,x,y,z" or "Point #,x,y,z", whose # names a column
_QUOTED_DECIMAL = re.compile(r'(?<![^,])"([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)"(?![^,])')
_NO_THOUSANDS = re.compile(r",(?!\d{3}(?!\d))|(?<!\d)0,|\d{4},")
_AXES = set(AXES)
_SURVEYORS_NAMES = {"easting": "x", "northing": "y", "elevation": "z"}
_LIKE_AXES = [
    re.compile(
        rf"(p|pos|position|points?|coords?|location)[ _.:]?[{axis}{at}]|{axis}([ _-]?(coord|pos)\w*|_\w?m)?|{own}"
    )
    for at, (axis, own) in enumerate(
        zip(AXES, ("e|east(ing)?", "n|north(ing)?", "h|height|(elev|alt)\\w*"), strict=True)
    )
]
_LIKE_A_NAME = re.compile(r"|(point|pt)?[ _]?(id|index|no\.?|nr\.?|number|name)?|time\w*")
_PLAIN_NUMBERS = "numbers for x, y and z, written like -1234.5"
_PTS = [*AXES, "intensity", *COLOUR]
_CONVENTIONS = {
    ".xyzn": [[*AXES, *NORMAL]],
    ".xyzrgb": [[*AXES, *COLOUR]],
    ".xyzi": [_PTS[:4]],
    ".pts": [_PTS[:4]],
}


def _words(line: str) -> list[str]:
    return [word for word in re.split(r'[\s,;|"]+', line.lower()) if word]


def _names_the_axes(line: str) -> bool:
    return set(_words(line)) >= {"x", "y", "z"}


def _is_data(line: str) -> bool:
    """Mostly numbers count too, so that a first point with one spoiled value is not taken for a title."""
    numeric = [bool(_NUMBER.match(word)) for word in _words(line)]
    is_mostly_numbers = 2 * sum(numeric) > len(numeric) or bool(_THREE_CELLS.search(line))
    return numeric[0] or (is_mostly_numbers and not _names_the_axes(line))


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_WHOLE_CELL.fullmatch(cell)) for cell in cells)


def delimiter_of(line: str) -> str | None:
    if line.count(";") >= min(2, line.count(",") + 1):
        return ";"
    if line.count("|") >= 2:
        return "|"
    if "," not in line:
        return None
    words = line.split()
    spaced = len(words) >= 3 and not any(word[0] == "," or word[-1] == "," or word.count(",") > 1 for word in words[:2])
    has_long_name = _count_numbers(words) < 3 <= _count_numbers(line.split(","))  # Old oak tree,1,2,3
    return None if spaced and not has_long_name else ","


def cells_of(line: str, delimiter: str | None) -> list[str]:
    if delimiter and '"' in line and len(line) < csv.field_size_limit():
        return next(csv.reader([line], delimiter=delimiter))
    return line.split(delimiter)


def _is_spoiled_point(line: str, point: str) -> bool:
    """Such as `P1,n/a,2,3,oak`, which must not pass for a title."""
    delimiter = delimiter_of(point)
    cells = cells_of(line, delimiter)
    numbers = sum(bool(_NUMBER.match(cell.strip())) for cell in cells)
    return numbers > 1 and len(cells) == len(cells_of(point, delimiter)) and not _names_the_axes(line)


def _numbers_the_columns(line: str, point: str) -> bool:
    """The header that pandas gives an array: 0,1,2."""
    cells = line.removeprefix(",").split(",")
    return len(cells) >= 3 and cells == list(map(str, range(len(cells)))) and (line[0] == "," or point.count(".") >= 3)


def _is_footer(line: str, point: str) -> bool:
    """A total, or words that do not stand in the points' columns."""
    if _LAST_TOTAL.search(line):
        return True
    filled = [cell for cell in cells_of(line, delimiter_of(point)) if cell.strip()]
    is_prose = not _is_data(line) and sum(word.isalpha() for word in _words(line)) > 0
    return is_prose and (len(filled) == 1 or (delimiter_of(point) is None and not _is_spoiled_point(line, point)))


@dataclass(frozen=True)
class Rows:
    titles: list[int]  # the lines before the points
    points: list[int]
    others: list[int]  # totals and notes among and below the points
    is_counted: bool  # whether the number of points stands first, as in PTS


def _counted_points(lines: Lines, rows: list[int]) -> list[int]:
    """A PTS file has a count before each of its scans."""
    points: list[int] = []
    at = 0
    while at < len(rows):
        promised, end = int(lines.texts[rows[at]]), at + 1
        while end < len(rows) and not _COUNT.fullmatch(lines.texts[rows[end]]):
            end += 1
        if promised != end - at - 1 or len(rows) == 1:
            raise lines.error(rows[at], f"it promises {promised} points, but {end - at - 1} follow")
        points += rows[at + 1 : end]
        at = end
    return points


def find_rows(lines: Lines) -> Rows:
    texts = lines.texts
    rows = [i for i, text in enumerate(texts) if text[-1].isdigit() or not _ONLY_DELIMITERS.fullmatch(text)]
    first = next((n for n, i in enumerate(rows) if _is_data(texts[i]) and not _TOTAL.match(texts[i])), None)
    if first is None:
        raise DataError("it has no line of numbers, so it holds no points")
    while first and _is_spoiled_point(texts[rows[first - 1]], texts[rows[first]]):
        first -= 1
    titles, rows = rows[:first], rows[first:]
    is_counted, headers = bool(_COUNT.fullmatch(texts[rows[0]])), {texts[i] for i in titles}
    others = [i for i in rows if texts[i][0] not in "-0123456789" and _TOTAL.match(texts[i])]
    if len(rows) > 1 and not titles and _numbers_the_columns(texts[rows[0]], texts[rows[1]]):
        others.append(rows[0])
    if others or headers:  # which come again where files have been joined
        totals = set(others)
        rows = [i for i in rows if i not in totals and texts[i] not in headers]
    while len(rows) > 1 + is_counted and _is_footer(texts[rows[-1]], texts[rows[is_counted]]):
        others.append(rows.pop())
    if not (points := _counted_points(lines, rows) if is_counted else rows):
        raise DataError("it has no points")
    return Rows([i for i in titles if not _TOTAL.match(texts[i])], points, sorted(others), is_counted)


def _widths(line: str, delimiter: str | None) -> tuple[int, int]:
    """Without and with the empty cells at its end, as each line may end in a delimiter."""
    return len(cells_of(line.rstrip(",;| \t"), delimiter)), len(cells_of(line, delimiter))


def _column_names(header: str, delimiter: str | None) -> list[str]:
    """Without quotes, CloudCompare's slashes, or units in brackets."""
    if not delimiter or delimiter not in header:
        delimiter = "\t" if header.count("\t") >= 2 else None
    titles = cells_of(header, delimiter)
    names = [re.sub(r"[(\[].*", "", title).strip("\"'/% \t").lower() for title in titles]
    if set(names) >= _AXES:
        return names
    names = [_SURVEYORS_NAMES.get(name, name) for name in names]
    places = [[at for at, name in enumerate(names) if axis.fullmatch(name)] for axis in _LIKE_AXES]
    if not all(places):  # centroid_x, X mm; but not behind three columns that may be the position
        places = [[at for at, name in enumerate(names) if axis in re.split(r"[\W_]", name)][:1] for axis in AXES]
        places = places if min(places) < [3] and len({*map(tuple, places)}) == 3 else [[]]
    if all(len(each) == 1 for each in places) and sorted(places) != [[0], [1], [2]]:
        for axis, (at,) in zip(AXES, places, strict=True):
            names[at] = axis
    return names


def _header(lines: Lines, rows: Rows, delimiter: str | None) -> list[str] | None:
    """From the header row, or from a comment that fits, as NumPy writes one. None if neither names x, y and z."""
    filled, width = _widths(lines.texts[rows.points[0]], delimiter)
    headers = [lines.texts[row] for row in rows.titles[:-3:-1]]  # a row of units may follow the header
    written = map(lines.above, [rows.points[0], *rows.titles[-1:]])
    headers += [line.replace("#", "") for line in written if not _COMMENT_LINE.match(line)]
    names = next((each for line in headers if set(each := _column_names(line, delimiter)) >= _AXES), None)
    if names is None:
        names = list(filter(None, _column_names(lines.above(rows.points[0]).lstrip("# "), delimiter)))
        return names if set(names) >= _AXES and len(names) == filled else None
    return list(filter(None, names)) if len(names) > width else names  # "// x y z", "x [m] y [m] z [m]"


def _names(lines: Lines, rows: Rows, delimiter: str | None, columns: Sequence[str] | None, suffix: str) -> list[str]:
    """From the header, else from `columns`, else by the format. Empty if only the values can tell."""
    filled, width = _widths(lines.texts[rows.points[0]], delimiter)
    header = _header(lines, rows, delimiter)
    if header and filled <= len(header) <= width and all(header.count(axis) == 1 for axis in AXES):
        return header
    if columns is not None and (given := fitting_names(columns, filled, width)):
        return given
    if header:
        raise lines.error(
            rows.points[0],
            f"its {filled} column(s) do not fit the header row ({', '.join(header)[:80]}); mend that row, or name "
            f"them as in {override('columns', ['_'] * min(filled - 3, 30) + [*AXES])}",
        )
    # Without its count, a .pts file is any table.
    conventions = (_CONVENTIONS.get(suffix, []) if rows.is_counted or suffix != ".pts" else []) + [
        _PTS
    ] * rows.is_counted
    usual = next((names for names in conventions if len(names) == filled), [])
    if columns is not None and not usual:
        raise misfit_error(columns, filled)
    return usual


def _even_out(lines: Lines, rows: list[int], delimiter: str | None, axes: list[int]) -> None:
    """Check that all rows are equally wide, and turn decimal commas into points."""
    width = len(cells_of(lines.texts[rows[0]], delimiter))
    if max(axes) >= width:
        raise lines.error(rows[0], f"expected x, y and z, found {width} column(s)")
    (x, y, z), with_comma, has_point, has_decimals = axes, None, False, False
    for i in rows:
        if len(cells := cells_of(lines.texts[i], delimiter)) != width:
            raise lines.error(i, f"it has {len(cells)} column(s), but the first point has {width}")
        if delimiter != "," or '"' in lines.texts[i]:
            coordinates = cells[x] + cells[y] + cells[z]
            has_point = has_point or "." in coordinates
            has_decimals = has_decimals or any(_NO_THOUSANDS.search(cells[axis]) for axis in axes)
            with_comma = i if with_comma is None and "," in coordinates else with_comma
        if delimiter != ",":
            lines.texts[i] = lines.texts[i].replace(",", ".")
        elif '"' in lines.texts[i]:
            lines.texts[i] = _QUOTED_DECIMAL.sub(r"\1.\2", lines.texts[i])
    if has_point and with_comma is not None:
        raise lines.error(with_comma, "its numbers have both commas and points; save it without thousands separators")
    if delimiter == "," and with_comma is not None and not has_decimals:
        raise lines.error(
            with_comma, "its commas may separate decimals or thousands; save it with decimal points and no such commas"
        )


def _delimiter(lines: Lines, rows: Rows) -> str | None:
    """Tabs count as spaces, unless they part each row as they part the header. Then a cell may be empty, or words."""
    delimiter = delimiter_of(lines.texts[rows.points[0]])
    if not rows.titles or (header := lines.texts[rows.titles[-1]]).count("\t") < 2:
        return delimiter
    texts = lines.with_outer_tabs()
    members = [rows.titles[-1], *rows.points]
    if not set(_column_names(header, "\t")) >= _AXES or len({texts[i].count("\t") for i in members}) > 1:
        return delimiter
    lines.texts = texts
    return "\t"


def _ends_in_sums(vertices: Coordinates) -> bool:
    """A spreadsheet's last row may be a total without saying so."""
    if len(vertices) < 10 or not np.abs(vertices).max() < 1e100:
        return False
    others, last = vertices[:-1], vertices[-1]
    are_sums = np.abs(np.einsum("pc->c", others) - last).max() <= 1e-4 * np.abs(last).max()
    return bool(are_sums and (np.abs(last) > 2 * np.abs(others).max(axis=0)).any())


def _starts_with_numbering(parsed: Parsed, vertices: Coordinates) -> bool:
    """Whether the first column counts the points, and the fourth is then neither a label nor part of a triple."""
    if parsed.width < 4 or len(vertices) < 3 or not (vertices[1:, 0] == vertices[:-1, 0] + 1).all():
        return False
    try:
        fourth = parsed.read([3])
    except DataError:
        return False
    return bool((fourth != fourth.round()).any() and (parsed.width % 3 or np.abs(fourth).max() > 1))


def _numbering_error(width: int) -> DataError:
    further = ["_"] * min(width - 4, 30)
    return DataError(
        "no header names x, y and z, and its first column seems to number the points; name the columns, such as with "
        f"{override('columns', ['_', *AXES, *further])} or {override('columns', [*AXES, '_', *further])}"
    )


def read_table(content: bytes, columns: Columns | None = None, suffix: str = "") -> Parsed:
    """`columns` serves where the file names none. Those that it skips may hold text."""
    lines = Lines(content, spaced=False)
    rows = find_rows(lines)
    points, others = rows.points, rows.others
    delimiter = _delimiter(lines, rows)
    names = _names(lines, rows, delimiter, None if isinstance(columns, Mapping) else columns, suffix)
    width = len(names) or _widths(lines.texts[points[0]], delimiter)[0]
    titles = _column_names(lines.texts[rows.titles[-1]], delimiter) if rows.titles and not names else []
    titles = titles if len(titles) == width > 3 else []
    first = cells_of(lines.texts[points[0]], delimiter)[0].strip("\"' ")
    is_named = re.fullmatch(r"[^\W\d]+[-_ ]?\d+", first) or (titles and _LIKE_A_NAME.fullmatch(titles[0]))
    has_index = others and lines.texts[others[0]].startswith(",0,1,2")  # as pandas writes a frame without names
    if (is_named or has_index) and not names and width > 3:
        raise _numbering_error(width)
    if not names:
        check_not_transposed((len(points), width))

    axes = [names.index(axis) for axis in AXES] if names else [0, 1, 2]
    if (table := lines.table(points, max(width, 3), delimiter)) is not None:
        vertices = table.take(axes, axis=1)
    else:
        _even_out(lines, points, delimiter, axes)
        vertices = lines.numbers(points, axes, np.float64, _PLAIN_NUMBERS, delimiter, value=None)
    if _ends_in_sums(vertices):
        vertices, points, others = vertices[:-1], points[:-1], [points[-1], *others]
        table = None if table is None else table[:-1]
    remarks = [f"{len(others)} row(s) of totals or notes were left out: {lines.texts[i][:40]!r}" for i in others[:1]]
    if not (names or rows.titles) and lines.texts[points[0]] == ",".join(map(str, range(width))):
        remarks.append("its first line was taken for a point; if pandas wrote it, save it with header=False")
    if titles and not all(axis.fullmatch(title) for axis, title in zip(_LIKE_AXES, titles, strict=False)):
        remarks.append("its header row names no x, y and z, so the first three columns were taken")
    parsed = Parsed(
        lines.columns(points, delimiter, table),
        width,
        names or None,
        vertices,
        remarks=remarks,
        titles=titles or None,
        presumed=([*_PTS, *NORMAL][:width] if rows.is_counted or suffix == ".pts" else None),
        error=lambda index, cause: lines.error(points[index], cause),
    )
    if not names and _starts_with_numbering(parsed, vertices):
        raise _numbering_error(width)
    return parsed
