"""What all text formats share: line ends, comments and numbers. Also lists of labels and of names."""

import copy
import itertools
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.text import decode, if_garbled, is_garbled
from expt.errors import DataError
from expt.formats.fields import labels
from expt.formats.geometry import NamedLabels
from expt.formats.limits import MOST_POINTS, check_count

# A spreadsheet's #N/A and Windows' 1.#INF are spoiled numbers, not comments.
_COMMENT = re.compile(r"#(?!N/A|DIV/0!|(?:VALUE|REF|NUM|NULL)!|NAME\?|(?<=\.#)(?:INF|IND|[QS]NAN))[^\n]*")
# What spreadsheets, R, pandas and Windows' C library write for a value that is missing.
_MISSING = re.compile(r"|-|#?n/?a|null|none|[-+]?(?:nan\(\w*\)|1\.#(?:ind|[qs]nan)0*)", re.IGNORECASE)
_FORMS = bytes.maketrans(b"123456789\t\n,;", b"000000000    ")  # every digit is 0, and every separator a space
_TITLE = re.compile(r"""(?!(?:nan|inf|n/?a|null|none)$)["']?(?:[^\W\d]|\ufffd+\D|\ufffd$)""", re.IGNORECASE)
_CLASS_NUMBER, _CLASS_NAME = r'"?(?P<number>[0-9]{1,9})(?:\.0)?"?', r"""["']?(?P<name>[^\s"'].*?)["']?"""
# Rows such as `0,floor` and `floor: 0`, and then those such as `0 floor`, which may also be names as they stand.
_PARTED_ROWS = (rf"{_CLASS_NUMBER} *[,;:=|\t] *{_CLASS_NAME}", rf"{_CLASS_NAME} *[,;:=|\t] *{_CLASS_NUMBER}")
_SPACED_ROWS = (rf"{_CLASS_NUMBER}(?:[.)]| -+>?)? +{_CLASS_NAME}", rf"{_CLASS_NAME} +{_CLASS_NUMBER}")
_TITLES_OF_CLASSES = (
    r'(?i)"?((class|label)[ _]?)?(id|index|idx|number|code)"?',
    r'(?i)"?((class|label)[ _]?name|name|class)"?',
)
_START, _LONGEST_HEADER = 2**16, 2**20
_WIDEST_AT_ONCE = 16  # of a wider table, most columns are never needed
_ODD_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\ufeff": " ", "\x1a": " ", "\u2212": "-"})


def read_text(content: bytes) -> str:
    if len(content) > MOST_POINTS:
        check_count(max(content.count(b"\n"), content.count(b"\r")), "lines")
    if "\0" in (text := decode(content)):
        raise DataError("it holds binary data where text was expected; if it is text, save it as UTF-8")
    return text if text.isascii() and "\x1a" not in text else unicodedata.normalize("NFC", text.translate(_ODD_SPACES))


def _number_or_gap(cell: str) -> float:
    return np.nan if _MISSING.fullmatch(cell.strip()) else float(cell)


def _first_refused(parse: Callable[[Sequence[int]], object], indices: Sequence[int]) -> int:
    while len(indices) > 1:
        half = len(indices) // 2
        try:
            parse(indices[:half])
            indices = indices[half:]
        except ValueError:
            indices = indices[:half]
    return indices[0]


