"""What `${...}` needs beyond OmegaConf: the user's own resolvers, and a limit on what it multiplies."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expt._base.limits import MOST_DEPTH, MOST_REPEATED_VALUES
from expt._base.yaml_limits import LETTERS_IN_A_VALUE
from expt.errors import ConfigError

_RESOLVERS = Path("conf", "resolvers.py")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
Key = tuple[str, ...]


def import_own_resolvers() -> None:
    """A target's module would come too late. Nor can it be imported sooner: jobs are forked free of the user's code."""
    if "conf.resolvers" in sys.modules or not _RESOLVERS.is_file():
        return
    spec = importlib.util.spec_from_file_location("conf.resolvers", _RESOLVERS.absolute())
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def how_to_register(name: str) -> str:
    return (
        f"To register a resolver, call OmegaConf.register_new_resolver({name!r}, FUNCTION) in {_RESOLVERS}, and only "
        "there: the modules of your targets are imported after the config is resolved."
    )


def _nodes(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if len(key) > MOST_DEPTH:
        raise ConfigError(f"{'.'.join(key[:4])}... is nested beyond the limit of {MOST_DEPTH} levels. Flatten it.")
    yield key, node
    for name, child in _children(node):
        yield from _nodes(child, (*key, str(name)))


def _children(node: Any) -> Any:
    return node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()


def check_expansion(unresolved: Any) -> None:
    """Interpolations that each name the one before several times grow exponentially, as YAML's aliases do."""
    nodes, sizes = dict(_nodes(unresolved)), dict[Key, int]()

    def own_size(node: Any) -> int:
        return 1 + (len(node) // LETTERS_IN_A_VALUE if isinstance(node, str) else 0)

    def size(key: Key) -> int:
        if key in nodes and key not in sizes:
            sizes[key], node = 1, nodes[key]  # a circle is left to OmegaConf, which names it
            parts = [(*key, str(name)) for name, _ in _children(node)]
            for dots, path in _REFERENCE.findall(node) if isinstance(node, str) else ():
                parts.append((*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path)))
            sizes[key] = own_size(node) + sum(map(size, parts))
        return sizes.get(key, 1)

    if size(()) - sum(map(own_size, nodes.values())) > MOST_REPEATED_VALUES:
        worst = max((key for key, node in nodes.items() if isinstance(node, str)), key=size)
        raise ConfigError(
            f"Interpolations such as {'.'.join(worst)} repeat more than the limit of {MOST_REPEATED_VALUES:,} values. "
            "Use fewer."
        )
