"""A run's folder while this process holds it."""

import contextlib
import itertools
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import write_atomically
from expt.errors import Failure
from expt.runs.attempt import describe_attempt
from expt.runs.identity import RunSpec, changed_sources
from expt.runs.records import FORMAT, METRICS_FILE, RESULT_FILE, read_result, to_json

log = logging.getLogger(__name__)
CONFIG_FILE = "config.yaml"
# In the order in which they are set aside: while result.json remains, the folder is still this run's.
CONTENTS = ("checkpoints", METRICS_FILE, "tensorboard", "evaluations", "profile", "logs", CONFIG_FILE, RESULT_FILE)
_recording = threading.RLock()  # another rank's failure is recorded from another thread


@dataclass(frozen=True)
class Result:
    """A finished run. `metrics` are those of the best checkpoint: held-out, and test if there is a test split."""

    folder: Path
    step: int
    best_step: int | None
    metrics: dict[str, float | None]
    monitor: str  # the name of the one that picked that checkpoint


def monitor_of(record: dict[str, Any], spec: RunSpec) -> str:
    """The record's has the name of the validation set in it, which the config may leave out."""
    return str(record.get("monitor", {}).get("name") or spec.config["ckpt"].get("monitor", "val/acc"))


def config_text(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


class RunFolder:
    def __init__(self, path: Path, spec: RunSpec) -> None:
        self.path, self.spec = path, spec
        self.checkpoints = path / "checkpoints"
        self.read_only = False  # of another rank than 0, which writes nothing
        self.records_refusals = False  # in a sweep, whose messages may not be seen
        self.position: Callable[[], dict[str, int]] = dict  # how far training has come
        self._began = self._failed = False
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
        return any(self.checkpoints.glob("*.pt"))

    @property
    def result(self) -> Result:
        record = self._record
        return Result(
            self.path, record["step"], record.get("best_step"), record["metrics"], monitor_of(record, self.spec)
        )

    def changed_sources(self) -> str:
        return changed_sources(self._record["sources"], self.spec.sources)

    def begin_attempt(self, hardware: dict[str, Any], **facts: Any) -> None:
        self._began = True
        attempts = [*self.attempts, {"hardware": hardware} if self.read_only else describe_attempt(hardware)]
        self._announce(status="running", error=None, sources=self.spec.sources, attempts=attempts, **facts)

    def _announce(self, **fields: Any) -> None:
        with _recording:
            self.update(**fields)
            if not self.read_only:
                write_atomically(self.path / CONFIG_FILE, config_text(self.spec.config))
                self.link_as_latest()

    def update(self, **fields: Any) -> None:
        with _recording:
            self._record |= fields
            if not (self.read_only or self._failed):
                write_atomically(self.path / RESULT_FILE, to_json(self._record, indent=2))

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

    def set_aside(self) -> Path:
        """Move what is stored into `previous/N`, and begin anew."""
        aside = next(p for n in itertools.count(1) if not (p := self.path / "previous" / str(n)).exists())
        aside.mkdir(parents=True)
        for name in CONTENTS:
            if (self.path / name).exists():
                (self.path / name).rename(aside / name)
        self._record = self._new_record()
        return aside

    def link_as_latest(self) -> None:
        latest, staged = self.path.with_name("latest"), self.path.with_name(f".latest-{secrets.token_hex(8)}")
        if self.links_latest and not self.read_only and (latest.is_symlink() or not latest.exists()):
            try:
                staged.symlink_to(self.path.name)
                staged.replace(latest)
            except OSError as error:  # some file systems have no links
                log.warning("Cannot point %s at this run: %s. Name the run by its own folder.", latest, error.strerror)
