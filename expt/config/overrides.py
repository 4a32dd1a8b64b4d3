"""Mistakes on the command line, each explained in one message with the nearest valid name."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from expt._base.limits import MOST_DEPTH
from expt.config.arguments import as_text, for_shell, in_quotes, overrides_among, unreadable
from expt.config.compose import ROOT_CONFIG, own_hydra, resolve, unresolvable
from expt.config.files import misplaced
from expt.errors import ConfigError, suggest

COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
_NESTED_GROUPS = ("data/transforms", "hydra/launcher", "hydra/sweeper", "hydra/job_logging", "hydra/hydra_logging")


def refuse_dots_for_slashes(arguments: Sequence[str]) -> None:
    """Hydra would silently put the text where the group's mapping was."""
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        group = key.replace(".", "/")
        if group != key and group in _NESTED_GROUPS and value and value[0] not in "{$":
            raise ConfigError(f"{group} is a config group, which is chosen with a slash. Did you mean {group}={value}?")


@contextlib.contextmanager
def refusing_endless_configs() -> Iterator[None]:
    """A job's own errors never get here: it shows them, and exits."""
    try:
        yield
    except RecursionError:
        raise ConfigError(
            "The config has no end: the `defaults` of a file lead back to that file, or mappings or interpolations are "
            f"nested beyond the limit of {MOST_DEPTH} levels. Break the circle, or flatten them."
        ) from None


@contextlib.contextmanager
def refusing_unset_variables() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if not any("env_set" in (frame.line or "") for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise ConfigError(f"hydra.job.env_copy names {error}, which is not set. Export it, or leave it out.") from None


def _one_value(override: Override) -> str:
    if not override.is_sweep_override():
        return str(override.input_line)
    value = next(iter(override.sweep_string_iterator())) if override.is_discrete_sweep() else "1"
    return f"{override.get_key_element()}={value}"


def _diagnose_new_key(key: str, arguments: Sequence[str]) -> ConfigError:
    """Check the config as if every key had been added with `++`: that knows what each target takes."""
    from expt.config.build import build_components
    from expt.config.check import checked

    loader = GlobalHydra.instance().config_loader()
    overrides = []
    for override in OverridesParser.create().parse_overrides(list(arguments)):
        is_group = bool(loader.get_group_options(override.key_or_group))
        line = _one_value(override)
        overrides.append(line if is_group or line[0] in "+~" else f"++{line}")
    try:
        config = hydra.compose(ROOT_CONFIG, overrides, return_hydra_config=False)
        resolved = resolve(config)
        if key.startswith("sweep."):
            known = set(hydra.compose(ROOT_CONFIG).sweep)
            return ConfigError(f"{key} is not a known key. {suggest(key.removeprefix('sweep.'), known, 'sweep.')}")
        build_components(checked({name: value for name, value in resolved.items() if name != "sweep"}), seed=0)
    except ConfigError as error:
        return error
    except COMPOSITION_ERRORS:
        return ConfigError(f"{key} is not in the config. See the config with --cfg job.")
    return ConfigError(f"{key} is not in the config. To add it, write +{key}=...")


def _explain(error: Exception, arguments: Sequence[str]) -> ConfigError:
    text = str(error)
    loader = GlobalHydra.instance().config_loader()
    if isinstance(error, InterpolationResolutionError) and error.full_key:
        return unresolvable(error, {})
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and "/" in error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        missing = f"{group}={option} was not found in ./conf or the built-in configs."
        if remedy := misplaced(error.missing_cfg_file):
            return ConfigError(f"{missing} {remedy}")
        if options := loader.get_group_options(group):
            return ConfigError(f"{missing} {suggest(option, options, f'{group}=')}")
        if path := re.fullmatch(r"(.+?)/(?:.*/)?conf/\1/(.+?)(\.ya?ml)?", error.missing_cfg_file):
            return ConfigError(f"A group takes the name of a file in its folder, not a path. Write {path[1]}={path[2]}")
    if isinstance(error, OverrideParseException):
        return unreadable(error.override, text, arguments)
    if swept := re.search(r"Ambiguous value for argument '(.*)'", text):
        key, _, values = swept[1].partition("=")
        return ConfigError(
            f"{swept[1]} has several values. Add -m to sweep over them. For a list, write "
            f"{for_shell(f'{key}=[{values}]')}; for one text, {as_text(swept[1])}"
        )
    if unknown := re.search(r"Could not override '([^']*)'", text):
        key = unknown[1]
        if "/" in key:
            nested = [f"{g}/{n}" for g in loader.list_groups("") for n in loader.get_group_options(g, ObjectType.GROUP)]
            hint = suggest(key, nested)
            return ConfigError(
                f"{key} is not a config group. "
                + (hint if hint.endswith("?") else f"A key takes dots: {key.replace('/', '.')}")
            )
        if "To append to your config" in text and not key.startswith("hydra."):
            return _diagnose_new_key(key, arguments)
    if twice := re.search(r"Multiple values for (\S+?)\.|(\S+) appears more than once", text):
        return ConfigError(f"{twice[1] or twice[2]} is already chosen. Write it without the +.")
    causes = [text.split("\nConfig search path:")[0].strip(), str(error.__cause__ or "").strip()]
    return ConfigError("\n".join(dict.fromkeys(filter(None, causes))))


def explain(error: Exception, arguments: Sequence[str]) -> ConfigError:
    """`error` is what Hydra raised when it composed a config from the command line's `arguments`."""
    with own_hydra():
        return _explain(error, overrides_among(arguments))


def as_override(key: str, value: str) -> str:
    """Quoted where Hydra's grammar needs it."""
    plain = re.fullmatch(r"[\w./-]+", value, re.ASCII)
    return f"{key}={value if plain else in_quotes(value)}"
