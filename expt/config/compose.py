"""Composing a config: where its files are found, the interpolations that they need, and the result as plain data."""

import contextlib
import math
import re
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

from expt._base.dotted import dotted_keys
from expt.config.files import read_configs_with_care
from expt.config.interpolations import check_expansion, how_to_register, import_own_resolvers
from expt.config.new_keys import take_overrides_as_typed
from expt.errors import ConfigError, suggest

ROOT_CONFIG = "expt_root"  # not "config", which a user's own conf/config.yaml would shadow

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel; beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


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
    """From any form that `sbatch --time` takes."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
    if found is None:
        raise ValueError(f"dist.time={time} is no time. Write minutes, H:MM:SS or D-HH")
    numbers = [int(number) for number in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(numbers) == 3 else (60, 1)
    return int(found[1] or 0) * 1440 + (sum(map(math.prod, zip(numbers, units, strict=False))) + 59) // 60


def _exceeds(value: object, limit: float) -> int:
    """A value of the wrong type is left to the check."""
    return int(isinstance(value, int | float) and value > limit)


# Their classes' `default_monitor`, which is needed before torch is imported.
MONITORS = {"expt.tasks.Regression": "val/mae", "expt.tasks.Multilabel": "val/f1", "expt.tasks.ModelLoss": "val/loss"}


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("expt.monitor", lambda task: MONITORS.get(str(task), "val/acc"), replace=True)
    OmegaConf.register_new_resolver("expt.exceeds", _exceeds, replace=True)
    OmegaConf.register_new_resolver("expt.minutes", minutes, replace=True)
    OmegaConf.register_new_resolver("expt.tasks_per_node", lambda tasks, gpus: tasks or gpus or 1, replace=True)
    import_own_resolvers()


def _remedy(cause: str, unresolved: Any) -> str:
    if unknown := re.search(r"Interpolation key '(.*)' not found", cause):
        if unknown[1].startswith("hydra."):
            return f"Hydra's own keys take a colon: ${{hydra:{unknown[1].removeprefix('hydra.')}}}"
        return suggest(unknown[1], dotted_keys(unresolved))
    if resolver := re.search(r"Unsupported interpolation type (\S+)", cause):
        return "Write ${oc.env:NAME}." if resolver[1] == "env" else how_to_register(resolver[1])
    if variable := re.search(r"Environment variable '(.*)' not found", cause):
        return f"Export it, or give a default: ${{oc.env:{variable[1]},DEFAULT}}"
    return "Correct it, or write \\${ for a literal ${."


def unresolvable(error: OmegaConfBaseException, unresolved: Any) -> ConfigError:
    cause = str(error).splitlines()[0].rstrip(".")
    return ConfigError(f"{error.full_key} cannot be resolved: {cause}. {_remedy(cause, unresolved)}")


def resolve(config: DictConfig) -> dict[str, Any]:
    check_expansion(unresolved := OmegaConf.to_container(config))
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no value. Give it one: {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise unresolvable(error, unresolved) from error
