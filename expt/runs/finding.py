"""Which stored run a command means, where its id does not lead there.

An id hashes how a path is written, and an earlier release hashed less. So the runs beside a new one are searched for
one that differs only in where the same things are.
"""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import expanded, last_change, last_relink
from expt.errors import ConfigError
from expt.runs.attempt import was_requeued
from expt.runs.identity import WEIGHTS_KEYS, RunSpec, environment_in_id, is_location, settings_in_id
from expt.runs.records import read_config, read_result


@dataclass(frozen=True)
class Stored:
    folder: Path
    record: dict[str, Any]
    config: dict[str, Any]
    settings: dict[str, Any]


@dataclass
class Found:
    folder: Path
    spec: RunSpec
    warnings: list[str] = field(default_factory=list)
    elsewhere: list[Stored] = field(default_factory=list)  # which are this run too, if their data is the same

    def adopt(self, stored: Stored) -> "Found":
        return Found(stored.folder, replace(self.spec, stored_id=stored.record["id"]))


def _read(folder: Path) -> Stored | None:
    # Another run's trouble is not this one's, and opening its own folder will name it.
    with contextlib.suppress(ConfigError, OSError, yaml.YAMLError, RecursionError):
        if (record := read_result(folder)) and isinstance(config := read_config(folder), dict):
            return Stored(folder, record, config, settings_in_id(config))
    return None


class Neighbours:
    """The runs in a folder. A sweep reads them once for all its jobs."""

    def __init__(self) -> None:
        self._runs: dict[Path, dict[str, list[Stored]]] = {}

    @staticmethod
    def _outline(settings: dict[str, Any]) -> str:
        return repr(sorted((k, None if is_location(k) or k in WEIGHTS_KEYS else v) for k, v in settings.items()))

    def like(self, settings: dict[str, Any], parent: Path, only: Path | None) -> list[Stored]:
        """Those that have these settings apart from paths. The furthest comes first."""
        if (key := only or parent) not in self._runs:
            self._runs[key] = {}
            folders = [only] if only else [each for each in sorted(parent.glob("*")) if not each.is_symlink()]
            for stored in sorted(filter(None, map(_read, folders)), key=lambda each: -each.record["step"]):
                self._runs[key].setdefault(self._outline(stored.settings), []).append(stored)
        return self._runs[key].get(self._outline(settings), [])


def _variables_set(command: Sequence[str]) -> dict[str, str]:
    found = (re.fullmatch(r"\+*hydra\.job\.env_set\.?([^=]*)=(.*)", argument, re.DOTALL) for argument in command)
    return environment_in_id({each[1]: each[2] for each in found if each})


def _has_same_environment(stored: Stored, spec: RunSpec) -> bool:
    """The first release kept no record of it, apart from the command."""
    if "environment" in stored.record or spec.project is None:
        return bool(stored.record.get("environment", {}) == spec.environment)
    commands = [shlex.split(attempt.get("command", "")) for attempt in stored.record["attempts"]]
    return _variables_set(commands[-1] if commands else []) == _variables_set(sys.orig_argv)


def _changed_weights(stored: Stored, spec: RunSpec) -> list[str]:
    then = stored.record.get("weights", {})
    return [key for key, digest in spec.weights.items() if then.get(key, digest) != digest]


def _place(text: str) -> Path:
    """Unlike `Path.resolve`, this takes any text."""
    return Path(os.path.realpath(expanded(text)))


def _last_start(record: dict[str, Any]) -> float:
    return float(record["attempts"][-1].get("started", 0)) if record["attempts"] else 0


def _is_same_place(first: Any, second: Any, since: float | None = None) -> bool:
    """`first` may have led elsewhere at the time `since`, if that is given."""
    if not (isinstance(first, str) and isinstance(second, str)) or "\0" in first + second:
        return bool(first == second)
    is_relinked = since and first != second and last_relink(expanded(first)) > since
    return not is_relinked and _place(first) == _place(second)


