"""How a config names parts of a model: by a module's name, or by a glob on parameter names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from expt.errors import ConfigError, suggest


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def prefixes(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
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
