"""The launcher's keys on their way into SLURM's batch script, where a user's text must stay text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expt._base.files import expanded
from expt._base.limits import MOST_RANKS
from expt._base.validation import ProcessCount, check_value
from expt.errors import ConfigError

_COMMANDS = ("setup", "teardown")  # which are meant to be lines of the script
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            if not re.fullmatch(r"[A-Za-z][\w-]*", str(name), re.ASCII):
                raise ConfigError(f"{key} has the key {name!r}. Name an option of sbatch without its dashes: mail-type")
            yield from _texts(f"{key}.{name}", item)
    elif isinstance(value, str):
        yield key, value


def _check_folder(folder: str) -> None:
    """SLURM fills in the patterns of an output's path, such as %u, and a backslash turns them all off."""
    own = re.sub(r"%[jtA]", "", folder)  # submitit's
    around = "" if expanded(folder).is_absolute() else str(Path.cwd())
    if found := re.search(r"%\w|%%|\\", f"{around}/{own}") or _CONTROL.search(f"{around}/{own}"):
        raise ConfigError(
            f"SLURM cannot write a job's output to {str(Path(around, folder))!r}, because of the {found[0]!r} in it. "
            "Choose a folder without it that the nodes share: hydra.launcher.submitit_folder=/PATH/%j"
        )


def check_launcher_keys(keys: dict[str, Any], cluster: str) -> None:
    check_value("hydra.launcher.tasks_per_node", keys["tasks_per_node"], ProcessCount)
    if (ranks := keys["nodes"] * keys["tasks_per_node"]) > MOST_RANKS:
        raise ConfigError(f"A job of {ranks:,} ranks is beyond the limit of {MOST_RANKS:,}. Ask for fewer nodes.")
    for name in (name for name, value in keys.items() if isinstance(value, int) and abs(value) >= 2**31):
        raise ConfigError(f"hydra.launcher.{name} is beyond the limit of {2**31 - 1:,}. Give a smaller value.")
    if cluster != "slurm":
        return
    _check_folder(keys["submitit_folder"])
    for key, text in (
        each for name in keys.keys() - _COMMANDS for each in _texts(f"hydra.launcher.{name}", keys[name])
    ):
        if found := _CONTROL.search(text):
            raise ConfigError(
                f"{key} is {text!r}, but a line of the batch script cannot hold {found[0]!r}. Remove it; "
                "commands to run first go in hydra.launcher.setup."
            )


def escaped(value: Any) -> Any:
    """sbatch takes a backslash for an escape even within the quotes that submitit adds."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    return value.replace("\\", "\\\\") if isinstance(value, str) else value
