"""An activation times a weight, stored for the next layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from expt.ops.cpu.mlp.activation import Activation, Gradients, Input, activate, pass_back
from expt.ops.cpu.mlp.products import in_panels, multiply, scratch
from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.vectors import LANES, load, store
from expt.ops.cpu.threads import Array, kernel, run_parallel


@kernel
def _copy(source: Array, first: int, target: Array, target_first: int, count: int, columns: int) -> None:
    for row in range(count):
        for column in range(0, columns, LANES):
            store(target, target_first + row, column, load(source, first + row, column))


@kernel
def _forward(start: int, stop: int, rows: Rows, activation: Activation, panels: Array, out: Array) -> None:
    inputs, outputs = activation.values.shape[1], out.shape[1]
    x, y = scratch(rows.capacity, inputs), scratch(rows.capacity, outputs)
    for chunk in range(start, stop):
        first, count = span(rows, chunk)
        activate(rows, chunk, activation, x)
        for column in range(0, outputs, LANES):
            multiply(x, count, inputs, panels, column // LANES * inputs, 0, y, column, False)
        _copy(y, 0, out, first, count, outputs)


@kernel
def _backward(
    start: int,
    stop: int,
    rows: Rows,
    activation: Activation,
    panels: Array,
    grad: Array,
    out: Gradients,
    grad_weights: Array,
) -> None:
    inputs, outputs = activation.values.shape[1], grad.shape[1]
    x, grad_x, grad_y = scratch(rows.capacity, inputs), scratch(rows.capacity, inputs), scratch(rows.capacity, outputs)
    for thread in range(start, stop):
        grad_weight = scratch(outputs, inputs)
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            first, count = span(rows, chunk)
            activate(rows, chunk, activation, x)
            _copy(grad, first, grad_y, 0, count, outputs)
            for column in range(0, inputs, LANES):
                multiply(grad_y, count, outputs, panels, column // LANES * outputs, 0, grad_x, column, False)
                multiply(grad_y.T, outputs, count, x, 0, column, grad_weight, column, True)
            pass_back(rows, chunk, activation, grad_x, thread, out)
        _copy(grad_weight, 0, grad_weights[thread], 0, outputs, inputs)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Rows, norm: nn.BatchNorm1d | None, weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.input = Input(rows, norm, *inputs)
        ctx.save_for_backward(weight, *inputs[:2])
        out = weight.new_empty((len(rows.source), len(weight)))
        run_parallel(_forward, rows.chunks, rows, ctx.input.activation(*inputs[:2]), in_panels(weight.T), out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, values, shifts = ctx.saved_tensors
        activation = ctx.input.activation(values, shifts)
        found = ctx.input.empty_gradients(activation)
        grad_weights = weight.new_empty((len(found.starts) - 1, *weight.shape))
        arguments = ctx.input.rows, activation, in_panels(weight), grad.contiguous(), found, grad_weights
        run_parallel(_backward, len(grad_weights), *arguments)
        return None, None, grad_weights.sum(dim=0), *ctx.input.finish(activation, found)
