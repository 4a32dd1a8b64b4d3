"""Refuses YAML that is too deep or too large, from its events, before anything is built from it."""

from dataclasses import dataclass
from typing import Any

import yaml

from expt._base.limits import MOST_DEPTH, MOST_REPEATED_VALUES, MOST_VALUES
from expt.errors import ConfigError

LETTERS_IN_A_VALUE = 100  # a longer text counts as several
FAST_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass
class _Extent:
    """The size of a node, with its aliases written out."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def check_yaml(text: str | bytes, name: object, loader: Any = FAST_LOADER) -> None:
    """Refuse YAML that is beyond the limits. A syntax error is raised as `loader` raises it."""
    parents, anchors, repeated, values = [_Extent()], dict[str | None, _Extent](), 0, 0

    def refusal(event: yaml.Event, cause: str) -> ConfigError:
        return ConfigError(f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}: {cause}")

    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append(_Extent(event.anchor, depth=1))
            node = None
        elif isinstance(event, yaml.CollectionEndEvent):
            node = parents.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Extent(event.anchor, 1 + len(event.value) // LETTERS_IN_A_VALUE)
        elif isinstance(event, yaml.AliasEvent):
            if any(parent.anchor == event.anchor for parent in parents):
                raise refusal(event, f"the alias *{event.anchor} is within its own anchor. Remove it.")
            node = anchors.get(event.anchor, _Extent())
            repeated += node.values
        else:
            continue
        if node is not None:
            anchors[node.anchor], values = node, values + 1
            parents[-1].values += node.values
            parents[-1].depth = max(parents[-1].depth, node.depth + 1)
        if len(parents) - 1 + (node.depth if node else 0) > MOST_DEPTH:
            raise refusal(event, f"it is nested beyond the limit of {MOST_DEPTH} levels. Flatten it.")
        if repeated > MOST_REPEATED_VALUES:
            cause = f"its aliases repeat more than the limit of {MOST_REPEATED_VALUES:,} values. Use fewer."
            raise refusal(event, cause)
        if values > MOST_VALUES:
            cause = f"it has more than the limit of {MOST_VALUES:,} values. Let your code read them from a file."
            raise refusal(event, cause)
