"""The maximum of each group of an activation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from expt.ops.cpu.mlp.activation import (
    Activation,
    Gradients,
    activate,
    activation_of,
    empty_gradients,
    of_activation,
    pass_back,
)
from expt.ops.cpu.mlp.products import scratch
from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.vectors import LANES, if_beats, load, spread, store
from expt.ops.cpu.threads import Array, kernel, run_on_team


@kernel
def pool(rows: Rows, chunk: int, y: Array, y_column: int, top: Array, winners: Array, column: int) -> None:
    """One panel of each group's maximum, and the row in the chunk, as a float, that first has it."""
    first, one = span(rows, chunk)[0], spread(1)
    for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
        low = rows.group_starts[group] - first
        best, winner, number = load(y, low, y_column), spread(low), spread(low)
        for row in range(low + 1, rows.group_starts[group + 1] - first):
            value, number = load(y, row, y_column), number + one
            best, winner = if_beats(value, best, value, best), if_beats(value, best, number, winner)
        store(top, group, column, best)
        store(winners, group, column, winner)


@kernel
def _forward(start: int, stop: int, rows: Rows, activation: Activation, top: Array, winners: Array) -> None:
    x = scratch(rows.capacity, top.shape[1])
    for chunk in range(start, stop):
        activate(rows, chunk, activation, x)
        for column in range(0, top.shape[1], LANES):
            pool(rows, chunk, x, column, top, winners, column)


@kernel
def _backward(
    start: int, stop: int, rows: Rows, activation: Activation, grad: Array, winners: Array, out: Gradients
) -> None:
    grad_x = scratch(rows.capacity, grad.shape[1])
    for thread in range(start, stop):
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            grad_x.fill(0)
            for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
                for c in range(grad.shape[1]):
                    grad_x[np.int64(winners[group, c]), c] = grad[group, c]
            pass_back(rows, chunk, activation, grad_x, thread, out)


class Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor) -> Tensor:
        ctx.rows, top, winners = rows, torch.empty_like(shifts), torch.empty_like(shifts)
        run_on_team(_forward, rows.chunks, rows, activation_of(values, shifts, terms), top, winners)
        ctx.save_for_backward(values, shifts, terms, winners)
        return top

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, winners = ctx.saved_tensors
        activation, found = activation_of(values, shifts, terms), empty_gradients(ctx.rows, values)
        run_on_team(_backward, len(found.starts) - 1, ctx.rows, activation, grad.contiguous(), winners, found)
        return None, *of_activation(found, terms)
