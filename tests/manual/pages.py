"""The manual's pages, and the code that they show."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_PATTERNS = "*.md", "docs/*.md", "docs/how-to/*.md", "examples/*/*.md"  # docs/reference is generated, not written
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in _PATTERNS for path in ROOT.glob(pattern))


@dataclass
class Command:
    line: str


@dataclass
class File:
    """A block of code that a page shows. One without a name is a Python script to run."""

    name: str | None
    text: str


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text()):
        yield from [token, *(token.children or ())]


def shown(page):
    """Yields, in order, each command of a shell block, each other block, and each whole command within a sentence."""
    for token in tokens(page):
        if token.type == "code_inline" and re.match(r"python -m (benchmarks|expt\.run \S)", token.content):
            if not re.search(r"[ =][A-Z]{3,}\b|\.\.\.", token.content):  # a placeholder
                yield Command(token.content)
        elif token.type == "fence" and token.info == "sh":
            lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in token.content.replace("\\\n", "").splitlines())
            yield from map(Command, filter(None, lines))
        elif token.type in ("fence", "code_block") and token.info != "text":
            name = re.search(r"^# (\S+\.(?:py|sh|yaml))$", token.content, re.MULTILINE)
            assert name or token.info == "python", f"{page}: say sh, python or text, or name the file:\n{token.content}"
            yield File(name and name[1], token.content)
