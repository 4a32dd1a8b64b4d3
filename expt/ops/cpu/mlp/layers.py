"""The fused layers: an activation times a weight, the maximum of each group of an activation, and both at once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from expt.ops.cpu.mlp.rows import (
    Activation,
    Gradients,
    Rows,
    activate,
    activation_of,
    empty_gradients,
    empty_moments,
    gradient_line,
    mean_and_variance,
    measure,
    of_activation,
    pass_back,
    span,
)
from expt.ops.cpu.threads import Array, as_arrays, kernel, run_on_team
from expt.ops.cpu.vectors import (
    LANES,
    TILE,
    from_panels,
    if_beats,
    in_panels,
    load,
    multiply,
    multiply_add,
    scratch,
    spread,
    spread_element,
    store,
)


@kernel
def _linear_forward(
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
def _linear_backward(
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
    """An activation times a weight, stored for the next layer, with the product's mean and variance."""

    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, moments = weight.new_empty((len(rows.source), len(weight))), empty_moments(rows, len(weight))
        run_on_team(
            _linear_forward, rows.chunks, rows, activation_of(values, shifts, terms), in_panels(weight.T), y, moments
        )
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
        run_on_team(
            _linear_backward, len(grad_weights), ctx.rows, activation, in_panels(weight), *of_y, found, grad_weights
        )
        return None, *of_activation(found, terms), grad_weights[:, : len(weight)].sum(dim=0)


@kernel
def _pool(rows: Rows, chunk: int, y: Array, y_column: int, top: Array, winners: Array, column: int) -> None:
    """Find one panel of each group's maximum, and the row in the chunk, as a float, that first has it."""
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
def _max_forward(start: int, stop: int, rows: Rows, activation: Activation, top: Array, winners: Array) -> None:
    x = scratch(rows.capacity, top.shape[1])
    for chunk in range(start, stop):
        activate(rows, chunk, activation, x)
        for column in range(0, top.shape[1], LANES):
            _pool(rows, chunk, x, column, top, winners, column)


