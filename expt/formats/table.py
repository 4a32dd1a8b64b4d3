"""Text files with one point a line: x, y and z come first, unless a header row puts them elsewhere."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from expt._base.text import if_garbled, is_garbled
from expt.errors import DataError
from expt.formats.fields import (
    AXES,
    COLOUR,
    NORMAL,
    Columns,
    Parsed,
    check_not_transposed,
    fitting_names,
    misfit_error,
    override,
)
from expt.formats.geometry import Coordinates
from expt.formats.text import Lines

_NUMBER = re.compile(r"""["']?[-+]?(?:[.,]?\d|nan\b|inf(?:inity)?\b)""", re.IGNORECASE)
_WHOLE_CELL = re.compile(r'[ "]*[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?[ "]*')
_THREE_CELLS = re.compile(r"(?:[,;\t] *[-+]?[0-9.]+){3}")  # of a point between its name and a long description
_ONLY_DELIMITERS = re.compile(r"""[\s,;"|`]*""")
_SPACED_THOUSANDS = re.compile(r"(?=[^\t]*(?:\t[^\t]*){0,2}\d \d)(?:[-+]?\d+(?: \d{3})*(?:[.,]\d+)?(?:\t|$)){3}")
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
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # once commas have become points
_AXES = set(AXES)
_SURVEYORS_NAMES = {"easting": "x", "northing": "y", "elevation": "z"}
_POSITION = "(p|pos|position|points?|coords?|location)"
_LIKE_AXES = [
    re.compile(rf"{_POSITION}[ _.:]?[{axis}{at}]|{axis}([ _-]?(coord|pos)\w*|_\w?m)?|{own}")
    for at, axis, own in [(0, "x", "e|east(ing)?"), (1, "y", "n|north(ing)?"), (2, "z", r"h|height|(elev|alt)\w*")]
]
_FILLERS = {"of", "by", "from", "in", "the", "with", "for", "and", "my", "cloud", "points", "scan", "data", "file"}
_POINT_NAME = re.compile(r"[^\W\d]+[-_ ]?\d+")
_NUMBERED = "no header names x, y and z, and its first column seems to number the points"
_PLAIN_NUMBERS = "numbers for x, y and z, written like -1234.5"
_PTS = [*AXES, "intensity", *COLOUR]
_CONVENTIONS = {".xyzn": [*AXES, *NORMAL], ".xyzrgb": [*AXES, *COLOUR], ".xyzi": _PTS[:4]}


def _words(line: str) -> list[str]:
    return [word for word in re.split(r'[\s,;|"]+', line.lower()) if word]


def _names_the_axes(line: str) -> bool:
    return set(_words(line)) >= {"x", "y", "z"}


def _is_data(line: str) -> bool:
    """Whether the line is mostly numbers, so that a first point with one spoiled value is not taken for a title."""
    numeric = [bool(_NUMBER.match(word)) for word in _words(line)]
    is_mostly_numbers = 2 * sum(numeric) > len(numeric) or bool(_THREE_CELLS.search(line))
    return numeric[0] or (is_mostly_numbers and not _names_the_axes(line))


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_WHOLE_CELL.fullmatch(cell)) for cell in cells)


def _delimiter_of(line: str) -> str | None:
    if line.count(";") >= min(2, line.count(",") + 1):
        return ";"
    if line.count("|") >= 2:
        return "|"
    if _SPACED_THOUSANDS.match(line):  # which must be refused, and not taken for more columns
        return "\t"
    if "," not in line:
        return None
    words = line.split()
    spaced = len(words) >= 3 and not any(word[0] == "," or word[-1] == "," or word.count(",") > 1 for word in words[:2])
    has_long_name = _count_numbers(words) < 3 <= _count_numbers(line.split(","))  # Old oak tree,1,2,3
    return None if spaced and not has_long_name else ","


def _cells_of(line: str, delimiter: str | None) -> list[str]:
    if delimiter and '"' in line and len(line) < csv.field_size_limit():
        return next(csv.reader([line], delimiter=delimiter))
    return line.split(delimiter)


