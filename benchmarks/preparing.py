"""Preparing ModelNet10 from its OFF files, beside trimesh's load and sample, with equally many processes.

expt builds its whole cache, from listing the files to flushing the arrays. trimesh loads without its clean-up of
meshes, samples, and scales to the unit sphere, and the clouds are saved as one array.
"""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.side_by_side import Row, take_turns
from expt._base.processes import usable_cores
from expt.datasets.cache import data_root

POINTS = 1024
ROUNDS = 3


def ours(root: Path) -> Callable[[str], object]:
    import logging

    from expt.data import ModelNet

    logging.disable(logging.WARNING)  # about a partial copy

    def prepare(folder: str) -> None:
        os.environ["EXPT_CACHE"] = folder
        ModelNet(10, str(root), POINTS, packaging="folders", download=False)

    return prepare


def cloud_of(file: Path) -> np.ndarray:
    import trimesh

    points = trimesh.load_mesh(file, process=False).sample(POINTS)
    points -= points.mean(axis=0)
    return (points / np.linalg.norm(points, axis=1).max()).astype(np.float32)


def theirs(root: Path) -> Callable[[str], object]:
    cloud_of(next(root.glob("ModelNet10/*/*/*.off")))  # imports, which the forked processes inherit

    def prepare(folder: str) -> None:
        with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
            clouds = pool.map(cloud_of, sorted(root.glob("ModelNet10/*/*/*.off")), chunksize=16)
        np.save(Path(folder) / "points.npy", np.stack(clouds))

    return prepare


def contender(side: Callable, root: Path) -> Callable[[int], None]:
    prepare = side(root)

    def work(_: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            prepare(folder)

    return work


def rows() -> Iterator[Row]:
    root = data_root(None)
    files = len(list(root.glob("ModelNet10/*/*/*.off")))
    found = take_turns({side.__name__: functools.partial(contender, side, root) for side in (ours, theirs)}, ROUNDS)
    yield Row(
        f"Preparing ModelNet10 from {files:,} OFF files, {usable_cores()} processes",
        "trimesh's load and sample, as many processes",
        *(side.seconds for side in found.values()),
        as_speed_up=True,
    )
