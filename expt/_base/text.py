"""The one place where users' bytes become text, be they a file's content or its name."""

from collections.abc import Sequence

# Windows' own, one for each script. In a short name, two for the Latin script cannot be told apart.
_CODE_PAGES = "cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5"


def decode(content: bytes) -> str:
    import chardet  # which takes a tenth of a second

    encodings = "ascii", "utf-8", "utf-8-sig", "utf-16", *_CODE_PAGES
    text = content.rstrip(b"\x1a")  # DOS' end mark, which would make a short file seem binary
    found = chardet.detect(text, max_bytes=len(content) + 1, include_encodings=encodings)
    return content.decode(found["encoding"] or "utf-8", "replace")


def same_names(stored: Sequence[str], found: Sequence[str]) -> bool:
    """A stored run may hold names that were read as Latin-1, whatever their code page."""
    readings = ([name.encode("latin-1", "replace").decode(page, "replace") for name in stored] for page in _CODE_PAGES)
    return list(stored) == list(found) or list(found) in readings
