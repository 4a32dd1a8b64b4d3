"""Finds run folders and reads what a comparison needs, also while they are being written."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from expt.errors import ConfigError
from expt.runs.identity import environment_settings, settings_in_id
from expt.runs.lock import state_of
from expt.runs.records import CONFIG_FILE, METRICS_FILE, RESULT_FILE, read_config, read_result

_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    status: str
    step: int
    total_steps: int | None
    seed: int
    settings: dict[str, Any]  # by override name, without the seed
    choices: dict[str, str]
    sources: dict[str, str]
    metrics: dict[str, float]
    monitor: str
    higher_is_better: bool
    data: dict[str, Any]  # digests of what it trained on, which the first release did not record
    weights: dict[str, str]  # those of the files that it started from


def _last_logged_step(folder: Path) -> int:
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return int(json.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, ValueError, LookupError, TypeError):  # no whole line yet
        return 0


def _read_run(folder: Path) -> StoredRun:
    record = read_result(folder)
    if record is None:
        raise FileNotFoundError(f"it has no {RESULT_FILE}")
    config, status = read_config(folder), state_of(folder, record)
    if not isinstance(config, dict) or not config.keys() >= {"seed", "engine", "ckpt", "callbacks"}:
        raise ValueError(f"its {CONFIG_FILE} is not a whole config")
    monitor = record.get("monitor") or {"name": config["ckpt"]["monitor"], "higher_is_better": True}
    settings = settings_in_id(config) | environment_settings(record.get("environment", {}))
    return StoredRun(
        folder,
        status,
        max(int(record["step"]), _last_logged_step(folder) if status in ("running", "died") else 0),
        int(record.get("total_steps", 0)) or None,
        int(record["seed"]),
        {key: value for key, value in settings.items() if key != "seed"},
        {group: str(option) for group, option in record.get("choices", {}).items()},
        dict(record.get("imported", {})) | dict(record["sources"]),
        {name: float(value) for name, value in record["metrics"].items() if value is not None},
        str(monitor["name"]),
        bool(monitor["higher_is_better"]),
        dict(record.get("data", {})),
        dict(record.get("weights", {})),
    )


def find_runs(folder: Path) -> Iterator[Path]:
    """`folder` itself, or the run folders anywhere below it. Links, such as `latest`, are followed only if named."""
    for parent, folders, files in os.walk(folder):
        if {RESULT_FILE, METRICS_FILE} & set(files) or (
            CONFIG_FILE in files and {"logs", "checkpoints"} & set(folders)
        ):
            folders.clear()
            yield Path(parent)
        folders[:] = sorted(name for name in folders if name == ".sweeps" or not name.startswith("."))


def read_runs(folders: Iterable[Path], warn: Callable[[str], None]) -> list[StoredRun]:
    """A damaged one is named and skipped."""
    runs = []
    for folder in folders:
        try:
            runs.append(_read_run(folder))
        except ConfigError as error:
            warn(f"Warning: skipping {folder}: {str(error).partition('. ')[0]}.")
        except (
            OSError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            RecursionError,
            yaml.YAMLError,
        ) as error:
            warn(f"Warning: skipping {folder}, which is damaged: {' '.join(str(error).split())}")
    return runs