def _is_spoiled_point(line: str, point: str) -> bool:
    """Whether the line is like `P1,n/a,2,3` or `Old oak 1 2 3`, which must not pass for a title."""
    delimiter = _delimiter_of(point)
    cells, usual = _cells_of(line, delimiter), _cells_of(point, delimiter)
    has_longer_name = len(usual) > _count_numbers(cells) == _count_numbers(usual) >= 3
    numbers = sum(bool(_NUMBER.match(cell.strip())) for cell in cells)
    return numbers > 1 and (len(cells) == len(usual) or has_longer_name) and not _names_the_axes(line)


def _numbers_the_columns(line: str, points: Iterable[str]) -> bool:
    """Whether the line is 0,1,2, the header that pandas gives an array, and is written like none of the points."""
    cells = line.removeprefix(",").split(",")
    if len(cells) < 3 or cells != list(map(str, range(len(cells)))):
        return False
    return line[0] == "," or all(point.count(".") >= 3 for point in points)


def _is_footer(line: str, point: str) -> bool:
    """Whether the line is called a total, or has words that do not stand in the points' columns."""
    if _LAST_TOTAL.search(line):
        return True
    filled = [cell for cell in _cells_of(line, _delimiter_of(point)) if cell.strip()]
    is_prose = not _is_data(line) and any(word.isalpha() or is_garbled(word) for word in _words(line))
    return is_prose and (len(filled) == 1 or (_delimiter_of(point) is None and not _is_spoiled_point(line, point)))


@dataclass(frozen=True)
class _Rows:
    titles: list[int]  # the lines before the points
    points: list[int]
    others: list[int]  # totals and notes
    is_counted: bool  # whether the number of points stands first, as in PTS


def _counted_points(lines: Lines, rows: list[int]) -> list[int]:
    """Pick the points of a PTS file, which has a count before each of its scans."""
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


def _find_rows(lines: Lines) -> _Rows:
    texts = lines.texts
    rows = [i for i, text in enumerate(texts) if text[-1].isdigit() or not _ONLY_DELIMITERS.fullmatch(text)]
    first = next((n for n, i in enumerate(rows) if _is_data(texts[i]) and not _TOTAL.match(texts[i])), None)
    if first is None:
        raise DataError("it has no line of numbers, so it holds no points")
    while first and _is_spoiled_point(texts[rows[first - 1]], texts[rows[first]]):
        first -= 1
    titles, rows = rows[:first], rows[first:]
    if len(rows) > 1 and not titles and _numbers_the_columns(texts[rows[0]], (texts[i] for i in rows[1:])):
        titles.append(rows.pop(0))
    is_counted, headers = bool(_COUNT.fullmatch(texts[rows[0]])), {texts[i] for i in titles}
    others = [i for i in [*titles, *rows] if texts[i][0] not in "-0123456789" and _TOTAL.match(texts[i])]
    if others or headers:  # which come again where files have been joined
        totals = set(others)
        rows = [i for i in rows if i not in totals and texts[i] not in headers]
    while len(rows) > 1 + is_counted and _is_footer(texts[rows[-1]], texts[rows[is_counted]]):
        others.append(rows.pop())
    if not (points := _counted_points(lines, rows) if is_counted else rows):
        raise DataError("it has no points")
    return _Rows([i for i in titles if i not in others], points, sorted(others), is_counted)


def _widths(line: str, delimiter: str | None) -> tuple[int, int]:
    """Count the cells without and with the empty ones at the end, as each line may end in a delimiter."""
    return len(_cells_of(line.rstrip(",;| \t"), delimiter)), len(_cells_of(line, delimiter))


def _titles(header: str, delimiter: str | None) -> list[str]:
    """Split a header into titles, without quotes, CloudCompare's slashes, or units in brackets."""
    if not delimiter or delimiter not in header:
        delimiter = "\t" if header.count("\t") >= 2 else None
    return [re.sub(r"[(\[].*", "", title).strip("\"'/% \t").lower() for title in _cells_of(header, delimiter)]


