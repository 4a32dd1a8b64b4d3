"""A run's folder while this process holds it."""

import contextlib
import json
import logging
import os
import secrets
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import short_path, write_atomically
from expt.errors import Failure, TrainingError
from expt.runs.attempt import describe_attempt, remember_as_own
from expt.runs.code import CODE_FOLDER
from expt.runs.identity import RunSpec
from expt.runs.lock import LOCK_FILE, is_same_file
from expt.runs.previous import set_aside
from expt.runs.records import CONFIG_FILE, FORMAT, RESULT_FILE, SPLITS_FILE, read_result, to_json
from expt.runs.sources import current_hashes, imported_hashes, keep_sources, library_versions

log = logging.getLogger(__name__)
_recording = threading.RLock()  # another rank's failure is recorded from another thread


@dataclass(frozen=True)
class Result:
    """The outcome of a run, as `train` and `Engine.fit` return it.

    Attributes:
        folder: The run folder.
        step: How many optimizer steps the run took.
        best_step: The step of the best checkpoint, or None if no score picked one.
        metrics: The scores of the best checkpoint, by names such as `val/acc` and, with a test split, `test/acc`.
        monitor: The name of the score that picked that checkpoint.
    """

    folder: Path
    step: int
    best_step: int | None
    metrics: dict[str, float | None]
    monitor: str  # the name of the one that picked that checkpoint


def monitor_of(record: dict[str, Any], spec: RunSpec) -> str:
    """The record's has the name of the validation set in it, which the config may leave out."""
    return str(record.get("monitor", {}).get("name") or spec.config["ckpt"].get("monitor", "val/acc"))


def code_of(record: dict[str, Any]) -> dict[str, Any]:
    """All beyond its config that running a stored run again would run: its files' hashes, and its variables."""
    files = dict(sorted((record.get("imported", {}) | record["sources"]).items()))
    return {"files": files, "environment": record.get("environment", {})}


