"""Data sets, and the readers behind them."""

import ast
import importlib
from pathlib import Path
from typing import Any

# The stub lists the names, which are imported on first use. lazy_loader would take only those of this package.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_HOMES = {each.name: str(line.module) for line in _STUB.body if isinstance(line, ast.ImportFrom) for each in line.names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
