"""What submitit calls in each task of a job. Queued jobs name this function, so it must stay importable from here."""

import os
import signal

from expt._base.processes import STOP_SIGNALS
from expt.config.jobs import Job
from expt.dist.environment import rank
from expt.launch.supervisor import execute

_START_AGAIN = 144  # to submitit's local executor
_LOCAL_RESTARTS = 3  # submitit's default


def run_submitted(job: Job) -> None:
    # Held back while torch is imported. submitit's own handler would requeue without saving.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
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
