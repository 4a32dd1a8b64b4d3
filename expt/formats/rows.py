"""Which lines of a table are points, and how they fall into cells."""

import csv
import re
from dataclasses import dataclass

from expt.errors import DataError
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