def _loadtxt(*arguments: Any, **layout: Any) -> NDArray[Any]:
    """Call np.loadtxt, whose older releases would cut 3.7 down to the integer 3 with only a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float")
        return np.asarray(np.loadtxt(*arguments, **layout))


def _fixed_point(texts: list[str], delimiter: str | None) -> NDArray[np.float64] | None:
    """Read a table whose numbers all have equally many decimals as whole numbers, which takes half the time.

    Both a number's digits and the power of ten are exact as floats, so their quotient is rounded as parsing rounds.
    """
    decimals = re.search(r"\.([0-9]{1,15})", texts[0])
    if not decimals or texts[0].count(".") != len(texts[0].split(delimiter)):
        return None
    places, text = len(decimals[1]), "\n".join(texts)
    forms = f"{text}\n".encode().translate(_FORMS)
    points = forms.count(b"." + b"0" * places + b" ")
    if points != text.count("."):
        return None
    try:
        digits = _loadtxt(text.replace(".", "").split("\n"), np.int64, delimiter=delimiter, ndmin=2, comments=None)
    except ValueError:
        return None
    is_exact = digits.size == points and digits.min() > -(2**53) and digits.max() < 2**53
    return np.asarray(digits / 10**places) if is_exact else None


class Lines:
    """A file's lines without comments and blank ones, each with its number in the file."""

    def __init__(self, content: bytes, spaced: bool = True) -> None:
        """Split a file into lines. With `spaced`, spaces part the numbers, so a comma can only be a decimal one."""
        text = read_text(content)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._start = text[:_START]
        if "#" in text:
            text = _COMMENT.sub("", text)
        lines = (text.replace(",", ".") if spaced else text).split("\n")
        self._stripped = list(map(str.strip, lines))
        self._tabbed = lines if not spaced and "\t" in text else []
        self.texts = list(filter(None, self._stripped))
        self.origins: Sequence[int] = range(len(self.texts))

    def regrouped(self, texts: list[str], origins: Sequence[int]) -> "Lines":
        """Put other texts in place of these, each of which stands in the file where the line of that index does."""
        lines = copy.copy(self)
        lines.texts, lines.origins = texts, origins
        return lines

    def with_outer_tabs(self) -> list[str]:
        """Give `texts` with the tabs at their ends, which in a table stand beside an empty cell."""
        return [line.strip(" ") for line in itertools.compress(self._tabbed, self._stripped)]

    def _texts(self, rows: Sequence[int]) -> list[str]:
        return self.texts[rows.start : rows.stop] if isinstance(rows, range) else [self.texts[i] for i in rows]

    def _number(self, index: int) -> int:
        index = self.origins[index]
        return next(itertools.islice((number for number, text in enumerate(self._stripped, 1) if text), index, None))

    def above(self, index: int) -> str:
        """Give the line before, with its comment, if that is near the file's start."""
        start, before = self._start.split("\n"), self._number(index) - 1
        return next(filter(None, map(str.strip, reversed(start[:before]))), "") if before < len(start) else ""

    def error(self, index: int, cause: str) -> DataError:
        return DataError(f"line {self._number(index)}: {cause}{if_garbled(self.texts[index])}")

    def numbers(
        self,
        indices: Sequence[int],
        columns: Sequence[int],
        dtype: type,
        what: str,
        delimiter: str | None = None,
        value: str | None = "a coordinate",
        gaps: bool = False,
    ) -> NDArray[Any]:
        """Read the numbers in some columns of some lines. `what` describes such a line, for the error.

        `value` describes one number, for the error that it is not finite. None lets such numbers through.
        With `gaps`, a value that is missing is NaN.
        """

        def parse(part: Sequence[int]) -> NDArray[Any]:
            texts = self._texts(part)
            table = _fixed_point(texts, delimiter) if dtype is np.float64 else None
            if table is not None and max(columns) < table.shape[1]:
                return table.take(columns, axis=1)
            layout: Any = {"delimiter": delimiter, "usecols": columns, "ndmin": 2, "comments": None, "quotechar": '"'}
            try:
                return _loadtxt(texts, dtype, **layout)
            except ValueError:
                if not gaps:
                    raise
            return np.loadtxt(texts, dtype, converters=_number_or_gap, **layout)  # which is several times slower

        try:
            table = parse(indices)
        except ValueError:
            index = _first_refused(parse, indices)
            raise self.error(index, f"expected {what}, found {self.texts[index][:60]!r}") from None
        if len(table) != len(indices):
            raise self.error(indices[0], "a quotation mark from here on is not closed")
        if value and not (is_finite := np.isfinite(table)).all():
            raise self.error(indices[int(is_finite.all(axis=1).argmin())], f"{value} is not a finite number")
        return table

    def table(self, rows: Sequence[int], width: int, delimiter: str | None = None) -> NDArray[np.float64] | None:
        """Read all columns in one pass, if each of these lines holds `width` plain numbers."""
        if width > _WIDEST_AT_ONCE:
            return None
        if (table := _fixed_point(texts := self._texts(rows), delimiter)) is None:
            try:
                table = np.loadtxt(texts, np.float64, delimiter=delimiter, ndmin=2, comments=None)
            except ValueError:
                return None
        return table if table.shape == (len(rows), width) else None

    def columns(
        self, rows: Sequence[int], delimiter: str | None = None, table: NDArray[np.float64] | None = None
    ) -> Callable[[Sequence[int]], NDArray[np.float64]]:
        """Make a reader of these rows' columns, from their `table` if there is one. A missing value is NaN."""

        def read(which: Sequence[int]) -> NDArray[np.float64]:
            if table is not None:
                return table.take(which, axis=1)
            what = f"numbers in column(s) {', '.join(str(each + 1) for each in which[:10])}"
            return self.numbers(rows, which, np.float64, what, delimiter, None, gaps=True)

        return read

    def widths(self, rows: range) -> NDArray[np.int64]:
        """Count the words in each line."""
        return np.fromiter(map(len, map(str.split, self.texts[rows.start : rows.stop])), np.int64, len(rows))


