"""The maximum of each group of an activation times a weight, and the product's statistics, never keeping the product.

Backwards, the gradient of the product y = x Wt is that of the winners plus, through the statistics, a term
linear in y. That term needs only products with a square matrix of x's width.
"""

from typing import Any, NamedTuple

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
from expt.ops.cpu.mlp.maximum import pool
from expt.ops.cpu.mlp.products import TILE, from_panels, in_panels, multiply, scratch
from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.statistics import empty_moments, gradient_line, mean_and_variance, measure
from expt.ops.cpu.mlp.vectors import LANES, load, multiply_add, spread, spread_element, store
from expt.ops.cpu.threads import Array, as_arrays, kernel, run_on_team


class _Winners(NamedTuple):
    rows: Array  # (groups, outputs)
    grad: Array  # (groups, outputs) of y
    panels: Array  # of W
    grad_panels: Array  # of W, for each thread


class _Statistics(NamedTuple):
    """Each row of x has the gradient copies * (constant + (x - mean) @ square)."""

    apply: bool  # not with running statistics
    terms: Array  # (2, inputs): the mean and the constant
    square: Array  # in panels
    grams: Array  # for each thread, the upper triangle of the sum of copies * outer(x - mean, x - mean)


@kernel
def _forward(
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
            pool(rows, chunk, y, 0, top, winners, column)
            if measures:
                measure(rows, chunk, y, moments, column)
        for column in range(0, inputs if measures else 0, LANES):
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
                store(
                    grad_x, row, column, multiply_add(amount, load(winners.panels, place, 0), load(grad_x, row, column))
                )
                store(grad_panels, place, 0, multiply_add(amount, load(x, row, column), load(grad_panels, place, 0)))


@kernel
def _backward(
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
    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor, measures: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each group's maximum of the product and, if it `measures`, the product's mean and variance."""
        top, winners = (weight.new_empty((rows.groups, len(weight))) for _ in range(2))
        moments, totals = empty_moments(rows, len(weight)), weight.new_zeros((rows.chunks, weight.shape[1]))
        arguments = activation_of(values, shifts, terms), in_panels(weight.T), top, winners, measures, moments, totals
        run_on_team(_forward, rows.chunks, rows, *arguments)
        ctx.rows, statistics = rows, mean_and_variance(rows, moments) if measures else None
        ctx.save_for_backward(values, shifts, terms, weight, winners, totals, statistics)
        return top, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_statistics: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, weight, winning_rows, totals, statistics = ctx.saved_tensors
        rows, found, (outputs, inputs) = ctx.rows, empty_gradients(ctx.rows, values), weight.shape
        threads, measured, total = len(found.starts) - 1, statistics is not None, totals.sum(dim=0)
        _, constant, slope = (
            gradient_line(rows, statistics, grad_statistics) if measured else grad.new_zeros(3, outputs)
        )
        grad_panels = weight.new_zeros((threads, outputs * inputs // LANES, LANES))
        grams, sloped = weight.new_zeros((threads, inputs + TILE, inputs)), slope[:, None] * weight
        with torch.autocast("cpu", enabled=False):  # a backward pass may be started inside an autocast block
            line, square = torch.stack([total / rows.total, constant @ weight]), in_panels(weight.T @ sloped)
        winners = _Winners(*as_arrays(winning_rows, grad.contiguous(), in_panels(weight), grad_panels))
        through = _Statistics(measured, *as_arrays(line, square, grams))
        run_on_team(_backward, threads, rows, activation_of(values, shifts, terms), winners, through, found)

        upper = grams.sum(dim=0)[:inputs].triu()
        grad_weight = from_panels(grad_panels.sum(dim=0), outputs).addr_(constant, total)
        return None, *of_activation(found, terms), grad_weight.addmm_(sloped, upper + upper.triu(1).T), None
