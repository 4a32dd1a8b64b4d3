"""The text header that PLY and PCD put before their text or binary data."""

import re

from expt.data.io.text import Lines

_LONGEST_HEADER = 2**20


def split_binary(content: bytes, last_line: bytes) -> tuple[Lines, memoryview] | None:
    """The header and the data, if a line matches the pattern `last_line`."""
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
