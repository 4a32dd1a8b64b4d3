"""Mistakes on the command line, each explained in one message with the nearest valid name."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from expt._base.limits import MOST_DEPTH
from expt.config.arguments import as_text, for_shell, in_quotes, overrides_among, unreadable
from expt.config.compose import own_hydra, unresolvable
from expt.config.files import misplaced
from expt.errors import ConfigError, suggest

COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
_NESTED_GROUPS = ("data/transforms", "hydra/launcher", "hydra/sweeper", "hydra/job_logging", "hydra/hydra_logging")


def refuse_dots_for_slashes(arguments: Sequence[str]) -> None:
    """Refuse `data.transforms=none`, for which Hydra would silently put the text where the group's mapping was."""
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        group = key.replace(".", "/")
        if group != key and group in _NESTED_GROUPS and value and value[0] not in "{$":
            raise ConfigError(f"{group} is a config group, which is chosen with a slash. Did you mean {group}={value}?")


@contextlib.contextmanager
def refusing_endless_configs() -> Iterator[None]:
    """Take a RecursionError for a config without an end. A job's own errors never get here: it shows them itself."""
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


def _missing_option(file: str, loader: ConfigLoader) -> str | None:
    group, _, option = file.rpartition("/")
    if not group:
        return None
    missing = f"{group}={option} was not found in ./conf or the built-in configs."
    if remedy := misplaced(file):
        return f"{missing} {remedy}"
    if options := loader.get_group_options(group):
        return f"{missing} {suggest(option, options, f'{group}=')}"
    if path := re.fullmatch(r"(.+?)/(?:.*/)?conf/\1/(.+?)(\.ya?ml)?", file):
        return f"A group takes the name of a file in its folder, not a path. Write {path[1]}={path[2]}"
    return None


def _explain(error: Exception, arguments: Sequence[str]) -> ConfigError:
    text = str(error).replace("override ++", "override ")
    loader = GlobalHydra.instance().config_loader()
    if isinstance(error, InterpolationResolutionError) and error.full_key:
        return unresolvable(error, {})
    if isinstance(error, MissingConfigException) and (message := _missing_option(error.missing_cfg_file or "", loader)):
        return ConfigError(message)
    if isinstance(error, OverrideParseException):
        return unreadable(error.override, text, arguments)
    if swept := re.search(r"Ambiguous value for argument '(.*)'", text):
        key, _, values = swept[1].partition("=")
        return ConfigError(
            f"{swept[1]} has several values. Add -m to sweep over them. For a list, write "
            f"{for_shell(f'{key}=[{values}]')}; for one text, {as_text(swept[1])}"
        )
    if unknown := re.search(r"Could not override '([^']*/[^']*)'", text):
        nested = [f"{g}/{n}" for g in loader.list_groups("") for n in loader.get_group_options(g, ObjectType.GROUP)]
        if not (hint := suggest(unknown[1], nested)).endswith("?"):
            hint = f"A key takes dots: {unknown[1].replace('/', '.')}"
        return ConfigError(f"{unknown[1]} is not a config group. {hint}")
    if twice := re.search(r"Multiple values for (\S+?)\.|(\S+) appears more than once", text):
        group = twice[1] or twice[2]
        return ConfigError(f"{group} is already chosen. Write it without the +, or choose several as '{group}=[A,B]'.")
    causes = [text.split("\nConfig search path:")[0].strip(), str(error.__cause__ or "").strip()]
    return ConfigError("\n".join(dict.fromkeys(filter(None, causes))))


def explain(error: Exception, arguments: Sequence[str]) -> ConfigError:
    """Put into one message what Hydra raised when it composed a config from the command line's `arguments`."""
    with own_hydra():
        return _explain(error, overrides_among(arguments))


def as_override(key: str, value: str) -> str:
    """Write KEY=VALUE, with quotes where Hydra's grammar needs them."""
    plain = re.fullmatch(r"[\w./-]+", value, re.ASCII)
    return f"{key}={value if plain else in_quotes(value)}"
