"""Sparse convolutions and their networks on real voxels, in float32. It needs lidarhd under $EXPT_DATA.

The baselines are gather-matmul-scatter in plain PyTorch and, if it can be imported, spconv's CPU wheel. All have
expt's allocator settings, and their results are checked against expt's.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import time
from pathlib import Path

import laspy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import sparse_baselines
from benchmarks.side_by_side import Row, print_table, resident_bytes, take_turns
from expt import ops
from expt.engine.backend import keep_freed_memory
from expt.models import PointTransformerV3, SpUNet
from expt.nn import SubmanifoldConv3d, Voxels, voxelise

TILE, VOXEL = "lidarhd/train/water_689400.laz", 0.25
BASELINES = {"plain PyTorch": sparse_baselines.use_plain_pytorch, "spconv": sparse_baselines.use_spconv}
NETWORKS = {
    "convolution": lambda: SubmanifoldConv3d(64, 64, 3, bias=False),
    "SpUNet-34": lambda: SpUNet(20, 6).backbone,
    "PTv3": lambda: PointTransformerV3(20, 6).backbone,
}
# The name of each row, its network, and what is timed.
WORKS = {
    "forward": ("Submanifold convolution, k 3, 64 channels, with its search", "convolution", "inference"),
    "backward": ("Submanifold convolution, backward", "convolution", "backward"),
    "spunet": ("SpUNet-34, inference", "SpUNet-34", "inference"),
    "spunet_step": ("SpUNet-34, training step", "SpUNet-34", "training"),
    "ptv3": ("PTv3, inference", "PTv3", "inference"),
}
PRODUCT = 1536


def real_voxels(count, copies=1):
    """A strip of a tile, in random order. Copies lie side by side, so they keep the number of neighbours."""
    xyz = laspy.read(Path(os.environ["EXPT_DATA"], TILE), laz_backend=laspy.LazBackend.Lazrs).xyz
    grid = voxelise(torch.from_numpy(xyz), VOXEL)[0].grid[:count]
    grid = torch.cat([grid + torch.tensor([0, 256 * copy, 0]) for copy in range(copies)])
    return grid[torch.randperm(len(grid), generator=torch.Generator().manual_seed(0))]


def prepared(network, grid):
    """The model, its input and its voxels, which a network sorts when it makes them from points."""
    torch.manual_seed(0)
    if network != "convolution":
        grid = Voxels(grid).coarser(1)[0].grid
    return NETWORKS[network](), torch.randn(len(grid), 64 if network == "convolution" else 6), grid


def timed(network, mode, grid, clock):
    """A function that does the work once, and returns its seconds and a result."""
    model, x, grid = prepared(network, grid)
    optimizer, labels = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True), torch.arange(len(x)) % 20
    model.train(mode != "inference")

    def work():
        optimizer.zero_grad()
        start = clock()
        with torch.set_grad_enabled(model.training):
            out = model(x.requires_grad_(mode == "backward"), Voxels(grid))
        if mode == "backward":
            start = clock()
            out, _ = torch.autograd.grad(out, [x, model.weight], x.detach())
        elif mode == "training":
            torch.nn.functional.cross_entropy(out, labels).backward()
            optimizer.step()
        return clock() - start, out.detach()

    return work


def contender(baseline, network, mode, grid, clock):
    keep_freed_memory()
    few = grid[grid[:, 0] < 2]
    expected = timed(network, mode, few, clock)()[1]  # which also loads the kernels
    path = contextlib.nullcontext if baseline is None else ops.reference_kernels
    if baseline is not None:
        BASELINES[baseline]()
        with path():
            assert (timed(network, mode, few, clock)()[1] - expected).norm() < 1e-3 * expected.norm(), baseline
    work = timed(network, mode, grid, clock)

    def seconds(number):
        with path():
            return work()[0]

    return seconds


def peak(clock):
    a, out = torch.ones(PRODUCT, PRODUCT), torch.empty(PRODUCT, PRODUCT)

    def seconds(number):
        start = clock()
        torch.matmul(a, a, out=out)
        return clock() - start

    return seconds


def flops(network, mode, grid):
    """Counts the operations of the matrix products: for a convolution, those of the pairs that exist."""
    model, x, grid = prepared(network, grid)
    with (
        ops.reference_kernels(),
        sdpa_kernel(SDPBackend.MATH),
        torch.no_grad(),
        FlopCounterMode(display=False) as counter,
    ):
        model.eval()(x, Voxels(grid))
    return counter.get_total_flops() * {"inference": 1, "backward": 2, "training": 3}[mode]


def compared(name, count, rounds, clock):
    work, network, mode = WORKS[name]
    grid = real_voxels(count)
    baselines = [each for each in BASELINES if each != "spconv" or importlib.util.find_spec("spconv")]
    contenders = {each: functools.partial(contender, each, network, mode, grid, clock) for each in (None, *baselines)}
    found = take_turns(contenders | {"peak": functools.partial(peak, clock)}, rounds)
    ours = found[None].seconds
    for baseline in baselines:
        yield Row(f"{work}, {len(grid):,} voxels", baseline, ours, found[baseline].seconds, as_speed_up=True)
    done = flops(network, mode, grid) / 1e9
    rates = [done / each for each in ours], [2 * PRODUCT**3 / 1e9 / each for each in found["peak"].seconds]
    yield Row(f"The same, by its products ({done:.0f} GFLOP)", "torch.matmul", *rates, unit="GFLOP/s")


def added_memory(network, mode, grid, clock):
    timed(network, mode, grid[:100], clock)()
    work = timed(network, mode, grid, clock)

    def gigabytes(number):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = resident_bytes("VmRSS")
        work()
        return (resident_bytes("VmHWM") - before) / 1e9

    return gigabytes


def scaled(name, count, rounds, clock):
    work, network, mode = WORKS[name]
    grids = [real_voxels(count, copies) for copies in (10, 1)]
    times = take_turns({len(g): functools.partial(contender, None, network, mode, g, clock) for g in grids}, rounds)
    sizes = take_turns({len(g): functools.partial(added_memory, network, mode, g, clock) for g in grids}, 1, warm_up=0)
    for found, unit in ((times, "s"), (sizes, "GB")):
        (many, large), (few, small) = found.items()
        yield Row(f"{work}, {many:,} voxels", f"{few:,} voxels", large.seconds, small.seconds, unit=unit)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(WORKS)}; by default all")
    parser.add_argument("--voxels", type=int, default=100_000, help="at most 112,000")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tenfold", action="store_true", help="compare with ten times the voxels, not with baselines")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(WORKS)):
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(WORKS)}")
    rows = scaled if arguments.tenfold else compared
    clock = time.process_time if arguments.processor_time else time.perf_counter
    names = arguments.names or WORKS
    print_table(row for name in names for row in rows(name, arguments.voxels, arguments.rounds, clock))


if __name__ == "__main__":
    main()
