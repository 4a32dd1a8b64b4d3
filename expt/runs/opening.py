"""Taking hold of a run folder, and deciding what becomes of an earlier attempt in it."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from expt.errors import ConfigError, Failure
from expt.runs.attempt import submission, was_requeued
from expt.runs.folder import RunFolder
from expt.runs.identity import RunSpec, changed_settings
from expt.runs.lock import RunLock
from expt.runs.previous import CONTENTS, finish_moving, set_aside, with_same_code
from expt.runs.records import RunRecord, end_record, read_record, status_of
from expt.runs.sources import edited_code

log = logging.getLogger(__name__)


def _stored_differences(record: RunRecord, spec: RunSpec) -> str:
    try:
        changes = changed_settings(record.spec.settings, spec.settings)
    except ConfigError:  # its config is damaged, and the refusal holds without the details
        return ""
    return "".join(f"\n  {key}: {change}" for key, change in list(changes.items())[:10])


def refuse_other_run(path: Path, spec: RunSpec) -> None:
    record = read_record(path)
    if record is not None and record.id != spec.id:
        raise ConfigError(
            f"{path} holds a different run ({record.id}; this one is {spec.id}). Choose another folder."
            + _stored_differences(record, spec)
        )
    foreign = [name for name in CONTENTS if name != "logs" and (path / name).exists()]
    if record is None and foreign and read_record(path) is None:  # again: another process may have just begun
        raise ConfigError(f"{path} holds {foreign[0]} but no record of this run. Choose another folder.")


def _restore_if_code_is_back(path: Path, spec: RunSpec) -> None:
    if (record := read_record(path)) and edited_code(record, spec) and (number := with_same_code(path, spec)):
        aside = set_aside(path, restoring=number).relative_to(path)
        log.info("The code is as it was for previous/%d, so that is this run again. The other is in %s.", number, aside)


def _settle_earlier_attempt(run: RunFolder, resume: str, in_sweep: bool) -> None:
    requeued = was_requeued()
    if not run.record.attempts:
        return
    # A job can be requeued before it has begun, and then has yet to start afresh.
    if resume == "never" and not (requeued and run.record.attempts[-1].submission == submission()):
        log.info("Starting afresh.")
        run.begin_anew()
        return
    changed = edited_code(run.record, run.spec)
    if not changed or not (run.finished or run.has_checkpoints):
        return
    if resume == "always" or requeued or (in_sweep and run.finished):
        outcome = "Keeping its result" if run.finished else "Going on with the new code"
        log.warning("Code has changed since this run was last started: %s. %s.", changed, outcome)
        run.code_changed = True
    elif run.finished:
        log.warning(
            "Code has changed since this run finished: %s. Training again; the old run stays until the first step.",
            changed,
        )
        run.begin_anew()
    else:
        raise ConfigError(
            f"Code has changed since the unfinished run in {run.path} was last started: {changed}.\n"
            "Add ckpt.resume=never to start afresh (the old attempt is kept), "
            "or ckpt.resume=always to go on with the new code."
        )


def _take_lock(path: Path, spec: RunSpec, resume: str) -> RunLock | None:
    """Lock the folder. A finished run on a disk that cannot be written is shown without a lock."""
    try:
        refuse_other_run(path, spec)
        return RunLock(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            record = read_record(path)
            if record and record.status == "finished" and resume != "never" and not edited_code(record, spec):
                return None
        raise ConfigError(
            f"Cannot use {path} as the run folder: {error.strerror}. Mend that, or choose another with hydra.run.dir."
        ) from error


@contextlib.contextmanager
def open_run(path: Path, spec: RunSpec, resume: str, in_sweep: bool = False) -> Iterator[RunFolder]:
    """Hold the folder. If it was made here and nothing gets recorded in it, it is removed again."""
    made = list(filter(lambda folder: not os.access(folder, os.F_OK), [path, *path.parents]))
    if (lock := _take_lock(path, spec, resume)) is None:
        yield RunFolder(path, spec, None)
        return
    try:
        finish_moving(path)
        refuse_other_run(path, spec)
        if resume not in ("never", "always") and not was_requeued():
            _restore_if_code_is_back(path, spec)
        run = RunFolder(path, spec, lock.status)
        _settle_earlier_attempt(run, resume, in_sweep)
        run.records_refusals = in_sweep and not run.record.attempts
        yield run
    finally:
        lock.close()
        with contextlib.suppress(OSError):  # not empty
            for folder in made:
                folder.rmdir()


def record_death(path: Path, failure: Failure) -> None:
    """Record the end of a run whose holder could not. If another process has taken it up, nothing changes."""
    for _ in range(10):  # a dying process may let go of its lock last
        with contextlib.suppress(ConfigError, OSError):
            if status_of(path) == "running":
                with contextlib.closing(RunLock(path)):
                    _mark_ended(path, failure)
            return
        time.sleep(0.02)


def _mark_ended(path: Path, failure: Failure) -> None:
    if status_of(path) != "running":
        return
    if failure.is_interruption:
        end_record(path, "interrupted", None)
    else:
        end_record(path, "failed", failure.summary)
