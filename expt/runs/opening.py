"""Taking hold of a run folder, and deciding what becomes of an earlier attempt in it."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import write_atomically
from expt._base.yaml_limits import check_yaml
from expt.errors import ConfigError, Failure
from expt.runs.attempt import submission, was_requeued
from expt.runs.folder import RunFolder
from expt.runs.identity import RunSpec, changed_settings, environment_settings, settings_in_id
from expt.runs.lock import RunLock
from expt.runs.previous import CONTENTS, finish_moving, set_aside, with_same_code
from expt.runs.records import CONFIG_FILE, RESULT_FILE, read_result, to_json
from expt.runs.sources import edited_code

log = logging.getLogger(__name__)


def _stored_differences(path: Path, record: dict[str, Any], spec: RunSpec) -> str:
    try:
        check_yaml(content := (path / CONFIG_FILE).read_bytes(), CONFIG_FILE)
        stored = yaml.safe_load(content)
    except (OSError, ConfigError, yaml.YAMLError):
        return ""
    if not isinstance(stored, dict):
        return ""
    settings = settings_in_id(stored) | record.get("weights", {}) | environment_settings(record.get("environment", {}))
    changes = changed_settings(settings, spec.settings)
    return "".join(f"\n  {key}: {change}" for key, change in list(changes.items())[:10])


def refuse_other_run(path: Path, spec: RunSpec) -> None:
    result = read_result(path)
    if result is not None and result["id"] != spec.id:
        raise ConfigError(
            f"{path} holds a different run ({result['id']}; this one is {spec.id}). Choose another folder."
            + _stored_differences(path, result, spec)
        )
    foreign = [name for name in CONTENTS if name != "logs" and (path / name).exists()]
    if result is None and foreign and read_result(path) is None:  # again: another process may have just begun
        raise ConfigError(f"{path} holds {foreign[0]} but no record of this run. Choose another folder.")


def _restore_if_code_is_back(path: Path, spec: RunSpec) -> None:
    if (record := read_result(path)) and edited_code(record, spec) and (number := with_same_code(path, spec)):
        aside = set_aside(path, restoring=number).relative_to(path)
        log.info("The code is as it was for previous/%d, so that is this run again. The other is in %s.", number, aside)


def _settle_earlier_attempt(run: RunFolder, resume: str, in_sweep: bool) -> None:
    requeued = was_requeued()
    if not run.attempts:
        return
    # A job can be requeued before it has begun, and then has yet to start afresh.
    if resume == "never" and not (requeued and run.attempts[-1].get("submission") == submission()):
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
    """A finished run can be shown without one, from a disk that cannot be written."""
    try:
        refuse_other_run(path, spec)
        return RunLock(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            record = read_result(path)
            if record and record["status"] == "finished" and resume != "never" and not edited_code(record, spec):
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
        run.records_refusals = in_sweep and not run.attempts
        yield run
    finally:
        lock.close()
        with contextlib.suppress(OSError):  # not empty
            for folder in made:
                folder.rmdir()


def record_death(path: Path, failure: Failure) -> None:
    """For a run whose holder could not record its own end. If another process has taken it up, nothing changes."""
    for _ in range(10):  # a dying process may let go of its lock last
        with contextlib.suppress(ConfigError, OSError):
            if (read_result(path) or {}).get("status") == "running":
                with contextlib.closing(RunLock(path)):
                    _mark_ended(path, failure)
            return
        time.sleep(0.02)


def _mark_ended(path: Path, failure: Failure) -> None:
    if (record := read_result(path)) and record["status"] == "running":
        end = {"status": "interrupted"} if failure.is_interruption else {"status": "failed", "error": failure.summary}
        write_atomically(path / RESULT_FILE, to_json(record | end, indent=2))


def shorter_run(run: RunFolder, total_steps: int) -> Path | None:
    """The furthest last.pt, before `total_steps`, of the runs beside this one that differ only in length."""
    found, wanted = [], run.spec.id_without_length
    for folder in run.path.parent.iterdir():
        last = folder / "checkpoints" / "last.pt"
        with contextlib.suppress(ConfigError, OSError):  # another run's trouble is not this one's
            result = read_result(folder) if last.exists() and not folder.is_symlink() else None
            if result and result.get("id_without_length") == wanted and result["step"] < total_steps:
                found.append((result["step"], last))
    return max(found)[1] if found else None
