"""Finds run folders and reads what a comparison needs, also while they are being written."""

import csv
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    chosen_step: int  # that of the checkpoint which stands for the run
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
    evaluations: dict[str, Path]  # for each score of `expt evaluate` or `expt probe`, the folder that it wrote


def _last_logged_step(folder: Path) -> int:
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return int(json.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, ValueError, LookupError, TypeError):  # no whole line yet
        return 0


def _chosen_step(record: dict[str, Any]) -> int:
    return int(record.get("best_step") or record["step"])


def _label_of(facts: dict[str, Any], record: dict[str, Any], folder: Path) -> str:
    """The same for the same evaluation of another run."""
    overrides = [str(each) for each in facts["overrides"] if not str(each).lstrip("+").startswith("dist.")]
    parts = [f"probe {facts['probe']['layer']}" if "probe" in facts else "evaluate", *overrides]
    parts += [f"votes={facts['votes']}", *[f"seed={facts['seed']}"] * bool(facts["seed"])] if "votes" in facts else []
    parts += [f"step={facts['step']}"] * (facts["step"] != _chosen_step(record))
    digest = folder.name[-8:] if re.search("-[0-9a-f]{8}$", folder.name) else ""
    return " ".join([*parts, *[digest] * (not overrides and "probe" not in facts and bool(digest))])  # of given objects


def _evaluations(run: Path, record: dict[str, Any]) -> tuple[dict[str, Path], dict[str, Any]]:
    """Their folders by the names of their scores, such as `test/acc (evaluate votes=10)`, and those scores."""
    folders, scores = dict[str, Path](), dict[str, Any]()
    for path in sorted(run.glob("evaluations/*/scores.json")):
        try:
            facts = json.loads(path.read_bytes())
            label = _label_of(facts, record, path.parent)
            own = {f"{name} ({label})": value for name, value in facts["metrics"].items()}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read; delete its folder") from error
        folders |= dict.fromkeys(own, path.parent)
        scores |= own
    return folders, scores


def _in_columns_of_its_step(run: StoredRun, columns: Container[str]) -> StoredRun:
    """A label omits the chosen step. But where other runs were evaluated at that step, this one counts with them."""
    metrics, folders = dict(run.metrics), dict(run.evaluations)
    for name in (name for name in run.evaluations if name in run.metrics):
        if (column := re.sub(r"( [0-9a-f]{8})?\)$", rf" step={run.chosen_step}\g<0>", name)) in columns:
            metrics[column], folders[column] = metrics[name], folders[name]
    return replace(run, metrics=metrics, evaluations=folders)


def with_class_scores(run: StoredRun) -> StoredRun:
    """Those in its evaluations' tables too, as `test/recall/chair (evaluate)`."""
    scores: dict[str, float] = {}
    for name, folder in run.evaluations.items():
        split, is_loss, label = name.partition("/loss (")
        path = folder / f"{re.sub('^([a-z]+)_ema', lambda role: role[1], split).replace('/', '-')}-classes.csv"
        for row in csv.DictReader(path.read_text().splitlines()) if is_loss and path.is_file() else ():
            kinds = (kind for kind in ("recall", "precision", "iou") if row.get(kind))
            scores |= {f"{split}/{kind}/{row['class']} ({label}": float(row[kind]) for kind in kinds}
    return replace(run, metrics=run.metrics | scores)


def _read_run(folder: Path) -> StoredRun:
    record = read_result(folder)
    if record is None:
        raise FileNotFoundError(f"it has no {RESULT_FILE}")
    config, status = read_config(folder), state_of(folder, record)
    if not isinstance(config, dict) or not config.keys() >= {"seed", "engine", "ckpt", "callbacks"}:
        raise ValueError(f"its {CONFIG_FILE} is not a whole config")
    monitor = record.get("monitor") or {"name": config["ckpt"]["monitor"], "higher_is_better": True}
    settings = settings_in_id(config) | environment_settings(record.get("environment", {}))
    weights, (evaluations, later_scores) = dict(record.get("weights", {})), _evaluations(folder, record)
    if stage := config["ckpt"].get("init", {}).get("run"):  # which may have this run's seed and fold
        del settings["ckpt.init.path"]
        own_fold = f"data.fold={settings.get('data.fold')}"
        lines = ["data.fold=${data.fold}" if line.lstrip("+") == own_fold else line for line in stage]
        settings["ckpt.init.run"] = " ".join(line for line in lines if not line.startswith("seed="))
        weights["ckpt.init.path"] = weights.get("ckpt.init.path", "").rpartition(":")[2]
    return StoredRun(
        folder,
        status,
        max(int(record["step"]), _last_logged_step(folder) if status in ("running", "died") else 0),
        _chosen_step(record),
        int(record.get("total_steps", 0)) or None,
        int(record["seed"]),
        {key: value for key, value in settings.items() if key != "seed"},
        {group: str(option) for group, option in record.get("choices", {}).items()},
        dict(record.get("imported", {})) | dict(record["sources"]),
        {name: float(value) for name, value in (record["metrics"] | later_scores).items() if value is not None},
        str(monitor["name"]),
        bool(monitor["higher_is_better"]),
        dict(record.get("data", {})),
        weights,
        evaluations,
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


def distinct_runs(folders: Sequence[Path]) -> list[Path]:
    """Each run in or below them once, however many ways lead to it."""
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise ConfigError(f"{folder} is not a folder. Name run folders, or a folder that holds them.")
    found = {run.resolve() if run.is_symlink() else run for folder in folders for run in find_runs(folder)}
    return list({(status.st_dev, status.st_ino): run for run in sorted(found) if (status := run.stat())}.values())


def without_reruns(runs: Sequence[Path], named: Sequence[Path]) -> list[Path]:
    """A rerun is no further sample, so it is left out beside its original, unless it was named."""
    found = set(runs)
    originals = {run: run.parent / re.sub(r"-rerun-\d+$", "", run.name) for run in runs}
    return [run for run in runs if originals[run] == run or originals[run] not in found or run in named]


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
    columns = {name for run in runs for name in run.evaluations}
    return [_in_columns_of_its_step(run, columns) for run in runs]