def _other_places(stored: Stored, spec: RunSpec, settings: dict[str, Any]) -> Iterator[str]:
    """Weights are the same wherever they lie."""
    for key, value in settings.items():
        is_known = key in spec.weights and key in stored.record.get("weights", {})
        if (
            (is_location(key) or key in WEIGHTS_KEYS)
            and not is_known
            and not _is_same_place(stored.settings[key], value, _last_start(stored.record))
        ):
            yield key


def _doubts(stored: Stored, spec: RunSpec, settings: dict[str, Any]) -> Iterator[str]:
    """About what the run's release did not record."""
    record = stored.record
    for key in spec.weights.keys() - record.get("weights", {}).keys() if record["attempts"] else ():
        if last_change(Path(settings[key])) > record["attempts"][0].get("started", 0):
            yield f"{settings[key]} was written after this run began, so the run may have started from other weights."
    if spec.environment and "environment" not in record and not _variables_set(sys.orig_argv):
        yield "This run has no record of hydra.job.env_set, so it may have had other values."


def movable_key(config: dict[str, Any]) -> str:
    """The one path that may change while a run stays the same. Any other could name, say, other labels."""
    return "data.path" if str(config["data"].get("_target_")).startswith("expt.data.") else "data.root"


def find_run(spec: RunSpec, folder_of: Callable[[str], Path], neighbours: Neighbours | None = None) -> Found:
    """`folder_of` gives the folder for an id. It may be the same for all."""
    settings = settings_in_id(spec.config)
    own = _read(folder_of(spec.id))
    if own and own.record["id"] == spec.id:
        has_root = ("data.root" in own.settings) == ("data.root" in settings)
        if not (has_root and _has_same_environment(own, spec) and not _changed_weights(own, spec)):
            spec = replace(spec, stored_id=spec.second_id)  # an earlier release gave its id to another run
            own = _read(folder_of(spec.id))
    found = Found(folder_of(spec.id), spec)
    is_begun = own and own.record["id"] == spec.id and (own.record["step"] or own.record["status"] != "failed")
    if is_begun or not (spec.environment or any(is_location(key) or key in WEIGHTS_KEYS for key in settings)):
        return found
    only = found.folder if found.folder == folder_of("") else None
    for stored in (neighbours or Neighbours()).like(settings, found.folder.parent, only):
        if not _has_same_environment(stored, spec):
            continue
        others, changed = list(_other_places(stored, spec, settings)), _changed_weights(stored, spec)
        is_same_file = all(_is_same_place(stored.settings[key], settings[key]) for key in changed)
        if not others and (not changed or (is_same_file and was_requeued())):
            advice = "To start afresh, add ckpt.resume=never."
            return replace(
                found.adopt(stored), warnings=[f"{each} {advice}" for each in _doubts(stored, spec, settings)]
            )
        if not others and is_same_file:
            found.warnings = [
                f"{settings[changed[0]]} has changed since {stored.folder.name} began, so this is another run."
            ]
        elif others == [movable_key(spec.config)] and not changed and stored.record["step"]:
            found.elsewhere.append(stored)
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from () if name in ("_target_", "transforms") else _texts(member)


def data_writes(
    config: dict[str, Any], folder: Path, changed_at: Callable[..., float] = last_change
) -> Iterator[tuple[str, float]]:
    """Each text in the data's config, with when something was last written at that path; 0 if it is none."""
    data = {
        name: value for name, value in config["data"].items() if name != "root" or movable_key(config) == "data.root"
    }
    for path in (text for text in _texts(data) if text and "\0" not in text):
        yield path, max(changed_at(_place(path), folder.parent), last_relink(expanded(path)))


def touched_data(
    config: dict[str, Any], record: dict[str, Any], folder: Path, changed_at: Callable[..., float] = last_change
) -> str | None:
    """A path in the data's config under which something was written since the run in `folder` was last started."""
    return next((path for path, time in data_writes(config, folder, changed_at) if time > _last_start(record)), None)
