"""A batch's mean and variance, in which each row counts as often as it has copies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from expt.ops.cpu.mlp.activation import Gradients, empty_gradients, of_values_and_shifts
from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.vectors import LANES, load, multiply_add, spread, store
from expt.ops.cpu.threads import Array, kernel, run_on_team


def empty_moments(rows: Rows, channels: int) -> Tensor:
    """For each chunk: its first row, and its sum and sum of squares measured from that, so that float32 is enough."""
    return torch.empty((3 * rows.chunks, channels), dtype=torch.float32)


@kernel
def measure(rows: Rows, chunk: int, panel: Array, moments: Array, column: int) -> None:
    """Enter one panel of a chunk in `moments`."""
    first, count = span(rows, chunk)
    base, plain, squared = load(panel, 0, 0), spread(0), spread(0)
    for row in range(count):
        offset = load(panel, row, 0) - base
        weighted = offset * spread(rows.copies[first + row])
        plain, squared = plain + weighted, multiply_add(weighted, offset, squared)
    store(moments, 3 * chunk, column, base)
    store(moments, 3 * chunk + 1, column, plain)
    store(moments, 3 * chunk + 2, column, squared)


@kernel
def _add_up(rows: Rows, moments: Array, sums: Array) -> None:
    """In float64 and in a fixed order, so that the result does not depend on how threads shared the chunks."""
    for chunk in range(len(moments) // 3):
        first, count = span(rows, chunk)
        weight = float(rows.copies[first : first + count].sum())
        for c in range(moments.shape[1]):
            base, plain = np.float64(moments[3 * chunk, c]), moments[3 * chunk + 1, c]
            sums[0, c] += plain + weight * base
            sums[1, c] += moments[3 * chunk + 2, c] + base * (2.0 * plain + weight * base)


def mean_and_variance(rows: Rows, moments: Tensor) -> Tensor:
    """(2, channels)."""
    sums = np.zeros((2, moments.shape[1]))
    _add_up(rows, moments.numpy(), sums)
    mean, mean_square = sums / rows.total
    return torch.from_numpy(np.stack([mean, np.maximum(mean_square - mean * mean, 0)])).float()


def gradient_line(rows: Rows, statistics: Tensor, grad: Tensor) -> Tensor:
    """Through `statistics`, a row y has the gradient copies * (line[1] + line[2] * (y - line[0]))."""
    return torch.stack([statistics[0], grad[0] / rows.total, grad[1] * (2 / rows.total)])


@kernel
def _forward(start: int, stop: int, rows: Rows, values: Array, shifts: Array, moments: Array) -> None:
    panel = np.empty((rows.capacity, LANES), np.float32)
    for chunk in range(start, stop):
        first = span(rows, chunk)[0]
        for column in range(0, values.shape[1], LANES):
            for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
                shift = load(shifts, group, column)
                for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                    store(panel, row - first, 0, load(values, rows.source[row], column) - shift)
            measure(rows, chunk, panel, moments, column)


@kernel
def _backward(start: int, stop: int, rows: Rows, values: Array, shifts: Array, line: Array, out: Gradients) -> None:
    zero = spread(0)
    for thread in range(start, stop):
        sheet = out.values[thread % len(out.values)]
        for group in range(rows.chunk_starts[out.starts[thread]], rows.chunk_starts[out.starts[thread + 1]]):
            for column in range(0, values.shape[1], LANES):
                origin = load(shifts, group, column) + load(line, 0, column)
                constant, slope, of_shift = load(line, 1, column), load(line, 2, column), zero
                for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                    point = rows.source[row]
                    own = multiply_add(load(values, point, column) - origin, slope, constant) * spread(rows.copies[row])
                    store(sheet, point, column, load(sheet, point, column) + own if rows.is_gathered else own)
                    of_shift = of_shift - own
                store(out.shifts, group, column, of_shift)


class Statistics(torch.autograd.Function):
    """The mean and the variance of values[source] - shifts[group]. Later layers sum theirs as they make the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, values: Tensor, shifts: Tensor) -> Tensor:
        moments = empty_moments(rows, values.shape[1])
        run_on_team(_forward, rows.chunks, rows, values, shifts, moments)
        ctx.rows, statistics = rows, mean_and_variance(rows, moments)
        ctx.save_for_backward(values, shifts, statistics)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, statistics = ctx.saved_tensors
        found, line = empty_gradients(ctx.rows, values), gradient_line(ctx.rows, statistics, grad)
        run_on_team(_backward, len(found.starts) - 1, ctx.rows, values, shifts, line, found)
        return None, *of_values_and_shifts(found)
