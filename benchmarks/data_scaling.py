"""A run on ten times the samples, beside itself. Start-up and memory leave out the imports, which would hide growth."""

import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

import expt
from benchmarks.engine_cost import Clock
from benchmarks.project.mine import Net, Vectors
from benchmarks.side_by_side import Row, resident_bytes, take_turns

STEPS, POINTS, CLASSES = 60, 256, 10
# What each run gives, in this order, with its unit.
FIGURES = [("Step time", "s"), ("Start-up", "s"), ("Peak memory", "MB")]


def in_memory(size, folder):
    return lambda: (Net(), expt.Splits(Vectors(size), Vectors(64)))


def cloud_folder(size, folder):
    generator = np.random.default_rng(0)
    for number in range(size):
        path = folder / "clouds" / f"class{number % CLASSES}" / f"{number}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, generator.normal(size=(POINTS, 3)).astype(np.float32))
    return lambda: (
        expt.models.PointNet(CLASSES, 3, [16], [32], []),
        expt.data.CloudFolder(str(folder / "clouds"), num_points=POINTS),
    )


def run(build, folder):
    """The time of a step, and that from making the data set to the end of the first step."""
    clock, start = Clock(), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=folder) as out, contextlib.redirect_stdout(io.StringIO()):
        settings = {"max_steps": STEPS, "batch_size": 8, "dist": expt.Dist(device="cpu")}
        settings |= {"eval_batches": 1, "final_eval_batches": 1}
        expt.Engine(*build(), folder=out, callbacks={"clock": clock}, **settings).fit()
    return statistics.median(b - a for a, b in pairwise(clock.times)), clock.times[0] - start


def contender(kind, size, scratch):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    os.environ["EXPT_CACHE"] = str(folder / "cache")
    run(kind(100, folder / "small"), folder)  # imports all that a run needs
    build, imported = kind(size, folder), resident_bytes("VmRSS")

    def figures():
        while True:
            yield from run(build, folder)
            yield (resident_bytes("VmHWM") - imported) / 1e6

    return functools.partial(next, figures())


def rows() -> Iterator[Row]:
    for kind, size, what in [(in_memory, 100_000, "samples in memory"), (cloud_folder, 2000, "files in a folder")]:
        with tempfile.TemporaryDirectory() as scratch:
            contenders = {count: functools.partial(contender, kind, count, scratch) for count in (10 * size, size)}
            many, few = take_turns(contenders, rounds=5 * len(FIGURES), warm_up=len(FIGURES)).values()
        for place, (figure, unit) in enumerate(FIGURES):
            sides = (each.seconds[place :: len(FIGURES)] for each in (many, few))
            yield Row(f"{figure} with {10 * size:,} {what}", f"itself with {size:,}", *sides, unit=unit)
