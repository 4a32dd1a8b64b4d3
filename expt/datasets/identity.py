"""Tells a benchmark's room, scene, scan or shape by its path, in whichever layout and folder it lies."""

import re

_ROOMS = "auditorium|conferenceroom|copyroom|hallway|lobby|lounge|office|openspace|pantry|storage|wc"
_PATTERNS = (
    re.compile(rf".*(area_\d)[/_]((?:{_ROOMS})_\d+)(?:\.\w+|/[^/]+)$"),
    re.compile(r".*/(scene\d{4})_\d\d(?:[._][^/]+|/[^/]+)$"),  # all scans of a scene show the same room
    re.compile(r".*/(sequences/\d\d)/velodyne/(\d+)\.bin$"),
    re.compile(r".*/(0\d{7})/(?:points/)?([^/]+)\.(?:pts|txt)$"),
)


def benchmark_identity(path: str) -> str | None:
    """The name of the sample at `path`, or None if that is not named as in a benchmark."""
    found = next(filter(None, (pattern.match(path.lower()) for pattern in _PATTERNS)), None)
    return "/".join(found.groups()) if found else None
