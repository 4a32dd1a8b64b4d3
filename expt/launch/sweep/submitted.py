"""A job on its way through the queue. expt may be updated or edited while it waits, so it is checked before it runs."""

import dataclasses
import io
import os
import pickle
import signal
from pathlib import Path
from typing import Any

from expt._base.processes import STOP_SIGNALS
from expt.config.jobs import Job, Report
from expt.dist.environment import rank
from expt.errors import ConfigError, Failure
from expt.launch.supervisor import execute
from expt.upgrades import FORMAT

_START_AGAIN = 144  # to submitit's local executor
_LOCAL_RESTARTS = 3  # submitit's default
_OTHER_VERSION = (
    "This job was queued by another version of expt, so it has not started. Nothing is lost: submit it again with the "
    "same command, and the run goes on from its last checkpoint if it has one."
)


class _JobReader(pickle.Unpickler):
    """Reads a pickled job, and notes its layout: the format of runs, and the fields of each class in it."""

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.layout: dict[str, Any] = {"format": FORMAT}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if dataclasses.is_dataclass(found):
            self.layout[name] = sorted(field.name for field in dataclasses.fields(found))
        return found


def pack(job: Job) -> dict[str, Any]:
    """Put a job into plain data, which submitit can unpickle under any version of expt."""
    assert job.report is not None
    reader = _JobReader(pickled := pickle.dumps(job))
    reader.load()
    return {"job": pickled, "layout": reader.layout, "report": str(job.report.path)}


def _unpack(packed: object) -> Job | None:
    """Return the job, or None if this version of expt lays a job out differently."""
    if not isinstance(packed, dict):
        return None
    reader = _JobReader(packed["job"])
    try:
        job: Job = reader.load()
    except (ImportError, AttributeError):  # one of its classes has moved
        return None
    return job if reader.layout == packed["layout"] else None


def _refuse(packed: object) -> SystemExit:
    failure = Failure.of(ConfigError(_OTHER_VERSION))
    if rank() == 0:
        failure.show()
        if isinstance(packed, dict):  # for the command that waits
            Report(Path(packed["report"])).note(failure=dataclasses.asdict(failure))
    return SystemExit(failure.status)


def run_submitted(packed: object) -> None:
    """Run one task of a job. This is the one name of expt that submitit's pickle holds."""
    # Held back while torch is imported. submitit's own handler would requeue without saving.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    if (job := _unpack(packed)) is None:
        raise _refuse(packed)
    if os.environ.get("SUBMITIT_EXECUTOR") != "local" or job.report is None:
        execute(job)
        return
    restarts = job.report.read().get("requeues", 0)
    os.environ["EXPT_RESTART_COUNT"] = str(restarts)
    try:
        execute(job)
    except SystemExit as end:
        if end.code != 128 + signal.SIGUSR2 or restarts >= _LOCAL_RESTARTS or rank():
            raise
        job.report.note(requeues=restarts + 1)
        raise SystemExit(_START_AGAIN) from None
