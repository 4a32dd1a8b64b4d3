"""Finds run folders and reads them for a comparison or a notebook, also while they are being written."""

import contextlib
import csv
import json
import logging
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from expt._base.files import expanded
from expt._base.masking import hidden, hidden_arguments
from expt._base.trees import dotted_values
from expt.errors import ConfigError
from expt.runs.folder import Result
from expt.runs.identity import settings_in_id
from expt.runs.lock import state_of
from expt.runs.records import CONFIG_FILE, METRICS_FILE, RESULT_FILE, MetricsFile, Monitored, RunRecord, read_record

log = logging.getLogger(__name__)
_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class ComparedRun:
    """A run as a comparison sees it."""

    record: RunRecord
    status: str  # `died` too
    step: int  # of a live run, the last that it has logged
    settings: dict[str, Any]  # by override name, without the seed
    metrics: dict[str, float]  # with those of its evaluations
    weights: dict[str, str]  # digests of what it started from, which are equal for stages that differ only in seed
    evaluations: dict[str, Path]  # for each score of `expt evaluate` or `expt probe`, the folder that it wrote

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def seed(self) -> int:
        return self.record.seed

    @property
    def choices(self) -> dict[str, str]:
        return self.record.choices

    @property
    def monitor(self) -> Monitored:
        return self.record.monitor or Monitored(str(self.record.config["ckpt"].get("monitor")), higher_is_better=True)


def _last_logged_step(folder: Path) -> int:
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return int(json.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, ValueError, LookupError, TypeError):  # no whole line yet
        return 0


def _chosen_step(record: RunRecord) -> int:
    """The step of the checkpoint that stands for the run."""
    return record.best_step or record.step


def _label_of(facts: dict[str, Any], record: RunRecord, folder: Path) -> str:
    """An evaluation's label, which is the same for the same evaluation of another run."""
    lines = (str(each).lstrip("+") for each in facts["overrides"])
    overrides = hidden_arguments(line for line in lines if not line.startswith("dist."))
    parts = [f"probe {facts['probe']['layer']}" if "probe" in facts else "evaluate", *overrides]
    if "votes" in facts:
        parts.append(f"votes={facts['votes']}")
        if facts["seed"]:
            parts.append(f"seed={facts['seed']}")
    if facts["step"] != _chosen_step(record):
        parts.append(f"step={facts['step']}")
    if not overrides and "probe" not in facts and re.search("-[0-9a-f]{8}$", folder.name):
        parts.append(folder.name[-8:])  # the digest of objects that were given
    return " ".join(parts)


def _evaluations(record: RunRecord) -> tuple[dict[str, Path], dict[str, Any]]:
    """The evaluations' folders and their scores, both by names such as `test/acc (evaluate votes=10)`."""
    folders, scores = dict[str, Path](), dict[str, Any]()
    for path in sorted(record.folder.glob("evaluations/*/scores.json")):
        try:
            facts = json.loads(path.read_bytes())
            label = _label_of(facts, record, path.parent)
            own = {f"{name} ({label})": value for name, value in facts["metrics"].items()}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read; delete its folder") from error
        folders |= dict.fromkeys(own, path.parent)
        scores |= own
    return folders, scores


def _in_columns_of_its_step(run: ComparedRun, columns: Container[str]) -> ComparedRun:
    """Count a run's evaluations at its chosen step, which their labels omit, with other runs' at that step."""
    metrics, folders = dict(run.metrics), dict(run.evaluations)
    for name in (name for name in run.evaluations if name in run.metrics):
        if (column := re.sub(r"( [0-9a-f]{8})?\)$", rf" step={_chosen_step(run.record)}\g<0>", name)) in columns:
            metrics[column], folders[column] = metrics[name], folders[name]
    return replace(run, metrics=metrics, evaluations=folders)


def with_class_scores(run: ComparedRun) -> ComparedRun:
    """Add the scores in the run's evaluations' tables, as `test/recall/chair (evaluate)`."""
    scores: dict[str, float] = {}
    for name, folder in run.evaluations.items():
        split, is_loss, label = name.partition("/loss (")
        path = folder / f"{re.sub('^([a-z]+)_ema', lambda role: role[1], split).replace('/', '-')}-classes.csv"
        if not (is_loss and path.is_file()):
            continue
        for row in csv.DictReader(path.read_text().splitlines()):
            kinds = (kind for kind in ("recall", "precision", "iou") if row.get(kind))
            scores |= {f"{split}/{kind}/{row['class']} ({label}": float(row[kind]) for kind in kinds}
    return replace(run, metrics=run.metrics | scores)


def _stage_settings(record: RunRecord) -> str:
    """A hash of the settings of a run's stage, taken anew where that is at hand, as each release hashes its own way."""
    stored = Path(record.config["ckpt"]["init"]["path"])
    for folder in (record.folder.parent / stored.name, stored):
        with contextlib.suppress(ConfigError, OSError):
            if (stage := read_record(folder)) and f"run:{stage.id}" == record.weights.get("ckpt.init.path"):
                return stage.spec.id_without_seed
    return record.stage_settings or ""


