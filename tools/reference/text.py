"""Markdown that reads well both as plain text and on the site."""

import re
import textwrap
from collections.abc import Iterable

WIDTH = 120
_NOTICE = "<!-- Written by `python -m tools.reference`. Edit the docstrings, conf/ or the parsers, not this file. -->"
# A line must not break within a short code span or link, or before a word that would begin a list or a heading.
_UNBROKEN = re.compile(r"`[^`]*`|\[[^]]*\]\(| (?:[-+*>#=]|\d+[.)])(?= |$)")


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    """Wrap a text. `first` and `rest` stand before the first line and before the others."""
    text = _UNBROKEN.sub(lambda m: m[0].replace(" ", "\0") if len(m[0]) < 80 else m[0], " ".join(text.split()))
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def bullet(text: str) -> str:
    return paragraph(text, "- ", "  ")


def sentence(text: str) -> str:
    """Make a sentence of a comment or a help text. A first word that may be a name or a value keeps its case."""
    if not (text := text.strip()):
        return ""
    is_word = re.match(r"(?!(null|true|false|auto|asha|bash|train(?=, val))\b)[a-z]+('s)?([ ,;]|$)", text)
    text = re.sub(r"(?<!\S)('?)([^\s']*[*<][^\s']*)\1", r"`\2`", text) if "`" not in text else text
    return (text[0].upper() + text[1:] if is_word else text) + ("" if text.endswith(".") else ".")


def fenced(text: str, language: str) -> str:
    return f"```{language}\n{text}\n```"


def anchor(heading: str) -> str:
    """The anchor of a heading, as GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def page(blocks: Iterable[str]) -> str:
    title, *rest = filter(None, blocks)
    return "\n\n".join([title, _NOTICE, *rest]) + "\n"
