"""Where the framework meets the toolkit, which it never imports: hooks, and the switch for layers' own kernels."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

_reference_only = False


class Hook:
    """Some objects that `expt/__init__.py` names, and that are imported when they are first needed."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, name: str) -> None:
        self._names.append(name)

    def __iter__(self) -> Iterator[Any]:
        return map(pkgutil.resolve_name, self._names)


sample_painters = Hook()  # (a batch's first samples, the edge of a tile) -> an image of each, or None
row_finders = Hook()  # (tap, pos) -> a context manager that gives a function; see Tap.of_each_point
onnx_translations = Hook()  # mappings from torch operators to onnxscript functions


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Use plain PyTorch in place of expt's fast kernels within a `with` block. Gradients of gradients need this.

    Returns:
        A context manager.
    """
    global _reference_only
    previous, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = previous


def uses_reference_only() -> bool:
    """Whether a layer must leave its own kernel aside, as for second derivatives, FSDP, counting FLOPs or export."""
    return _reference_only
