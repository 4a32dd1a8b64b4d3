"""What a process for each job costs a sweep, and how long `expt compare` takes for 1,000 runs."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

TINY = "experiment=smoke data.train_size=96 data.val_size=64 data.test_size=64 data.num_points=64".split()  # noqa: SIM905
JOBS, RUNS, ROUNDS = 8, 1000, 3
# The same jobs through Hydra's own launcher, which runs them all in one process.
SHARED_PROCESS = "import contextlib, expt.run; expt.run.sweeping = contextlib.nullcontext; expt.run.main()"


def seconds(folder, *arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def spread(times):
    return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def isolation(folder):
    contenders = {"a process for each job": ["-m", "expt.run"], "all jobs in one process": ["-c", SHARED_PROCESS]}
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, entry in contenders.items():
            shutil.rmtree(folder / "outputs", ignore_errors=True)
            times[name].append(seconds(folder, *entry, "-m", *TINY, f"seed=range({JOBS})"))
    print(f"| A sweep of {JOBS} tiny jobs | Median (range), s |\n|---|---|")
    for name, each in times.items():
        print(f"| {name} | {spread(each)} |")
    print(f"| the difference for one job | {spread([(a - b) / JOBS for a, b in zip(*times.values(), strict=True)])} |")


def comparison(folder):
    """Times `expt compare` on copies of a real run's records, with 200 rates and 5 seeds written in."""
    source = (folder / "outputs" / "latest").resolve()
    config, record = (
        yaml.safe_load((source / "config.yaml").read_text()),
        json.loads((source / "result.json").read_text()),
    )
    for number in range(RUNS):
        run = folder / "many" / f"run-{number}"
        run.mkdir(parents=True)
        config["seed"] = record["seed"] = number % 5
        config["optim"]["lr"] = (1 + number // 5) / 1e4
        (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (run / "result.json").write_text(json.dumps(record, indent=2))
    print(f"\n| expt compare, {RUNS:,} runs | Median (range), s |\n|---|---|")
    for options in ([], ["--each"], ["--format", "json"]):
        times = [seconds(folder, "-m", "expt", "compare", "many", *options) for _ in range(5)]
        print(f"| {' '.join(options) or 'table'} | {spread(times)} |")


def main():
    with tempfile.TemporaryDirectory() as name:
        isolation(Path(name))
        comparison(Path(name))


if __name__ == "__main__":
    main()