def _with_axes(titles: list[str]) -> list[str]:
    """Rename titles such as easting, pos_x or `X mm` to x, y and z, if it is clear which three they are."""
    if set(titles) >= _AXES:
        return titles
    names = [_SURVEYORS_NAMES.get(title, title) for title in titles]
    places = [[at for at, name in enumerate(names) if axis.fullmatch(name)] for axis in _LIKE_AXES]
    if not all(places):
        places = [[at for at, name in enumerate(names) if axis in re.split(r"[\W_]", name)][:1] for axis in AXES]
        if min(places) >= [3]:  # dir_x, behind three columns that may be the position
            return names
    if all(len(each) == 1 for each in places) and len({at for (at,) in places}) == 3:
        for axis, (at,) in zip(AXES, places, strict=True):
            names[at] = axis
    return names


def _header(lines: Lines, rows: _Rows, delimiter: str | None, exactly: bool) -> list[str] | None:
    """Find the names in a header row with x, y and z, or in such a comment that fits, as NumPy writes one."""

    def names_in(line: str) -> list[str]:
        return _titles(line, delimiter) if exactly else _with_axes(_titles(line, delimiter))

    filled, width = _widths(lines.texts[rows.points[0]], delimiter)
    headers = [lines.texts[row] for row in rows.titles[:-3:-1]]  # a row of units may follow the header
    written = map(lines.above, [rows.points[0], *rows.titles[-1:]])
    headers += [line.replace("#", "") for line in written if not _COMMENT_LINE.match(line)]
    names = next((each for each in map(names_in, headers) if set(each) >= _AXES), None)
    if names is None:
        names = list(filter(None, names_in(lines.above(rows.points[0]).lstrip("# "))))
        return names if set(names) >= _AXES and len(names) == filled else None
    return list(filter(None, names)) if len(names) > width else names  # "// x y z", "x [m] y [m] z [m]"


def _names(lines: Lines, rows: _Rows, delimiter: str | None, columns: Sequence[str] | None, suffix: str) -> list[str]:
    """Name the columns by the header, else by `columns`, else by the format. Empty if only the values can tell."""
    filled, width = _widths(lines.texts[rows.points[0]], delimiter)
    given = None if columns is None else fitting_names(columns, filled, width)
    header = _header(lines, rows, delimiter, exactly=bool(given))
    if header and filled <= len(header) <= width and all(header.count(axis) == 1 for axis in AXES):
        return header
    if given:
        return given
    if header:
        raise lines.error(
            rows.points[0],
            f"its {filled} column(s) do not fit the header row ({', '.join(header)[:80]}); mend that row, or name "
            f"them as in {override('columns', ['_'] * min(filled - 3, 30) + [*AXES])}",
        )
    conventions = [_CONVENTIONS.get(suffix, [])]
    if rows.is_counted:  # without its count, a .pts file is any table
        conventions += [_PTS, _PTS[:4]] if suffix == ".pts" else [_PTS]
    usual = next((names for names in conventions if len(names) == filled), [])
    if columns is not None and not usual:
        raise misfit_error(columns, filled)
    if columns is None:
        _check_no_other_header(lines, rows, delimiter, filled)
    return usual


def _is_sentence(words: Sequence[str]) -> bool:
    """Whether words among spaces read as a title, such as `Scan of room 4`, and not as the names of columns."""
    starts_alone_in_capital = words[0].istitle() and len(words[0]) > 1 and words[1].islower()
    has_number_or_colon = any(_NUMBER.match(word) or word.endswith((":", ".")) for word in words)
    return starts_alone_in_capital or has_number_or_colon or not _FILLERS.isdisjoint(words)


def _check_no_other_header(lines: Lines, rows: _Rows, delimiter: str | None, width: int) -> None:
    """Refuse a table above which a title or a comment names its columns, but none of them x, y and z."""
    candidates = [lines.texts[row] for row in rows.titles[:-3:-1]]  # a row of units may follow the header
    for line in [*candidates, lines.above(rows.points[0])]:
        text = re.sub(r"\s*[(\[][^,;|]*?[)\]]", "", line.lstrip("#/% "))
        parting = delimiter or ("\t" if text.count("\t") >= 2 else "," if text.count(",") >= 2 else None)
        titles = [title.strip() for title in _cells_of(text, parting) if title.strip()]
        count = len(titles) + bool(parting and text.startswith(parting))  # an index has no title
        if count < 3 or text.startswith("0,1,2") or _is_data(text) or (parting is None and _is_sentence(titles)):
            continue
        if count == width or (parting and all(title.isidentifier() for title in titles)):
            raise _unnamed_error(width, f"its header row ({line[:80]}) names no x, y and z{if_garbled(line)}")


