"""From the command to the end of the first step, beside a bare PyTorch script. The first round fills the caches."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.side_by_side import Row, take_turns

PROJECT = Path(__file__).parent / "project"
EXPT = ["-m", "expt.run", "dist.device=cpu", "+callbacks.exit._target_=first_step.Exit"]
WORKS = {
    "a user's own MLP and data set": ([*EXPT, "model=mine", "data=mine"], ["bare_mlp.py"]),
    "the default run, on point clouds": (EXPT, ["bare_clouds.py"]),
}


def contender(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def one_round(number):
        with tempfile.TemporaryDirectory() as scratch:
            folder, start = shutil.copytree(PROJECT, Path(scratch, "project")), time.time()
            output = subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment)
            return float(output.split()[-1]) - start

    return one_round


def rows() -> Iterator[Row]:
    for work, (ours, theirs) in WORKS.items():
        contenders = {"expt": functools.partial(contender, ours), "bare": functools.partial(contender, theirs)}
        found = take_turns(contenders, rounds=4)
        seconds = found["expt"].seconds, found["bare"].seconds
        yield Row(f"Command to first step: {work}", "a bare PyTorch script", *seconds)
