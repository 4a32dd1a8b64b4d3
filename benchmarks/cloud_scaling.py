"""How time and memory grow from 10,000 to 100,000 points, for the kernels and for a segmentation step.

python -m benchmarks.cloud_scaling

Time is the processor time of one thread, so other work on the machine hardly moves it. Memory is the growth of the
peak resident size. Each figure comes from a process of its own. It needs Linux.
"""

import ctypes
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.side_by_side import resident_bytes
from expt.data import pack_clouds
from expt.engine.backend import keep_freed_memory
from expt.models import PointNeXtSegmenter
from expt.ops import packed
from expt.tasks import Segmentation
from expt.transforms import VoxelSubsample

SIZES = (10_000, 30_000, 100_000)
REPEATS = 5
SPACING = 0.04
WORKS = (
    "farthest-point sampling",
    "ball query",
    "ball query, denser clouds",
    "kNN",
    "interpolation",
    "voxel sampling, mapped back",
    "segmenter, inference",
    "segmenter, training step",
)


def room(size: int, side: float, random: np.random.RandomState) -> np.ndarray:
    """Points on the six faces of a cube."""
    points = random.rand(size, 3)
    points[np.arange(size), random.randint(3, size=size)] = random.randint(2, size=size)
    return (points * side).astype(np.float32)


def prepare(work: str, size: int) -> Callable[[], object]:
    """The call for `work`, on two rooms of `size` points and of half as many. Their area grows with the points."""
    random, area = np.random.RandomState(0), SPACING**2 * (SIZES[0] if "denser" in work else size)
    rooms = [room(size // share, (area / share / 6) ** 0.5, random) for share in (1, 2)]
    batch = pack_clouds([{"pos": pos, "y": random.randint(13, size=len(pos))} for pos in rooms])
    pos, offsets = batch["pos"], batch["offsets"]
    ends = torch.tensor([len(each) // 4 for each in rooms]).cumsum(0)
    centres = pos[packed.farthest_point_sample(pos, offsets, ends)]
    values, model = torch.randn(len(centres), 64), PointNeXtSegmenter(13).train("training" in work)
    calls = [
        lambda: packed.farthest_point_sample(pos, offsets, ends),
        *[lambda: packed.ball_query(pos, offsets, centres, ends, 0.1, 32)] * 2,
        lambda: packed.knn(pos, offsets, pos, offsets, 16),
        lambda: packed.interpolate(values, centres, ends, pos, offsets),
        lambda: [VoxelSubsample(2 * SPACING)({"pos": each, "inverse": np.arange(len(each))}) for each in rooms],
        torch.no_grad()(lambda: model(pos, offsets=offsets)),
        lambda: Segmentation()(model, batch).loss.backward(),
    ]
    return calls[WORKS.index(work)]


def measure(work: str, size: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    prepare(work, SIZES[0] + 2)()  # loads the kernels
    call, times = prepare(work, size), []
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    call()
    megabytes = (resident_bytes("VmHWM") - before) / 1e6
    keep_freed_memory()  # as the engine does
    for _ in range(REPEATS + 1):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return 1000 * statistics.median(times[1:]), megabytes


def release_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["expt.models", "expt.ops.cpu.search", "expt.ops.cpu.mlp.pooled"])
    print(f"| Work | {' | '.join(f'{size:,}' for size in SIZES)} | Growth of time, memory |")
    print("|---" * (len(SIZES) + 2) + "|")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for work in WORKS:
            figures = list(pool.map(measure, [work] * len(SIZES), SIZES))
            cells = [f"{milliseconds:,.1f} ms, {megabytes:,.1f} MB" for milliseconds, megabytes in figures]
            growth = [f"{last / first:.1f}x" for first, last in zip(figures[0], figures[-1], strict=True)]
            print(f"| {work} | {' | '.join(cells)} | {', '.join(growth)} |", flush=True)


if __name__ == "__main__":
    main()
