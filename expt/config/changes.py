"""What sets a config apart from the defaults, for the start of a run."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from expt._base.trees import as_typed, dotted_values
from expt.config.compose import ROOT_CONFIG
from expt.config.new_keys import TypedOverrides, merged_files

_ABSENT = object()


def _values(config: Any) -> dict[str, Any]:
    return dict(dotted_values(cast(dict[str, Any], OmegaConf.to_container(config))))


@functools.lru_cache(128)
def _experiment_keys(loader: ConfigLoader, root: str, choices: tuple[str, ...]) -> list[str]:
    """List the keys that the experiment's file sets, and the files of the experiments that it builds on."""
    keys: list[str] = []
    for default in loader.compute_defaults_list(root, list(choices), RunMode.RUN).defaults:
        if (path := str(default.config_path)).startswith("experiment/"):
            source = next((each for each in loader.get_sources() if each.is_config(path)), None)
            if source is not None:
                keys += _values(source.load_config(path).config)
    return [key for key in keys if key != "defaults"]


def changed_and_new_keys(config: Mapping[str, Any], choices: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Compare the job that HydraConfig is set to with the defaults.

    Returns:
        The groups with an unusual option, and the keys to which the experiment or the command gives an unusual value.
        And the keys that the command adds without a +, which are for `check_new_keys`.
    """
    loader, hydra = GlobalHydra.instance().config_loader(), HydraConfig.get()
    lines = [line for part in (hydra.overrides.hydra, hydra.overrides.task) for line in _lines(part)]
    typed = TypedOverrides(loader, root := str(hydra.job.config_name), lines)
    usual = merged_files(loader, ROOT_CONFIG, (), mode=RunMode.RUN)
    groups = [group for group, option in choices.items() if option != usual.hydra.runtime.choices.get(group)]
    usual_values = {key: value for key, value in _values(usual).items() if key.partition(".")[0] not in groups}
    named = [each.key_or_group for each in typed.values]
    if "experiment" in choices:
        named = [*_experiment_keys(loader, root, typed.choices), *named]
    values, changed = dict(dotted_values(config)), []
    for key in named:
        within = [name for name in values if f"{name}.".startswith(f"{key}.")]
        changed += [name for name in within if values[name] != usual_values.get(name, _ABSENT)]
        if not (within or key.startswith(("hydra", "sweep"))):  # it has been removed
            changed.append(key)
    return [*groups, *changed], typed.new_keys()


def _lines(overrides: Any) -> list[str]:
    return cast(list[str], OmegaConf.to_container(overrides))  # unresolved


def describe_changes(config: Mapping[str, Any], keys: Sequence[str], choices: Mapping[str, str]) -> dict[str, str]:
    """Give the option or the value of each changed group or key, as it would be typed."""
    values = {**dict(dotted_values(config)), **choices}
    return {key: as_typed(values.get(key, "(removed)")) for key in keys}
