"""The jobs of a sweep: how many they are, and the config of each."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from expt._base.compat import override_functions, remember_interpolations
from expt._base.limits import MOST_JOBS
from expt.config.stages import without_hydra
from expt.errors import ConfigError


def _count(override: Override) -> float:
    """Without listing a range."""
    if not override.is_discrete_sweep():
        return 1
    if not isinstance(sweep := override.value(), RangeSweep):
        return sum(1 for _ in override.sweep_iterator())
    try:
        steps = ((sweep.stop or 0) - (sweep.start or 0)) / sweep.step
    except ZeroDivisionError:
        steps = math.nan
    except OverflowError:
        steps = math.inf
    if not steps > 0:
        raise ConfigError(
            f"{override.input_line} has no values. Write range(START,STOP,STEP), with a STEP towards STOP."
        )
    return math.ceil(steps) if math.isfinite(steps) else steps


def refuse_too_many_jobs(loader: ConfigLoader, config: DictConfig, is_grid: bool) -> None:
    """Before the sweeper lists them."""
    sweeper = config.hydra.sweeper
    if isinstance(trials := sweeper.get("n_trials"), int) and trials > MOST_JOBS:
        raise ConfigError(f"hydra.sweeper.n_trials is beyond the limit of {MOST_JOBS:,} jobs. Ask for fewer.")
    if (batch := sweeper.get("max_batch_size")) is not None and batch < 1:
        raise ConfigError(f"hydra.sweeper.max_batch_size must be 1 or more, or null, but it is {batch}.")
    # Other sweepers may have a syntax of their own for these.
    lines = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()] if is_grid else []
    lines += map(str, OmegaConf.to_container(config.hydra.overrides.task) or ())
    parsed = OverridesParser.create(loader).parse_overrides(lines)
    for each in parsed:
        if isinstance(span := each.value(), IntervalSweep) and not abs((span.end or 0) - (span.start or 0)) < math.inf:
            raise ConfigError(f"{each.input_line} needs finite ends. Give the least and the greatest value to try.")
    if not is_grid:
        return
    counts = {key: _count(each) for key, each in {each.get_key_element(): each for each in parsed}.items()}
    if math.prod(map(float, counts.values())) > MOST_JOBS:
        factors = " x ".join(f"{count:,.12g} of {key}" for key, count in counts.items() if count > 1)
        raise ConfigError(f"The sweep has {factors}, beyond the limit of {MOST_JOBS:,} jobs. Sweep over fewer values.")


class _Merged:
    """The files of one choice of groups, merged. Jobs set their values in it in turn, as a copy would take too long."""

    def __init__(self, config: DictConfig) -> None:
        self.configs, self._sections = (config, without_hydra(config)), without_hydra(config)
        self._changed: set[str] = set()

    def _may_reach_further(self, override: Override) -> bool:
        """Than the section that its key begins with, by way of an interpolation."""
        node: Any = self._sections
        for name in override.key_or_group.split(".")[:-1]:
            if not isinstance(node, DictConfig) or name not in list(node) or OmegaConf.is_interpolation(node, name):
                return True
            node = node.get(name)
        return isinstance(override.value(), dict) or "${" in _line(override)

    def prepare(self, overrides: Sequence[Override]) -> None:
        """Take back what the last job has set."""
        sections = dict(self._sections.items_ex(resolve=False))
        for config in self.configs:
            with flag_override(config, ["struct", "readonly"], False):
                for key in self._changed & config.keys():
                    del config[key]
                for key in (key for key in sections if key in self._changed):
                    config[key] = sections[key]  # which copies it
        self._changed = {override.key_or_group.partition(".")[0] for override in overrides}
        if any(map(self._may_reach_further, overrides)):
            self._changed |= set(map(str, sections))


class JobConfigs:
    """What Hydra's `load_sweep_config` gives, many times as fast.

    Hydra first merges the files that the groups name, and then sets the values. The first part takes the time, so it is
    done once for each choice of files.
    """

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master, self._functions = loader, master, override_functions(loader)
        remember_interpolations()
        self._parse = functools.cache(OverridesParser.create().parse_override)
        self._merged = functools.lru_cache(128)(self._merge)
        self._sets_value: dict[tuple[str, bool], bool] = {}

    def _merge(self, lines: tuple[str, ...]) -> _Merged:
        return _Merged(self._loader.load_sweep_config(self._master, list(lines)))

    def _classify(self, overrides: Sequence[Override]) -> list[bool]:
        """Whether each sets a value. Hydra's own keys count with the files: jobs share them."""
        kinds = [(each.get_key_element(), isinstance(each.value(), dict)) for each in overrides]
        if not self._sets_value.keys() >= set(kinds):
            hydra = self._master.hydra
            lines = [*map(str, OmegaConf.to_container(hydra.overrides.hydra) or ()), *map(_line, overrides)]
            found = self._loader.compute_defaults_list(hydra.job.config_name, lines, RunMode.RUN).config_overrides
            values = {_line(each) for each in found if not each.is_hydra_override()}
            self._sets_value |= {kind: _line(each) in values for kind, each in zip(kinds, overrides, strict=True)}
        return [self._sets_value[kind] for kind in kinds]

    def compose(self, lines: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        """With Hydra's own keys, and without. The next call may use the same objects again."""
        if self._functions is None:
            return self._merge(tuple(lines)).configs
        apply, dirname = self._functions
        overrides = list(map(self._parse, lines))
        pairs = list(zip(overrides, self._classify(overrides), strict=True))
        merged = self._merged(tuple(_line(each) for each, sets_value in pairs if not sets_value))
        merged.prepare(values := [each for each, sets_value in pairs if sets_value])
        for config in merged.configs:
            OmegaConf.copy_cache(self._master, config)
            apply(values, config)
        own, hydra = [each for each in overrides if not each.is_hydra_override()], merged.configs[0].hydra
        naming = hydra.job.config.override_dirname
        hydra.overrides.task = list(map(_line, own))
        hydra.job.override_dirname = dirname(own, naming.exclude_keys, naming.item_sep, naming.kv_sep)
        return merged.configs


def _line(override: Override) -> str:
    return str(override.input_line)
