"""How long a job on two ranks outlives a SIGKILL of one of them."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = (
    sys.executable,
    "-m",
    "expt.run",
    "dist.nproc=2",
    "engine.workers=1",
    "engine.epochs=1000",
    "hydra.run.dir=run",
)


def delay(rank):
    with tempfile.TemporaryDirectory() as folder:
        job = psutil.Popen(COMMAND, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        metrics = Path(folder, "run", "metrics.jsonl")
        while job.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        start = time.perf_counter()
        sorted(job.children(), key=lambda child: child.pid)[rank].kill()
        if job.wait() != 1:
            raise RuntimeError(f"The job exited with {job.returncode}, not 1.")
        return time.perf_counter() - start


def main():
    print("| From SIGKILL to the command's exit | Median (range), s |\n|---|---|")
    for rank in (0, 1):
        times = [delay(rank) for _ in range(3)]
        print(f"| rank {rank} | {statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f}) |")


if __name__ == "__main__":
    main()
