"""What sets a config apart from the defaults, for the start of a run. Composing the defaults too would delay that."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from expt._base.dotted import as_typed, dotted_values
from expt._base.text import decode
from expt.config.compose import BUILT_IN, ROOT_CONFIG

_ABSENT = object()


@functools.lru_cache(64)
def _parsed(content: bytes) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(decode(content))))


def _experiment_keys(name: str, folders: Sequence[Path]) -> Iterator[str]:
    """Those that its file sets, and the files of the experiments that it builds on. Hydra has read them already."""
    for path in [path for folder in folders if (path := folder / "experiment" / f"{name}.yaml").is_file()][:1]:
        content = dict(_parsed(path.read_bytes()))
        for base in (each for each in content.pop("defaults", None) or () if isinstance(each, str) and each != name):
            yield from _experiment_keys(base, folders)
        yield from (key for key, _ in dotted_values(content))


def changed_keys(overrides: Sequence[str], choices: Mapping[str, str], folders: Sequence[Path]) -> list[str]:
    """That the experiment or the command line sets. `folders` are where Hydra looks for configs."""
    typed = [override.partition("=")[0].lstrip("+~") for override in overrides]
    keys = [*_experiment_keys(choices.get("experiment", ""), folders), *typed]
    return [key for key in dict.fromkeys(keys) if key not in choices and not key.startswith(("hydra", "sweep."))]


def describe_changes(config: Mapping[str, Any], keys: Sequence[str], choices: Mapping[str, str]) -> dict[str, str]:
    """The options that are not the groups' usual ones, and likewise the values of `keys`."""
    root = dict(_parsed((BUILT_IN / f"{ROOT_CONFIG}.yaml").read_bytes()))
    usual = {group: option for each in root.pop("defaults") if isinstance(each, dict) for group, option in each.items()}
    for each in _parsed((BUILT_IN / "data" / f"{usual['data']}.yaml").read_bytes())["defaults"]:
        usual |= {group.removeprefix("override /"): option for group, option in each.items()}
    changes = {group: option for group, option in choices.items() if option != usual.get(group)}
    values, usual_values = dict(dotted_values(config)), dict(dotted_values(root))
    for key in keys:
        within = {name: value for name, value in values.items() if f"{name}.".startswith(f"{key}.")}
        changes |= {name: as_typed(value) for name, value in within.items() if value != usual_values.get(name, _ABSENT)}
        changes |= {} if within else {key: "(removed)"}
    return changes
