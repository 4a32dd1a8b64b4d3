"""Shows a finished run without importing torch or the user's code, if this very command made it from these inputs.

In any other case, and on any doubt, the job takes the usual way and finds out there.
"""

import contextlib
import os
from dataclasses import replace

from expt.config.jobs import Job
from expt.dist.environment import world_size
from expt.errors import ExptError
from expt.log.messages import messages_to_console
from expt.log.results import show_earlier_result
from expt.runs.changes import changed_inputs, unchecked_inputs
from expt.runs.folder import point_latest_at, result_of
from expt.runs.identity import RunSpec, named_paths
from expt.runs.lock import is_held
from expt.runs.records import RESULT_FILE, RunRecord, read_record
from expt.runs.sources import current_hashes


def _record_of(job: Job) -> RunRecord | None:
    """The record of the run that this command has last started."""
    if job.request is None:
        return None
    placement, name = job.placement, job.config.get("name")
    stem = placement.folder(name, "x")
    folders = [stem] if placement.exact else stem.parent.glob(f"{stem.name[:-1]}*")
    for folder in folders:
        with contextlib.suppress(OSError):  # it is no run's folder
            record = read_record(folder) if job.request.encode() in (folder / RESULT_FILE).read_bytes() else None
            if record and record.request == job.request and folder == placement.folder(name, record.id):
                return record
    return None


def _stored_run(job: Job) -> tuple[RunRecord, RunSpec] | None:
    """The job's stored run, and what it would be made from today."""
    if (record := _record_of(job)) is None:
        return None
    spec = RunSpec({}, project=job.placement.working_folder, places=named_paths(job.config, record.outside_id))
    if job.stage is not None:
        stage = _stored_run(job.stage)
        if stage is None or record.weights.get("ckpt.init.path") != f"run:{stage[0].id}":
            return None
        spec = replace(spec, stage=(stage[0].folder, stage[1]))
    return record, replace(spec, sources=current_hashes(record.sources, spec))


def _finished_record(job: Job) -> RunRecord | None:
    if world_size() > 1 or (stored := _stored_run(job)) is None:
        return None
    record, spec = stored
    asks_for_work = job.config["ckpt"].get("resume") == "never" or job.config["log"].get("profile_steps")
    if asks_for_work or record.status != "finished" or is_held(record.folder):
        return None
    return None if changed_inputs(record, spec) or any(unchecked_inputs(record, spec)) else record


def show_if_finished(job: Job) -> bool:
    """Show the result of the job's run and return True, if that is all there is to do."""
    try:
        record = _finished_record(job)
    except (ExptError, OSError):  # which opening the folder will name
        return False
    if record is None:
        return False
    with messages_to_console(job.config["log"].get("level", "info")):
        if job.placement.exact is None and os.access(record.folder.parent, os.W_OK):
            point_latest_at(record.folder)
        show_earlier_result(result_of(record))
    return True