def _check_starts_with_position(lines: Lines, rows: _Rows, delimiter: str | None, width: int) -> None:
    """Refuse a table without names if anything speaks against its first three columns being x, y and z."""
    check_not_transposed((len(rows.points), width))
    above = lines.texts[rows.titles[-1]] if rows.titles else ""
    first = _cells_of(lines.texts[rows.points[0]], delimiter)[0].strip("\"' ")
    if width > 3 and (_POINT_NAME.fullmatch(first) or above.startswith(",0,1,2")):  # as pandas writes a bare frame
        raise _unnamed_error(width, _NUMBERED)


def _even_out(lines: Lines, rows: list[int], delimiter: str | None, axes: list[int]) -> bool:
    """Check that all rows are equally wide, turn decimal commas into points, and say whether a coordinate had one."""
    width = len(_cells_of(lines.texts[rows[0]], delimiter))
    if max(axes) >= width:
        raise lines.error(rows[0], f"expected x, y and z, found {width} column(s)")
    (x, y, z), with_comma, has_point = axes, None, False
    for i in rows:
        if len(cells := _cells_of(text := lines.texts[i], delimiter)) != width:
            raise lines.error(i, f"it has {len(cells)} column(s), but the first point has {width}")
        if delimiter == "," and '"' not in text:
            continue
        coordinates = cells[x] + cells[y] + cells[z]
        has_point = has_point or "." in coordinates
        if with_comma is None and "," in coordinates:
            with_comma = i
        lines.texts[i] = _QUOTED_DECIMAL.sub(r"\1.\2", text) if delimiter == "," else text.replace(",", ".")
    if with_comma is not None and has_point:
        raise lines.error(with_comma, "its numbers have both commas and points; save it without thousands separators")
    return with_comma is not None


def _check_no_thousands(lines: Lines, rows: list[int], delimiter: str | None, axes: list[int]) -> None:
    """Refuse coordinates such as 1,234 beside 567, unless one of them shows that its mark parts off decimals."""
    marked, has_whole = None, False
    for i in rows:
        cells = _cells_of(lines.texts[i], delimiter)
        for cell in (cells[axis].strip('" +-') for axis in axes):
            if cell.isdigit():
                has_whole = has_whole or bool(cell.strip("0"))
            elif not _THOUSANDS.fullmatch(cell):
                return
            elif marked is None:
                marked = i
    if marked is not None and (has_whole or delimiter == ","):
        raise lines.error(
            marked,
            "its commas or points may separate decimals or thousands; save it without thousands separators, or with "
            "other than three decimals",
        )


def _delimiter(lines: Lines, rows: _Rows) -> str | None:
    """Find what parts the cells.

    Tabs count as spaces, unless they part each row as they part the header. Then a cell may be empty, or words.
    """
    delimiter = _delimiter_of(lines.texts[rows.points[0]])
    if not rows.titles or (header := lines.texts[rows.titles[-1]]).count("\t") < 2:
        return delimiter
    texts = lines.with_outer_tabs()
    members = [rows.titles[-1], *rows.points]
    if not set(_with_axes(_titles(header, "\t"))) >= _AXES or len({texts[i].count("\t") for i in members}) > 1:
        return delimiter
    lines.texts = texts
    return "\t"