@kernel
def _max_backward(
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
    """The maximum of each group of an activation."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor) -> Tensor:
        ctx.rows, top, winners = rows, torch.empty_like(shifts), torch.empty_like(shifts)
        run_on_team(_max_forward, rows.chunks, rows, activation_of(values, shifts, terms), top, winners)
        ctx.save_for_backward(values, shifts, terms, winners)
        return top

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, winners = ctx.saved_tensors
        activation, found = activation_of(values, shifts, terms), empty_gradients(ctx.rows, values)
        run_on_team(_max_backward, len(found.starts) - 1, ctx.rows, activation, grad.contiguous(), winners, found)
        return None, *of_activation(found, terms)


class _Winners(NamedTuple):
    rows: Array  # (groups, outputs)
    grad: Array  # (groups, outputs) of y
    panels: Array  # of W
    grad_panels: Array  # of W, for each thread


class _Statistics(NamedTuple):
    """The statistics' share of a row's gradient, which is copies * (constant + (x - mean) @ square)."""

    apply: bool  # not with running statistics
    terms: Array  # (2, inputs): the mean and the constant
    square: Array  # in panels
    grams: Array  # for each thread, the upper triangle of the sum of copies * outer(x - mean, x - mean)


@kernel
def _linear_max_forward(
    start: int,
    stop: int,
    rows: Rows,
    activation: Activation,
    panels: Array,
    top: Array,
    winners: Array,
    measures: bool,
    moments: Array,
    totals: Array,
) -> None:
    inputs = activation.values.shape[1]
    x, y = scratch(rows.capacity, inputs), scratch(rows.capacity, LANES)
    for chunk in range(start, stop):
        first, count = span(rows, chunk)
        activate(rows, chunk, activation, x)
        for column in range(0, top.shape[1], LANES):
            multiply(x, count, inputs, panels, column // LANES * inputs, 0, y, 0, False)
            _pool(rows, chunk, y, 0, top, winners, column)
            if measures:
                measure(rows, chunk, y, moments, column)
        if not measures:
            continue
        for column in range(0, inputs, LANES):
            total = spread(0)
            for row in range(count):
                total = multiply_add(load(x, row, column), spread(rows.copies[first + row]), total)
            store(totals, chunk, column, total)


@kernel
def _through_statistics(
    rows: Rows, chunk: int, x: Array, statistics: _Statistics, centred: Array, gram: Array, grad_x: Array
) -> None:
    (first, count), terms, inputs = span(rows, chunk), statistics.terms, statistics.terms.shape[1]
    for row in range(count):
        root = spread(np.sqrt(rows.copies[first + row]))
        for column in range(0, inputs, LANES):
            store(centred, row, column, (load(x, row, column) - load(terms, 0, column)) * root)
    for column in range(0, inputs, LANES):
        multiply(centred.T, column + LANES, count, centred, 0, column, gram, column, True)
        multiply(centred, count, inputs, statistics.square, column // LANES * inputs, 0, grad_x, column, False)
    for row in range(count):
        root = spread(np.sqrt(rows.copies[first + row]))
        for column in range(0, inputs, LANES):
            store(grad_x, row, column, multiply_add(load(terms, 1, column), root, load(grad_x, row, column)) * root)


@kernel
def _to_winners(rows: Rows, chunk: int, x: Array, winners: _Winners, grad_panels: Array, grad_x: Array) -> None:
    outputs = winners.grad.shape[1]
    for panel in range(len(grad_panels) // outputs):
        column = panel * LANES
        for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
            for output in range(outputs):
                row, place = np.int64(winners.rows[group, output]), panel * outputs + output
                amount = spread_element(winners.grad, group, output)
                of_x = multiply_add(amount, load(winners.panels, place, 0), load(grad_x, row, column))
                store(grad_x, row, column, of_x)
                store(grad_panels, place, 0, multiply_add(amount, load(x, row, column), load(grad_panels, place, 0)))


@kernel
def _linear_max_backward(
    start: int,
    stop: int,
    rows: Rows,
    activation: Activation,
    winners: _Winners,
    statistics: _Statistics,
    out: Gradients,
) -> None:
    inputs = activation.values.shape[1]
    x, centred, grad_x = scratch(rows.capacity, inputs), scratch(rows.capacity, inputs), scratch(rows.capacity, inputs)
    for thread in range(start, stop):
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            activate(rows, chunk, activation, x)
            if statistics.apply:
                _through_statistics(rows, chunk, x, statistics, centred, statistics.grams[thread], grad_x)
            else:
                grad_x.fill(0)
            _to_winners(rows, chunk, x, winners, winners.grad_panels[thread], grad_x)
            pass_back(rows, chunk, activation, grad_x, thread, out)


class LinearMax(torch.autograd.Function):
    """Each group's maximum of an activation times a weight and, if it `measures`, the product's mean and variance.

    The product y = x Wt is never kept. Its gradient is that of the winners plus, through the statistics, a term linear
    in y. That term needs only products with a square matrix of x's width.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor, measures: bool
    ) -> tuple[Tensor, Tensor | None]:
        top, winners = (weight.new_empty((rows.groups, len(weight))) for _ in range(2))
        moments, totals = empty_moments(rows, len(weight)), weight.new_zeros((rows.chunks, weight.shape[1]))
        arguments = activation_of(values, shifts, terms), in_panels(weight.T), top, winners, measures, moments, totals
        run_on_team(_linear_max_forward, rows.chunks, rows, *arguments)
        ctx.rows, statistics = rows, mean_and_variance(rows, moments) if measures else None
        ctx.save_for_backward(values, shifts, terms, weight, winners, totals, statistics)
        return top, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_moments: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, weight, winning_rows, totals, statistics = ctx.saved_tensors
        rows, found, (outputs, inputs) = ctx.rows, empty_gradients(ctx.rows, values), weight.shape
        threads, measured, total = len(found.starts) - 1, statistics is not None, totals.sum(dim=0)
        _, constant, slope = gradient_line(rows, statistics, grad_moments) if measured else grad.new_zeros(3, outputs)
        grad_panels = weight.new_zeros((threads, outputs * inputs // LANES, LANES))
        grams, sloped = weight.new_zeros((threads, inputs + TILE, inputs)), slope[:, None] * weight
        with torch.autocast("cpu", enabled=False):  # a backward pass may be started inside an autocast block
            line, square = torch.stack([total / rows.total, constant @ weight]), in_panels(weight.T @ sloped)
        winners = _Winners(*as_arrays(winning_rows, grad.contiguous(), in_panels(weight), grad_panels))
        through = _Statistics(measured, *as_arrays(line, square, grams))
        run_on_team(_linear_max_backward, threads, rows, activation_of(values, shifts, terms), winners, through, found)

        upper = grams.sum(dim=0)[:inputs].triu()
        grad_weight = from_panels(grad_panels.sum(dim=0), outputs).addr_(constant, total)
        return None, *of_activation(found, terms), grad_weight.addmm_(sloped, upper + upper.triu(1).T), None
