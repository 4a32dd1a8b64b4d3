"""Looking through nested mappings, lists and tuples."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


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
