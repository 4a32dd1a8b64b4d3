"""A sweep's jobs, and a single run's stages, on this machine."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from expt.config.jobs import Job
from expt.errors import Failure, TrainingError
from expt.launch.supervisor import POLL_SECONDS, JobProcesses, Slot, relaying_signals, run_apart
from expt.launch.sweep.plan import Entry, JobRequest, plan
from expt.launch.sweep.status import SweepStatus, record_failure, say


def divide_machine(cores: Sequence[int], gpus: Sequence[str], slots: int, ranks: int) -> list[Slot]:
    """Deal out equal shares, so that a job's thread count does not depend on its slot. Too few are shared in turn."""
    width = max(1, len(cores) // slots)
    return [
        Slot(
            [cores[(slot * width + i) % len(cores)] for i in range(width)],
            [gpus[(slot * ranks + i) % len(gpus)] for i in range(min(ranks, len(gpus)))] or None,
        )
        for slot in range(slots)
    ]


def _slots(entries: Sequence[Entry], parallel: int) -> list[Slot]:
    if parallel == 1:
        return [Slot()]
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else range(os.cpu_count() or 1)
    count = max(entry.gpus for entry in entries)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    ranks = max(entry.job.nproc for entry in entries)
    if 0 < count < parallel * ranks:
        say(f"Warning: {parallel} jobs at once want {parallel * ranks} GPUs, so they share the {count} here.", True)
    return divide_machine(cores, visible.split(",")[:count], parallel, ranks)


def run_here(entries: Sequence[Entry], status: SweepStatus, log_folder: Path) -> None:
    waiting, free = deque(entries), deque(_slots(entries, status.settings.parallel))
    running: dict[JobProcesses, tuple[Entry, Slot, Path | None]] = {}
    with relaying_signals(lambda: list(running)) as relay:
        while running or (waiting and not status.is_stopping):
            status.signal = relay()
            while waiting and free and not status.is_stopping:
                entry, slot = waiting.popleft(), free.popleft()
                output = None if slot.cores is None else log_folder / f"{entry.file_name}.log"
                status.started(entry, output)
                running[JobProcesses(entry.job, Slot(slot.cores, slot.gpus, output))] = entry, slot, output
            time.sleep(POLL_SECONDS)
            for ranks in [ranks for ranks in running if ranks.has_ended()]:
                entry, slot, output = running.pop(ranks)
                free.append(slot)
                status.signal = relay()
                status.ended(entry, ranks.outcome(), is_shown=output is None)
                if status.is_stopping and not status.signal:
                    for others in running:
                        others.send(signal.SIGTERM)


def train_stages(job: Job) -> None:
    """Train the stages that a single run needs, each in a process of its own, once all their configs are checked."""
    [entry] = plan([JobRequest(job, "", {})], runs_here=True)
    for stage in entry.stages_to_train():
        say(f"== {stage.name}")
        if failure := run_apart(stage.job):
            if failure.is_interruption:
                raise SystemExit(failure.status)
            cause = Failure.saying(f"The run that it starts from, {stage.name}, has failed: {failure.summary}")
            record_failure(entry, cause)
            raise TrainingError(f"This run cannot start. {cause.summary}")
        say("\n== the run that starts from it")