def config_text(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


class RunFolder:
    """`lock` is the status of the lock file that this process holds in it."""

    def __init__(self, path: Path, spec: RunSpec, lock: os.stat_result | None) -> None:
        self.path, self.spec, self._lock, self._lock_file = path, spec, lock, path / LOCK_FILE
        self.checkpoints = path / "checkpoints"
        self.read_only = lock is None  # also of another rank than 0, which writes nothing
        self.replaces = False  # the folder still holds an earlier attempt, and nothing is written before `take_over`
        self.records_refusals = False  # in a sweep, whose messages may not be seen
        self.position: Callable[[], dict[str, int]] = dict  # how far training has come
        self._began = self._failed = False
        self._modules_seen, self._kept_code = 0, dict[str, Any]()
        self.code_changed = False  # and the run goes on all the same
        self.links_latest = False  # whether `latest`, beside the folder, is to point at it
        self.notices: list[str] = []  # said just before the first step, below the config, where they are seen
        self._record = read_result(path) or self._new_record()

    def _new_record(self) -> dict[str, Any]:
        seed = self.spec.config["seed"]
        return {
            "format": FORMAT,
            "id": self.spec.id,
            "status": "running",
            "step": 0,
            "metrics": {},
            "best_step": None,
            "error": None,
            "seed": secrets.randbits(32) if seed is None else seed,
            "id_without_length": self.spec.id_without_length,
            "sources": self.spec.sources,
            "weights": self.spec.weights,
            "environment": self.spec.environment,
            "choices": self.spec.choices,
            "attempts": [],
        }

    @property
    def seed(self) -> int:
        return int(self._record["seed"])

    @property
    def attempts(self) -> list[dict[str, Any]]:
        return list(self._record["attempts"])

    @property
    def finished(self) -> bool:
        return bool(self._record["status"] == "finished")

    @property
    def has_checkpoints(self) -> bool:
        return not self.replaces and any(self.checkpoints.glob("*.pt"))

    @property
    def record(self) -> dict[str, Any]:
        return dict(self._record)

    @property
    def is_lost(self) -> bool:
        """It was moved or deleted. Whatever is in its place may be another process's."""
        return not self.read_only and self._lock is not None and not is_same_file(self._lock_file, self._lock)

    def raise_if_lost(self) -> None:
        if self.is_lost:
            raise TrainingError(
                f"The run folder {self.path} was moved or deleted while the run was writing to it. If it was moved, "
                "move it back or name it with hydra.run.dir, and the same command goes on from its last checkpoint."
            )

    @property
    def result(self) -> Result:
        record = self._record
        return Result(
            self.path, record["step"], record.get("best_step"), record["metrics"], monitor_of(record, self.spec)
        )

    def begin_attempt(self, hardware: dict[str, Any], **facts: Any) -> None:
        self._began = True
        attempts = [*self.attempts, {"hardware": hardware} if self.read_only else describe_attempt(hardware)]
        facts |= {"sources": self.spec.sources, "environment": self.spec.environment}
        facts |= {} if self.has_checkpoints else {"weights": self.spec.weights}
        facts["imported"] = current_hashes(self._record.get("imported", {}), self.spec)
        self._announce(status="running", error=None, attempts=attempts, **facts)

    @property
    def _is_writable(self) -> bool:
        return not (self.read_only or self.replaces or self.is_lost)

    def _announce(self, **fields: Any) -> None:
        with _recording:
            self.update(**fields)
            if self._is_writable:
                write_atomically(self.path / CONFIG_FILE, config_text(self.spec.config))
                self.link_as_latest()

    def _note_imports(self) -> None:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._record["imported"] = imported_hashes(self.spec, self._record.get("imported", {}))
            if self._began:
                self._record["attempts"][-1]["versions"] |= library_versions()

    def _keep_code(self) -> None:
        """For `expt rerun`."""
        if self._began and self.spec.project and (code := code_of(self._record)) != self._kept_code:
            keep_sources(code["files"].values(), self.path.parent / CODE_FOLDER)
            if code["files"] or code["environment"]:
                remember_as_own(code)
            self._kept_code = code

    def update(self, **fields: Any) -> None:
        with _recording:
            self._record |= fields
            if not self.read_only:
                self._note_imports()
            if self._is_writable and not self._failed:
                self._keep_code()
                write_atomically(self.path / RESULT_FILE, to_json(self._record, indent=2))

    def note(self, **fields: Any) -> None:
        """For the next `update` to write."""
        self._record |= fields

    def record_failure(self, failure: Failure) -> None:
        """Nothing is recorded after it."""
        with _recording, contextlib.suppress(OSError):  # the disk may be full, and the failure matters more
            if self._began:
                if self._record["status"] == "running" and failure.is_interruption:
                    self.update(status="interrupted")
                elif self._record["status"] == "running":
                    self.update(status="failed", error=failure.summary, **self.position())
            elif not (self.finished or failure.is_interruption or (failure.is_refusal and not self.records_refusals)):
                self._announce(status="failed", error=failure.summary)
        self._failed = True

    def write_splits(self, files: dict[str, list[str] | None]) -> None:
        """Which files each split has, so that they stay in it when others are added."""
        if self._is_writable and None not in files.values():
            write_atomically(self.path / SPLITS_FILE, json.dumps(files, indent=0))

    def begin_anew(self) -> None:
        self._record, self.replaces = self._new_record(), True

    def take_over(self) -> None:
        """Move the earlier attempt into `previous/N`, and record this one if it has begun."""
        self.raise_if_lost()
        if self.replaces and not self.read_only:
            log.info("The earlier attempt is kept in %s", short_path(set_aside(self.path)))
        self.replaces = False
        if self._began:
            self._announce()

    def link_as_latest(self) -> None:
        latest, staged = self.path.with_name("latest"), self.path.with_name(f".latest-{secrets.token_hex(8)}")
        if self.links_latest and not self.read_only and (latest.is_symlink() or not latest.exists()):
            try:
                staged.symlink_to(self.path.name)
                staged.replace(latest)
            except OSError as error:  # some file systems have no links
                log.warning("Cannot point %s at this run: %s. Name the run by its own folder.", latest, error.strerror)
