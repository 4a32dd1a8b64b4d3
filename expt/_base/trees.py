"""Looking through nested values, and naming their parts with dots: the keys of a config, the modules of a model."""

import itertools
import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from expt.errors import ConfigError, suggest


def members(value: Any, most: int | None = None) -> Iterable[tuple[Any, Any]]:
    """The first `most` keys and values of a mapping, a list or a tuple. Anything else has none."""
    if isinstance(value, Mapping):
        return itertools.islice(value.items(), most)
    return itertools.islice(enumerate(value), most) if isinstance(value, list | tuple) else ()


def walk(value: Any, depth: float = math.inf, most: int | None = None) -> Iterator[Any]:
    """Yield `value` and all that lies within it, down to `depth` levels and up to `most` members of each container."""
    yield value
    if depth:
        for _, member in members(value, most):
            yield from walk(member, depth - 1, most)


def dotted_texts(node: Any, passing_over: Container[str] = (), prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each text in a config, except within the keys named in `passing_over`."""
    for name, member in members(node):
        if name in passing_over:
            continue
        if isinstance(member, str):
            yield f"{prefix}{name}", member
        yield from dotted_texts(member, passing_over, f"{prefix}{name}.")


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


def matches(name: str, pattern: str) -> bool:
    """Whether a glob names a parameter, or a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def prefixes(name: str) -> list[str]:
    """The beginnings of a dotted name: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def select(names: Iterable[str], patterns: Sequence[str], key: str) -> list[str]:
    """The names that any pattern matches. A pattern that matches none is an error in the config's `key`."""
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, (prefix for name in names for prefix in prefixes(name)))
            raise ConfigError(f"{key}={pattern} matches no parameter of the model. {hint}")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]
