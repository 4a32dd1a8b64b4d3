"""How much of the machine's matrix-product peak a PointNeXt-S training step reaches."""

import functools
import statistics

import numba
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.networks import ROUNDS, loss_of, real_batches, training
from benchmarks.plain_networks import PlainPointNeXt
from benchmarks.side_by_side import Row, take_turns
from expt import ops
from expt.models import PointNeXt
from expt.ops.cpu.compiling import run_parallel
from expt.ops.cpu.vectors import LANES, multiply, scratch

SIZE = 3072
PRODUCT = 2 * SIZE**3


def library_product(name):
    library = {"torch": torch, "numpy": np}[name]  # a module cannot be sent to another process
    a, b = (library.ones((SIZE, SIZE), dtype=library.float32) for _ in range(2))
    out = a @ b

    def work(number):
        library.matmul(a, b, out=out)

    return work


@numba.njit(nogil=True)
def _repeat(start, stop):
    a, b, out = scratch(96, 128), np.ones((128, LANES), np.float32), scratch(96, LANES)
    for _ in range(start, stop):
        multiply(a, 96, 128, b, 0, 0, out, 0, True)


def product_in_cache():
    return lambda number: run_parallel(_repeat, PRODUCT // (2 * 96 * 128 * LANES))


def counted_by_torch(network, batch):
    with FlopCounterMode(display=False) as counter:
        loss_of(network(40), batch)[1].backward()
    return counter.get_total_flops()


def in_fused_layers(batch):
    """Counts the operations that torch does not see, those of each MLP's second layer.

    They are its product forwards; and backwards, one with a square matrix and half a Gram matrix.
    """
    pos, model = torch.from_numpy(batch[0]), PointNeXt(40)
    products = []
    for block in model.blocks:
        centres = ops.gather_points(pos, ops.farthest_point_sample(pos, pos.shape[1] // 2))
        found = ops.ball_query(pos, centres, block.radius, block.neighbours)
        distinct = int((found != found[..., :1]).sum()) + found[..., 0].numel()
        pos, products = centres, [*products, (distinct, *block.mlp.linears[1].weight.shape)]
    products.append((pos[..., 0].numel(), *model.pool.linears[1].weight.shape))
    return sum(rows * inputs * (2 * outputs + 2 * inputs + inputs) for rows, outputs, inputs in products)


def rows():
    batches = list(real_batches(ROUNDS + 1))
    peaks = {
        "torch.matmul": functools.partial(library_product, "torch"),
        "numpy.matmul": functools.partial(library_product, "numpy"),
        "expt's product in the cache": product_in_cache,
    }
    found = take_turns({"step": functools.partial(training, PointNeXt, True, batches), **peaks}, ROUNDS)
    best = min(peaks, key=lambda name: statistics.median(found[name].seconds))
    peak = [PRODUCT / seconds / 1e9 for seconds in found[best].seconds]
    outside, nominal = counted_by_torch(PointNeXt, batches[0]), counted_by_torch(PlainPointNeXt, batches[0])
    done = [outside + in_fused_layers(batch) for batch in batches[1:]]
    for what, counts in (("the products that it does", done), ("the plain network's products", [nominal] * ROUNDS)):
        rates = [count / seconds / 1e9 for count, seconds in zip(counts, found["step"].seconds, strict=True)]
        work = f"PointNeXt-S training step, by {what} ({statistics.median(counts) / 1e9:.0f} GFLOP)"
        yield Row(work, f"the fastest matrix product: {best}", rates, peak, unit="GFLOP/s")