def _check_totals(lines: Lines, rows: _Rows, delimiter: str | None, axes: list[int], vertices: Coordinates) -> None:
    """Refuse a row that may be either a total or a point.

    One that is called a total, and is laid out like a point, must have the sums. One without a name must not.
    """
    usual = _cells_of(lines.texts[rows.points[0]], delimiter)
    numeric = [at for at, cell in enumerate(usual) if _WHOLE_CELL.fullmatch(cell)]
    for row in rows.others:
        cells = _cells_of(lines.texts[row], delimiter)
        if len(cells) == len(usual) and all(_WHOLE_CELL.fullmatch(cells[at]) for at in [*numeric, *axes]):
            values = [float(cells[at].strip('" ').replace(",", ".")) for at in axes]
            if not _are_sums(values, vertices):
                raise lines.error(row, f"{lines.texts[row][:40]!r} may be a statistic or a point; delete or rename it")
    is_nameless = usual[0].strip() and not _cells_of(lines.texts[rows.points[-1]], delimiter)[0].strip()
    if is_nameless and _are_sums(vertices[-1], vertices[:-1]):
        raise lines.error(rows.points[-1], "it has no name, and may be a total or a point; delete it, or name it")


def _are_sums(values: ArrayLike, vertices: Coordinates) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.allclose(values, vertices.sum(axis=0), rtol=1e-4)


def _starts_with_numbering(parsed: Parsed, vertices: Coordinates) -> bool:
    """Whether the first column counts the points, and the fourth is then neither a label nor part of a triple."""
    if parsed.width < 4 or len(vertices) < 3 or not (vertices[1:, 0] == vertices[:-1, 0] + 1).all():
        return False
    try:
        fourth = parsed.read([3])
    except DataError:
        return False
    return bool((fourth != fourth.round()).any() and (parsed.width % 3 or np.abs(fourth).max() > 1))


def _unnamed_error(width: int, cause: str) -> DataError:
    if width <= 3:
        return DataError(f"{cause}; name the columns in their order, such as with {override('columns', AXES)}")
    further = ["_"] * min(width - 4, 30)
    return DataError(
        f"{cause}; name the columns, such as with {override('columns', ['_', *AXES, *further])} or "
        f"{override('columns', [*AXES, '_', *further])}"
    )


def read_table(content: bytes, columns: Columns | None = None, suffix: str = "") -> Parsed:
    """Read a table of points. `columns` serves where the file names none, and those that it skips may hold text."""
    lines = Lines(content, spaced=False)
    rows = _find_rows(lines)
    points, delimiter = rows.points, _delimiter(lines, rows)
    names = _names(lines, rows, delimiter, None if isinstance(columns, Mapping) else columns, suffix)
    width = len(names) or _widths(lines.texts[points[0]], delimiter)[0]
    if not names:
        _check_starts_with_position(lines, rows, delimiter, width)

    axes = [names.index(axis) for axis in AXES] if names else [0, 1, 2]
    if (table := lines.table(points, max(width, 3), delimiter)) is not None:
        vertices, had_commas = table.take(axes, axis=1), False
    else:
        had_commas = _even_out(lines, points, delimiter, axes)
        vertices = lines.numbers(points, axes, np.float64, _PLAIN_NUMBERS, delimiter, value=None)
    if had_commas or delimiter == ";":  # where semicolons part the cells, points may part thousands
        _check_no_thousands(lines, points, delimiter, axes)
    _check_totals(lines, rows, delimiter, axes, vertices)

    remarks = []
    if rows.others:
        example = lines.texts[rows.others[0]][:40]
        remarks.append(f"{len(rows.others)} row(s) of totals or notes were left out: {example!r}")
    if not (names or rows.titles) and lines.texts[points[0]] == ",".join(map(str, range(width))):
        remarks.append("its first line was taken for a point; if pandas wrote it, save it with header=False")
    parsed = Parsed(
        lines.columns(points, delimiter, table),
        width,
        names or None,
        vertices,
        remarks=remarks,
        presumed=[*_PTS, *NORMAL][:width] if rows.is_counted or suffix == ".pts" else None,
        error=lambda index, cause: lines.error(points[index], cause),
        words=lambda column: ["".join(_cells_of(lines.texts[row], delimiter)[column : column + 1]) for row in points],
    )
    if not names and _starts_with_numbering(parsed, vertices):
        raise _unnamed_error(width, _NUMBERED)
    return parsed
