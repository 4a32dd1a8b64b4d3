"""A nested config as the dotted keys and values that the command line has."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a mapping, or the numbered ones of a list. Anything else has none."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def dotted_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The keys of a config's values and of its sections."""
    for name, value in config.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{name}.")


def dotted_values(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from dotted_values(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_typed(value: Any) -> str:
    """Write a value as it would stand in an override."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
