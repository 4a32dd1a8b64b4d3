"""SIGKILL `python -m expt.run` at random moments, run it again, and compare the end with an unbroken run's."""

import argparse
import collections
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.run_comparison import differences

# Dropout, BatchNorm and augmentation come with the default model and data.
OVERRIDES = """
    data.train_size=100 data.val_size=96 data.test_size=192 data.num_points=64 engine.epochs=8 engine.batch_size=16
    engine.micro_batch=6 engine.ema=0.9 engine.clip_norm=1 sched=plateau sched.patience=1 sched.factor=0.5
    callbacks=early_stopping optim.lr=0.02 ckpt.every_steps=3 ckpt.milestone_epochs=3 log.every_steps=2
""".split()  # noqa: SIM905


def attempt(folder, workers, kill_after=None, whole_group=False):
    """Starts the run, and returns how long it ran once it held the folder, or None if it was killed."""
    command = [
        sys.executable,
        "-m",
        "expt.run",
        *OVERRIDES,
        f"engine.workers={workers}",
        f"hydra.run.dir={folder.name}",
    ]
    lock, environment = folder / ".lock", os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, cwd=folder.parent, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        # The clock starts after the imports, during which a kill could harm nothing.
        while process.poll() is None and f"process {process.pid} " not in read_or_empty(lock):
            time.sleep(0.005)
        start = time.monotonic()
        while process.poll() is None and lock.exists():
            if kill_after is not None and time.monotonic() - start >= kill_after:
                (os.killpg if whole_group else os.kill)(process.pid, signal.SIGKILL)
                process.wait()
                return None
            time.sleep(0.001)
        took = time.monotonic() - start
        if process.wait():
            output.seek(0)
            raise RuntimeError(f"{folder.name} exited with {process.returncode}:\n{output.read()[-3000:]}")
        return took


def read_or_empty(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def phase(folder, last_step):
    """Where a kill landed, as far as the folder shows."""
    result = json.loads(read_or_empty(folder / "result.json") or "{}")
    if any(folder.glob("checkpoints/.*.partial")):
        return "in the middle of a save"
    if not any(folder.glob("checkpoints/*.pt")):
        return "before the first checkpoint"
    return "in or after the final test" if result["step"] == last_step else "in start-up, a step or a validation"


def survive(folder, seed, kills, duration, last_step):
    """Kill one run up to `kills` times, then let it finish. Returns where the kills landed."""
    rng, landed = random.Random(seed), []
    while len(landed) < kills:
        done = json.loads(read_or_empty(folder / "result.json") or "{}").get("step", 0)
        delay = rng.uniform(0, duration * (1.15 - done / last_step))
        if attempt(folder, rng.choice([0, 1, 2, 2]), delay, whole_group=rng.random() < 0.5) is not None:
            return landed
        landed.append(phase(folder, last_step))
    attempt(folder, 2)
    return landed


def trial(root, kills, seed, parallel=1):
    """Kills runs, and returns where the kills landed and what differs from the unbroken run in each."""
    unbroken = root / "unbroken"
    attempt(root / "warm-up", 0)  # compiles the kernels, which would stretch the measured duration
    duration = attempt(unbroken, 2)
    last_step = json.loads((unbroken / "result.json").read_text())["step"]
    landed, outcomes = [], {}

    def one_run(number, most):
        folder = root / f"killed-{number}"
        landed.extend(survive(folder, f"{seed}-{number}", most, duration, last_step))
        outcomes[folder.name] = differences(unbroken, folder)

    with ThreadPoolExecutor(parallel) as pool:
        while left := kills - len(landed):
            shares = [share for i in range(parallel) if (share := min(6, (left + i) // parallel))]
            list(pool.map(one_run, range(len(outcomes), len(outcomes) + len(shares)), shares))
    return landed, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=2)
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="kill-resume-", dir="outputs")).resolve()
    landed, outcomes = trial(root, options.kills, options.seed, options.parallel)
    wrong = {name: found for name, found in outcomes.items() if found}
    print(f"{len(landed)} kills in {len(outcomes)} runs; {len(outcomes) - len(wrong)} ended bit-identical. See {root}")
    for where, count in collections.Counter(landed).most_common():
        print(f"  {count:4d} {where}")
    for name, found in wrong.items():
        print(f"{name} differs in {', '.join(found)}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
