"""A sparse convolution and its weight's gradient, without a gathered copy of the features in memory.

Both go through the pairs block by block. A block's voxels lie close together, so all its taps find their rows in the
cache. Every sum has one thread and a fixed order, so the number of threads does not change a bit of the result.
"""

import numpy as np
import torch
from torch import Tensor

from expt.ops.cpu.mlp.products import scratch
from expt.ops.cpu.mlp.vectors import LANES, load, spread, store
from expt.ops.cpu.sparse.tiles import LINE, ROWS, add_along_row, add_gathered, filled, prefetch
from expt.ops.cpu.threads import Array, kernel, run_on_team

_PAIRS = 96  # that the weight's gradient takes at once


def _padded(width: int) -> int:
    return -(-width // LANES) * LANES


@kernel
def _pack(start: int, stop: int, weight: Array, transposed: bool, panels: Array) -> None:
    """`panels[panel, tap]` is the (inputs, LANES) matrix of a tap, for LANES of the outputs."""
    taps, depth = panels.shape[1:3]
    for item in range(start, stop):
        panel, tap = divmod(item, taps)
        first, matrix = panel * LANES, panels[panel, tap]
        lanes = min(LANES, weight.shape[2 if transposed else 0] - first)
        if lanes < LANES:
            matrix[:] = 0
        if transposed:
            for k in range(depth):
                for lane in range(lanes):
                    matrix[k, lane] = weight[k, tap, np.uintp(first + lane)]
        else:
            for lane in range(lanes):
                for k in range(depth):
                    matrix[k, lane] = weight[np.uintp(first + lane), tap, k]


@kernel
def _convolve(
    start: int,
    stop: int,
    x: Array,
    panels: Array,
    sources: Array,
    targets: Array,
    bounds: Array,
    middle: int,
    out: Array,
) -> None:
    """Adds to `out`; or, given a `middle` tap that reaches every row, begins with that and overwrites."""
    taps, depth = len(bounds), x.shape[1]
    for item in range(start, stop):
        block, panel = divmod(item, len(panels) // (taps * depth))
        column = panel * LANES
        for step in range(taps):
            tap, is_first = (step + middle) % taps if middle >= 0 else step, middle >= 0 and step == 0
            top, last = (panel * taps + tap) * depth, bounds[tap, block + 1] - 1
            for first in range(bounds[tap, block], last + 1, ROWS):
                for i in range(ROWS):
                    for line in range(0, LANES, LINE):
                        prefetch(out, targets[np.uintp(min(first + i, last))], column + line)
                sums = filled(spread(0))
                for k in range(depth):
                    sums = add_gathered(sums, x, sources, first, last, k, load(panels, top + k, 0))
                for i in range(ROWS):
                    if first + i <= last:
                        row = targets[np.uintp(first + i)]
                        store(out, row, column, sums[i] if is_first else load(out, row, column) + sums[i])


def convolve(
    x: Tensor, weight: Tensor, transposed: bool, sources: Tensor, targets: Tensor, bounds: Tensor, rows: int
) -> Tensor:
    """`weight` is (outputs, taps, inputs), or the other way round if `transposed`."""
    width, taps = weight.shape[2 if transposed else 0], len(bounds)
    panels = x.new_empty((_padded(width) // LANES, taps, x.shape[1], LANES))
    # Tensor.numpy would forbid resizing the weight's memory, which is how FSDP frees it.
    run_on_team(_pack, len(panels) * taps, np.from_dlpack(weight.detach().contiguous()), transposed, panels)
    middle = taps // 2 if bounds[taps // 2, -1] - bounds[taps // 2, 0] == rows else -1
    out = (x.new_zeros if middle < 0 else x.new_empty)((rows, _padded(width)))
    tiles = np.repeat(((np.diff(bounds.numpy()) + ROWS - 1) // ROWS).sum(0), len(panels))  # of each block's panels
    run_on_team(_convolve, tiles, x.contiguous(), panels.view(-1, LANES), sources, targets, bounds, middle, out)
    return out if width == out.shape[1] else out[:, :width].contiguous()


@kernel
def _gather(matrix: Array, rows: Array, first: int, count: int, into: Array) -> None:
    whole = matrix.shape[1] - matrix.shape[1] % LANES
    for i in range(count):
        row = rows[np.uintp(first + i)]
        for column in range(0, whole, LANES):
            store(into, i, column, load(matrix, row, column))
        for column in range(whole, matrix.shape[1]):
            into[i, column] = matrix[row, column]


@kernel
def _correlate(
    start: int, stop: int, a: Array, a_rows: Array, b: Array, b_rows: Array, bounds: Array, owners: Array, out: Array
) -> None:
    """Adds `a[a_rows].T @ b[b_rows]` for each tap whose owner is in the range. `out` has the taps side by side."""
    height, width = a.shape[1], out.shape[1] // len(bounds)
    left, right = scratch(_PAIRS, height), scratch(_PAIRS, width)
    for block in range(bounds.shape[1] - 1):
        for tap in range(len(bounds)):
            if not start <= owners[tap] < stop:
                continue
            for first in range(bounds[tap, block], bounds[tap, block + 1], _PAIRS):
                count = min(_PAIRS, bounds[tap, block + 1] - first)
                _gather(a, a_rows, first, count, left)
                _gather(b, b_rows, first, count, right)
                for column in range(0, width, LANES):
                    place = tap * width + column
                    for top in range(0, height, ROWS):
                        for i in range(min(ROWS, height - top)):
                            for line in range(0, LANES, LINE):
                                prefetch(out, top + i, place + line)
                        sums = filled(spread(0))
                        for pair in range(count):
                            sums = add_along_row(sums, left, pair, top, load(right, pair, column))
                        for i in range(ROWS):
                            if top + i < height:
                                store(out, top + i, place, load(out, top + i, place) + sums[i])


def _deal(bounds: Tensor, threads: int) -> Array:
    """A thread for each tap, such that all have about as many pairs."""
    pairs = (bounds[:, -1] - bounds[:, 0]).numpy()
    owners, loads = np.empty_like(pairs), [0] * threads
    for tap in np.argsort(-pairs):
        owners[tap] = thread = loads.index(min(loads))
        loads[thread] += pairs[tap]
    return owners


def weight_gradient(x: Tensor, gradient: Tensor, sources: Tensor, targets: Tensor, bounds: Tensor) -> Tensor:
    """(outputs, taps, inputs), from the gradient of the outputs."""
    inputs, outputs, threads = x.shape[1], gradient.shape[1], min(torch.get_num_threads(), len(bounds))
    if inputs * _padded(outputs) < outputs * _padded(inputs):  # a stem's few inputs would leave most lanes empty
        return weight_gradient(gradient, x, targets, sources, bounds).permute(2, 1, 0).contiguous()
    out = x.new_zeros((outputs, len(bounds), _padded(inputs)))
    operands = gradient.contiguous(), targets, x.contiguous(), sources
    run_on_team(_correlate, threads, *operands, bounds, _deal(bounds, threads), out.flatten(1))
    return out[..., :inputs].contiguous()
