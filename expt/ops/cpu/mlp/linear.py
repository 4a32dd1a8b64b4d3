"""An activation times a weight, stored for the next layer."""

from typing import Any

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
from expt.ops.cpu.mlp.products import TILE, in_panels, multiply, scratch
from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.statistics import empty_moments, gradient_line, mean_and_variance, measure
from expt.ops.cpu.mlp.vectors import LANES, load, multiply_add, spread, store
from expt.ops.cpu.threads import Array, kernel, run_on_team


@kernel
def _forward(
    start: int, stop: int, rows: Rows, activation: Activation, panels: Array, out: Array, moments: Array
) -> None:
    inputs, outputs = activation.values.shape[1], out.shape[1]
    x, y = scratch(rows.capacity, inputs), scratch(rows.capacity, LANES)
    for chunk in range(start, stop):
        first, count = span(rows, chunk)
        activate(rows, chunk, activation, x)
        for column in range(0, outputs, LANES):
            multiply(x, count, inputs, panels, column // LANES * inputs, 0, y, 0, False)
            for row in range(count):
                store(out, first + row, column, load(y, row, 0))
            measure(rows, chunk, y, moments, column)


@kernel
def _whole_gradient(rows: Rows, chunk: int, y: Array, grad: Array, line: Array, out: Array) -> None:
    first, count = span(rows, chunk)
    for row in range(first, first + count):
        copies = spread(rows.copies[row])
        for column in range(0, y.shape[1], LANES):
            centred = load(y, row, column) - load(line, 0, column)
            through_statistics = multiply_add(centred, load(line, 2, column), load(line, 1, column))
            store(out, row - first, column, multiply_add(through_statistics, copies, load(grad, row, column)))


@kernel
def _backward(
    start: int,
    stop: int,
    rows: Rows,
    activation: Activation,
    panels: Array,
    y: Array,
    grad: Array,
    line: Array,
    out: Gradients,
    grad_weights: Array,
) -> None:
    inputs, outputs = activation.values.shape[1], grad.shape[1]
    x, grad_x, grad_y = scratch(rows.capacity, inputs), scratch(rows.capacity, inputs), scratch(rows.capacity, outputs)
    for thread in range(start, stop):
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            count = span(rows, chunk)[1]
            activate(rows, chunk, activation, x)
            _whole_gradient(rows, chunk, y, grad, line, grad_y)
            for column in range(0, inputs, LANES):
                multiply(grad_y, count, outputs, panels, column // LANES * outputs, 0, grad_x, column, False)
                multiply(grad_y.T, outputs, count, x, 0, column, grad_weights[thread], column, True)
            pass_back(rows, chunk, activation, grad_x, thread, out)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The product, and its mean and variance."""
        y, moments = weight.new_empty((len(rows.source), len(weight))), empty_moments(rows, len(weight))
        run_on_team(_forward, rows.chunks, rows, activation_of(values, shifts, terms), in_panels(weight.T), y, moments)
        ctx.rows, statistics = rows, mean_and_variance(rows, moments)
        ctx.save_for_backward(values, shifts, terms, weight, y, statistics)
        return y, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_statistics: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, weight, y, statistics = ctx.saved_tensors
        activation, found = activation_of(values, shifts, terms), empty_gradients(ctx.rows, values)
        grad_weights = weight.new_zeros((len(found.starts) - 1, len(weight) + TILE, weight.shape[1]))
        of_y = y, grad.contiguous(), gradient_line(ctx.rows, statistics, grad_statistics)
        run_on_team(_backward, len(grad_weights), ctx.rows, activation, in_panels(weight), *of_y, found, grad_weights)
        return None, *of_activation(found, terms), grad_weights[:, : len(weight)].sum(dim=0)