def split_binary(content: bytes, last_line: bytes) -> tuple[Lines, memoryview] | None:
    """Part a text header from binary data, if a line matches the pattern `last_line`."""
    start = content[:_LONGEST_HEADER]
    found = re.search(rb"(\r\n|\n|\r)[ \t]*" + last_line + rb"[ \t]*(?=[\r\n])", start, re.IGNORECASE)
    if not found:
        return None
    # The data may begin with a byte that looks like a line end, so only a header of CRs may end in one.
    ending = 2 if start[found.end() : found.end() + 2] == b"\r\n" and found[1] != b"\r" else 1
    return Lines(content[: found.end()]), memoryview(content)[found.end() + ending :]


def count(lines: Lines, index: int, word: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", word):
        raise lines.error(index, f"expected a count, found {word[:30]!r}")
    return int(word)


def _numbered_labels(lines: Lines) -> NDArray[np.int64]:
    rows = range(len(lines.texts))
    while rows and _TITLE.match(lines.texts[rows[0]]):  # one taken wrongly would show in the count
        rows = rows[1:]
    if not rows:
        raise DataError("it has no labels")
    for index in rows:
        if len(lines.texts[index].split()) > 1:
            raise lines.error(index, f"expected one label a line, found {lines.texts[index][:60]!r}")
    return labels(lines.numbers(rows, [0], np.float64, "a class number", value="a label"))


def read_labels(content: bytes) -> NDArray[np.int64]:
    """Read one label a line. If they are names, the error has them."""
    try:
        return _numbered_labels(Lines(content))
    except DataError as error:
        raise NamedLabels.of(Lines(content, spaced=False).texts, error) from None


def _numbered_rows(lines: list[str], form: str) -> list[tuple[int, str]]:
    """The numbers and names of lines that all have this form, but for a title and a header. Otherwise none."""
    rows = list(itertools.dropwhile(lambda row: row is None, (re.fullmatch(form, line) for line in lines)))
    if len(rows) < max(2, len(lines) - 2) or not all(rows):
        return []
    return sorted((int(row["number"]), row["name"]) for row in rows if row)


def _titled_columns(lines: list[str]) -> list[str]:
    """Cut a table with further columns, such as colours, down to those that its header calls number and name."""
    delimiter = max(",;\t", key=lines[0].count)
    header, *rows = ([cell.strip() for cell in line.split(delimiter)] for line in lines)
    places = [[at for at, title in enumerate(header) if re.fullmatch(form, title)] for form in _TITLES_OF_CLASSES]
    if len(header) < 3 or list(map(len, places)) != [1, 1] or any(len(row) != len(header) for row in rows):
        return lines
    return [f"{row[places[0][0]]},{row[places[1][0]]}" for row in rows]


def _in_order_of_numbers(lines: list[str]) -> list[str]:
    """Take the names from lines like `0,floor`, which may have a header. Other lines are names as they stand."""
    lines, is_numbered = _titled_columns(lines), False
    if len(lines) > 2 and lines[1:] == list(map(str, range(len(lines) - 1))) and not lines[0].lstrip("-").isdigit():
        return lines[1:]
    for form in (*_PARTED_ROWS, *_SPACED_ROWS):
        rows = _numbered_rows(lines, form)
        numbers, names = [number for number, _ in rows], [name for _, name in rows]
        if form in _SPACED_ROWS and (len(set(names)) < len(names) or 0 not in numbers):
            continue  # such as `Level 0` and `Level 1`, or `1 star` and `2 stars`
        if rows and numbers == list(range(len(rows))):
            return names
        is_numbered = is_numbered or any(not name[0].isdigit() for name in names)  # unlike `1:100` and `1:50`
    if is_numbered or 2 * sum(bool(re.match(r'"?\d+"?[,;\t] *"?[^\W\d]', line)) for line in lines) > len(lines):
        raise DataError("its lines are numbered, but not from 0 without a gap; name every class, the unused ones too")
    return lines


def _named_lines(content: bytes) -> list[str]:
    lines = (line.strip().rstrip(",;") for line in read_text(content).splitlines())
    names = [re.sub(r'^"([^"]*)"$', r"\1", line) for line in lines if not line.startswith(("#", "sep=", "```"))]
    return list(filter(None, names))


def numbers_its_names(content: bytes) -> bool:
    return _in_order_of_numbers(lines := _named_lines(content)) != lines


def read_names(content: bytes) -> list[str]:
    """Read one name a line, also as a spreadsheet saves a column. Blank lines and comments do not count."""
    if not (names := _named_lines(content)):
        raise DataError("it names no class")
    if garbled := next(filter(is_garbled, names), None):
        raise DataError(f"it has the name {garbled!r}{if_garbled(garbled)}")
    names = _in_order_of_numbers(names)
    if all(re.search(r"[,;\t]\S", name) for name in names[len(names) > 2 :]):  # whose header would pass for a class
        raise DataError(f"it is a table, with rows such as {names[-1][:60]!r}")
    if len(set(names)) < len(names):
        raise DataError(f"it names {next(name for name in names if names.count(name) > 1)!r} twice")
    return names
