"""Farthest-point sampling beside fpsample, and ball query and kNN beside SciPy's cKDTree, building included.

The clouds are sampled from ModelNet10's meshes and searched one at a time. A quarter of the points are sampled, and
those are the centres and queries. The radius shrinks with the spacing, from 0.15 at 1,024 points. In a first, untimed
round the other library tries all the settings below, and it then runs with its fastest for that work and size.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.side_by_side import Row, take_turns
from expt.datasets.cache import data_root
from expt.datasets.sample_readers import CloudReader

SIZES = (1024, 4096, 16_384, 100_000)
MESHES = ("chair", "desk", "toilet")
SAMPLING, BALLS, KNN = "Farthest-point sampling", "Ball query", "kNN"
# Leaf size, compact nodes, balanced tree. The first is SciPy's default.
BUILDS = [(16, True, True), (32, True, False), (16, False, False), (32, False, False), (64, False, False)]
ROUNDS = 5


@dataclass(frozen=True)
class Case:
    work: str
    clouds: list[np.ndarray]
    centres: list[np.ndarray]
    radius: float
    count: int


def our_ways(case: Case, points: np.ndarray, centres: np.ndarray) -> list[Callable]:
    import torch

    from expt import ops

    cloud, queries = torch.from_numpy(points)[None], torch.from_numpy(centres)[None]
    ways = {
        SAMPLING: lambda: ops.farthest_point_sample(cloud, len(centres)),
        BALLS: lambda: ops.ball_query(cloud, queries, case.radius, case.count),
        KNN: lambda: ops.knn(cloud, queries, case.count),
    }
    return [ways[case.work]]


def their_ways(case: Case, points: np.ndarray, centres: np.ndarray) -> list[Callable]:
    import fpsample
    from scipy.spatial import cKDTree

    if case.work == SAMPLING:
        # The NPDU methods are not exact. Low trees and no tree take seconds on a large cloud.
        heights = [h for h in range(1, 15) if 4 <= len(points) >> h <= 2048]
        methods = [functools.partial(fpsample.bucket_fps_kdline_sampling, h=h) for h in heights]
        methods.append(fpsample.bucket_fps_kdtree_sampling)
        if len(points) <= 20_000:
            methods.append(fpsample.fps_sampling)
        return [functools.partial(method, points, len(centres), start_idx=0) for method in methods]

    points, centres = points.astype(np.float64), centres.astype(np.float64)
    searches = [lambda tree, workers: tree.query(centres, case.count, workers=workers)]
    if case.work == BALLS:
        searches = [
            lambda tree, workers: tree.query(centres, case.count, distance_upper_bound=case.radius, workers=workers),
            lambda tree, workers: tree.query_ball_point(centres, case.radius, workers=workers, return_sorted=False),
        ]

    def build_and_search(search: Callable, build: tuple[int, bool, bool], workers: int) -> object:
        leaf, compact, balanced = build
        return search(cKDTree(points, leaf, compact_nodes=compact, balanced_tree=balanced), workers)

    settings = itertools.product(searches, BUILDS, (1, -1))
    return [functools.partial(build_and_search, *each) for each in settings]


def seconds_of(call: Callable) -> float:
    """The median of as many calls as fit into 20 ms."""
    times: list[float] = []
    while sum(times) < 0.02:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def contender(ways_of: Callable, cases: list[Case]) -> Callable[[int], float]:
    @functools.cache
    def fastest(number: int) -> list[Callable]:
        case = cases[number]
        ways = [ways_of(case, *cloud) for cloud in zip(case.clouds, case.centres, strict=True)]
        finalists = sorted(range(len(ways[0])), key=lambda way: seconds_of(ways[0][way]))[:3]
        best = min(finalists, key=lambda way: sum(seconds_of(each[way]) for each in ways))
        return [each[best] for each in ways]

    return lambda turn: statistics.mean(map(seconds_of, fastest(turn % len(cases))))


def real_clouds(size: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    import torch

    from expt import ops

    files = [min((data_root(None) / "ModelNet10" / name / "train").glob("*.off")) for name in MESHES]
    clouds = [CloudReader(size).read(file).sample["pos"] for file in files]
    return clouds, [pos[ops.farthest_point_sample(torch.from_numpy(pos)[None], size // 4)[0]] for pos in clouds]


def rows() -> Iterator[Row]:
    clouds = {size: real_clouds(size) for size in SIZES}
    cases = [
        Case(work, *clouds[size], 0.15 * (1024 / size) ** 0.5, 16 if work == KNN else 32)
        for work, size in itertools.product((SAMPLING, BALLS, KNN), SIZES)
    ]
    contenders = {ways.__name__: functools.partial(contender, ways, cases) for ways in (our_ways, their_ways)}
    ours, theirs = take_turns(contenders, ROUNDS * len(cases), warm_up=len(cases)).values()
    for number, case in enumerate(cases):
        neighbours = "" if case.work == SAMPLING else f", {case.count} neighbours"
        yield Row(
            f"{case.work}, {len(case.clouds[0]):,} points{neighbours}",
            "fpsample's fastest exact method" if case.work == SAMPLING else "SciPy's cKDTree, fastest settings",
            *(side.seconds[number :: len(cases)] for side in (ours, theirs)),
            as_speed_up=True,
        )
