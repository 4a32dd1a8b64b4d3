"""Text files with one point a line: x, y and z come first, unless a header row puts them elsewhere."""

import re
from collections.abc import Mapping, Sequence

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
from expt.formats.rows import Rows, cells_of, delimiter_of, find_rows
from expt.formats.text import Lines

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
