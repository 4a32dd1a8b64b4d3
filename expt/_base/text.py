"""The one place where users' bytes become text."""

import json
import re

SAVE_AS_UTF8 = "save the file as UTF-8"
_UNDECODED = re.compile("[\ufffd\udc80-\udcff]")  # from `decode`, and from the system in a path or an argument


def decode(content: bytes) -> str:
    """Read bytes as UTF-8, or as their byte-order mark says. A byte that does not decode becomes U+FFFD.

    That is harmless in a comment or a title. Whoever uses the text as a name asks `is_garbled` first.
    """
    return content.decode(json.detect_encoding(content), "replace")


def is_garbled(text: str) -> bool:
    """Whether the text comes from bytes that did not decode."""
    return bool(_UNDECODED.search(text))


def if_garbled(text: str) -> str:
    """The end of a message about text of a file, if its encoding may be the cause."""
    return f"; that is not UTF-8, so {SAVE_AS_UTF8}" if is_garbled(text) else ""