def _read_run(folder: Path) -> ComparedRun:
    if (record := read_record(folder)) is None:
        raise FileNotFoundError(f"it has no {RESULT_FILE}")
    status, settings, weights = state_of(record), record.spec.config_settings | record.spec.variables, record.weights
    del settings["seed"]
    if stage := record.config["ckpt"].get("init", {}).get("run"):  # which may have this run's seed and fold
        del settings["ckpt.init.path"]
        own_fold = f"data.fold={settings.get('data.fold')}"
        lines = [line.lstrip("+") for line in hidden_arguments(stage)]
        lines = ["data.fold=${data.fold}" if line == own_fold else line for line in lines]
        settings["ckpt.init.run"] = " ".join(line for line in lines if not line.startswith("seed="))
        weights = weights | {"ckpt.init.path": _stage_settings(record)}
    evaluations, later_scores = _evaluations(record)
    metrics = {name: float(value) for name, value in (record.metrics | later_scores).items() if value is not None}
    step = max(record.step, _last_logged_step(folder) if status in ("running", "died") else 0)
    return ComparedRun(record, status, step, settings, metrics, weights, evaluations)


def _with_implied(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Give each run the settings that its targets have gained since some of the runs were made, if it lacks them."""

    def target_of(run: ComparedRun, key: str) -> Any:
        return run.settings.get(f"{key.partition('.')[0]}._target_")

    implied = {
        (key, target_of(run, key)): value for run in runs for key, value in settings_in_id(run.record.implied).items()
    }
    completed = []
    for run in runs:
        gained = {key: value for (key, target), value in implied.items() if target == target_of(run, key)}
        completed.append(replace(run, settings=run.settings | (gained | run.settings)))  # its own keep their order
    return completed


def find_runs(folder: Path) -> Iterator[Path]:
    """Find the run folders at or anywhere below `folder`. Links, such as `latest`, are followed only if named."""
    for parent, folders, files in os.walk(folder):
        if {RESULT_FILE, METRICS_FILE} & set(files) or (
            CONFIG_FILE in files and {"logs", "checkpoints"} & set(folders)
        ):
            folders.clear()
            yield Path(parent)
        folders[:] = sorted(name for name in folders if name == ".sweeps" or not name.startswith("."))


def distinct_runs(folders: Sequence[Path]) -> list[Path]:
    """List each run in or below `folders` once, however many ways lead to it."""
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder. Name run folders, or a folder that holds them.")
    found = {run.resolve() if run.is_symlink() else run for folder in folders for run in find_runs(folder)}
    return list({(status.st_dev, status.st_ino): run for run in sorted(found) if (status := run.stat())}.values())


def without_reruns(runs: Sequence[Path], named: Sequence[Path]) -> list[Path]:
    """Leave out the reruns beside their originals, as they are no further samples, unless they were named."""
    found = set(runs)
    originals = {run: run.parent / re.sub(r"-rerun-\d+$", "", run.name) for run in runs}
    return [run for run in runs if originals[run] == run or originals[run] not in found or run in named]


def read_runs(folders: Iterable[Path], warn: Callable[[str], None]) -> list[ComparedRun]:
    """Read run folders. A damaged one is named and skipped."""
    runs = []
    for folder in folders:
        try:
            runs.append(_read_run(folder))
        except ConfigError as error:
            warn(f"Warning: skipping {folder}: {str(error).partition('. ')[0]}.")
        except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            warn(f"Warning: skipping {folder}, which is damaged: {' '.join(str(error).split())}")
    columns = {name for run in runs for name in run.evaluations}
    return [_in_columns_of_its_step(run, columns) for run in _with_implied(runs)]


def load_runs(*folders: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One flat dict for each run, ready for `pandas.DataFrame`.

    Args:
        *folders: Runs, or folders that hold them at any depth. By default `outputs`.

    Returns:
        For each run: its `folder`, `id`, `status` and `step`; the option of each config group, such as `model`; every
        key of its config, such as `optim.lr`; and its scores, such as `val/acc`. A damaged run is skipped, with a
        warning.

    Raises:
        ConfigError: One of `folders` is no folder.
    """
    if not (folders or Path("outputs").is_dir()):
        return []
    named = [expanded(os.fspath(each)) for each in folders or ["outputs"]]
    found = without_reruns(distinct_runs(named), named)
    rows = []
    for run in read_runs(found, lambda text: log.warning("%s", text.removeprefix("Warning: "))):
        record = run.record
        facts = {"folder": str(run.folder), "id": record.id, "status": run.status, "step": run.step}
        facts |= {"best_step": record.best_step, "total_steps": record.total_steps}
        rows.append(facts | dict(dotted_values(hidden(record.config))) | run.choices | {"seed": run.seed} | run.metrics)
    return rows


def load_history(run: str | os.PathLike[str] | Result | Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a run has logged so far.

    Args:
        run: Its folder, its `Result`, or its dict from `load_runs`.

    Returns:
        A dict for each logged step, with `step`, `epoch`, `time` and values such as `train/loss`. Those of the steps
        that were evaluated also have scores, such as `val/acc`.

    Raises:
        ConfigError: There is no run in that folder.
    """
    named = run.folder if isinstance(run, Result) else run["folder"] if isinstance(run, Mapping) else run
    if read_record(folder := expanded(os.fspath(named))) is None:
        raise ConfigError(f"{folder} holds no run. Give a run's folder, such as outputs/latest.")
    return MetricsFile(folder).rows()
