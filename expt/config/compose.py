"""Composing a config: where its files are found, the interpolations that they need, and the result as plain data."""

import contextlib
import importlib.util
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from expt._base.limits import LETTERS_IN_A_VALUE, MOST_DEPTH, MOST_REPEATED_VALUES
from expt._base.trees import children, dotted_keys
from expt.config.files import read_configs_with_care
from expt.config.new_keys import take_overrides_as_typed
from expt.errors import ConfigError, suggest

ROOT_CONFIG = "expt_root"  # not "config", which a user's own conf/config.yaml would shadow

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel; beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_RESOLVERS = Path("conf", "resolvers.py")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
Key = tuple[str, ...]


class _UserConfigsFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        own = Path("conf").resolve()
        if own.is_dir() and own != BUILT_IN:
            search_path.prepend("user", f"file://{own}", anchor=SearchPathQuery(provider="main"))


def search_user_configs(asks_targets: bool = False) -> None:
    """Have Hydra find the user's configs first, and take them and the overrides as people write them."""
    Plugins.instance().register(_UserConfigsFirst)  # under `hydra_plugins`, it would change every other Hydra app too
    read_configs_with_care()
    take_overrides_as_typed(BUILT_IN, asks_targets)


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """Within the block Hydra composes expt's configs, also inside another Hydra app."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(BUILT_IN), job_name="expt", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def minutes(time: int | str) -> int:
    """Convert any form that `sbatch --time` takes to minutes."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
    if found is None:
        raise ValueError(f"dist.time={time} is no time. Write minutes, H:MM:SS or D-HH")
    numbers = [int(number) for number in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(numbers) == 3 else (60, 1)
    return int(found[1] or 0) * 1440 + (sum(map(math.prod, zip(numbers, units, strict=False))) + 59) // 60


def _exceeds(value: object, limit: float) -> int:
    """1 if `value` is above `limit`, and else 0. A value of the wrong type is left to the check."""
    return int(isinstance(value, int | float) and value > limit)


# The tasks' `default_monitor`, which is needed before torch is imported.
MONITORS = {"expt.tasks.Regression": "val/mae", "expt.tasks.Multilabel": "val/f1", "expt.tasks.ModelLoss": "val/loss"}


def _import_own_resolvers() -> None:
    """Run conf/resolvers.py. A target's module would come too late, as jobs are forked free of the user's code."""
    if "conf.resolvers" in sys.modules or not _RESOLVERS.is_file():
        return
    spec = importlib.util.spec_from_file_location("conf.resolvers", _RESOLVERS.absolute())
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("expt.monitor", lambda task: MONITORS.get(str(task), "val/acc"), replace=True)
    OmegaConf.register_new_resolver("expt.exceeds", _exceeds, replace=True)
    OmegaConf.register_new_resolver("expt.minutes", minutes, replace=True)
    OmegaConf.register_new_resolver("expt.tasks_per_node", lambda tasks, gpus: tasks or gpus or 1, replace=True)
    _import_own_resolvers()


def _remedy(cause: str, unresolved: Any) -> str:
    if unknown := re.search(r"Interpolation key '(.*)' not found", cause):
        if unknown[1].startswith("hydra."):
            return f"Hydra's own keys take a colon: ${{hydra:{unknown[1].removeprefix('hydra.')}}}"
        return suggest(unknown[1], dotted_keys(unresolved))
    if resolver := re.search(r"Unsupported interpolation type (\S+)", cause):
        if resolver[1] == "env":
            return "Write ${oc.env:NAME}."
        return (
            f"To register a resolver, call OmegaConf.register_new_resolver({resolver[1]!r}, FUNCTION) in {_RESOLVERS}, "
            "and only there: the modules of your targets are imported after the config is resolved."
        )
    if variable := re.search(r"Environment variable '(.*)' not found", cause):
        return f"Export it, or give a default: ${{oc.env:{variable[1]},DEFAULT}}"
    return "Correct it, or write \\${ for a literal ${."


def unresolvable(error: OmegaConfBaseException, unresolved: Any) -> ConfigError:
    cause = str(error).splitlines()[0].rstrip(".")
    return ConfigError(f"{error.full_key} cannot be resolved: {cause}. {_remedy(cause, unresolved)}")


def _nodes(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if len(key) > MOST_DEPTH:
        raise ConfigError(f"{'.'.join(key[:4])}... is nested beyond the limit of {MOST_DEPTH} levels. Flatten it.")
    yield key, node
    for name, child in children(node):
        yield from _nodes(child, (*key, str(name)))


def check_expansion(unresolved: Any) -> None:
    """Refuse interpolations that each name the one before several times, and so grow exponentially."""
    nodes, sizes = dict(_nodes(unresolved)), dict[Key, int]()

    def own_size(node: Any) -> int:
        return 1 + (len(node) // LETTERS_IN_A_VALUE if isinstance(node, str) else 0)

    def size(key: Key) -> int:
        if key in nodes and key not in sizes:
            sizes[key], node = 1, nodes[key]  # a circle is left to OmegaConf, which names it
            parts = [(*key, str(name)) for name, _ in children(node)]
            if isinstance(node, str):
                for dots, path in _REFERENCE.findall(node):
                    parts.append((*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path)))
            sizes[key] = own_size(node) + sum(map(size, parts))
        return sizes.get(key, 1)

    if size(()) - sum(map(own_size, nodes.values())) > MOST_REPEATED_VALUES:
        worst = max((key for key, node in nodes.items() if isinstance(node, str)), key=size)
        raise ConfigError(
            f"Interpolations such as {'.'.join(worst)} repeat more than the limit of {MOST_REPEATED_VALUES:,} values. "
            "Use fewer."
        )


def resolve(config: DictConfig) -> dict[str, Any]:
    check_expansion(unresolved := OmegaConf.to_container(config))
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no value. Give it one: {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise unresolvable(error, unresolved) from error
