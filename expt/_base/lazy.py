"""Package exports that are imported on first use."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def lazy_exports(
    package: str, exports: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for the names that each submodule in `exports` holds, and submodules.

    Hide them from type checkers, which would take any misspelt name for one that `__getattr__` finds.
    """

    def find(name: str) -> Any:
        for module, names in exports.items():
            if name in names:
                return getattr(importlib.import_module(f"{package}.{module}"), name)
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: list({*vars(sys.modules[package]), *sys.modules[package].__all__})
