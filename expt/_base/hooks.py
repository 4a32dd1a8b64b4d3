"""Where the toolkit adds to the framework, which imports none of it. `expt/__init__.py` joins the two."""

import pkgutil
from collections.abc import Iterator
from typing import Any


class Hook:
    """Some objects, given by their names and imported when they are first needed."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, name: str) -> None:
        self._names.append(name)

    def __iter__(self) -> Iterator[Any]:
        return map(pkgutil.resolve_name, self._names)


sample_painters = Hook()  # (a batch's first samples, the edge of a tile) -> an image of each, or None
row_finders = Hook()  # (tap, pos) -> a context manager that gives a function; see Tap.of_each_point
onnx_translations = Hook()  # mappings from torch operators to onnxscript functions
