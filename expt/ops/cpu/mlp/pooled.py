"""A shared MLP and its maximum over ball neighbourhoods or whole clouds: the fused layers, and their gradients."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from expt.ops.cpu.compiling import as_arrays, run_on_team
from expt.ops.cpu.mlp import kernels
from expt.ops.cpu.mlp.kernels import Activation, Gradients, Rows
from expt.ops.cpu.vectors import LANES, TILE, from_panels, in_panels
from expt.ops.dispatch import Function, not_compiled

Layers = Sequence[tuple[Tensor, nn.BatchNorm1d]]  # each a linear map's weight and the norm after it
_MOST_SHEETS = 8  # threads that share one cloud each need a copy of its gradients


def _activation_of(values: Tensor, shifts: Tensor, terms: Tensor) -> Activation:
    return Activation(*as_arrays(values, shifts, terms))


def _empty_gradients(rows: Rows, values: Tensor) -> Gradients:
    threads, parts, channels = torch.get_num_threads(), len(rows.part_starts) - 1, values.shape[1]
    shares_clouds = rows.is_gathered and parts < min(threads, _MOST_SHEETS)
    threads = min(threads, _MOST_SHEETS if shares_clouds else parts)
    starts = np.arange(threads + 1) * (rows.chunks if shares_clouds else parts) // threads
    sheets = values.new_empty((threads if shares_clouds else 1, *values.shape))
    return Gradients(
        starts if shares_clouds else rows.part_starts[starts],
        (sheets.zero_() if rows.is_gathered else sheets).numpy(),
        np.empty((rows.groups, channels), np.float32),
        np.empty((2 * rows.chunks, channels), np.float32),
    )


def _of_values_and_shifts(found: Gradients) -> tuple[Tensor, Tensor]:
    sheets = torch.from_numpy(found.values)
    return sheets[0] if len(sheets) == 1 else sheets.sum(dim=0), torch.from_numpy(found.shifts)


def _of_activation(found: Gradients, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Collect the gradients of the values, the shifts and the terms, once a kernel has seen every chunk."""
    sums = found.sums.reshape(-1, 2, terms.shape[1]).sum(axis=0, dtype=np.float64)
    of_bias, of_scale = torch.from_numpy(sums).float()
    of_terms = torch.stack([-of_bias * terms[1], of_scale, of_bias, torch.zeros_like(of_bias)])
    return *_of_values_and_shifts(found), of_terms


def _empty_moments(rows: Rows, channels: int) -> Tensor:
    """Make room for each chunk's first row, and for its sum and sum of squares from there, where float32 suffices."""
    return torch.empty((3 * rows.chunks, channels), dtype=torch.float32)


def _mean_and_variance(rows: Rows, moments: Tensor) -> Tensor:
    """Compute the rows' mean and variance as (2, channels). Each row counts as often as it has copies."""
    sums = np.zeros((2, moments.shape[1]))
    kernels.add_up(rows, moments.numpy(), sums)
    mean, mean_square = sums / rows.total
    return torch.from_numpy(np.stack([mean, np.maximum(mean_square - mean * mean, 0)])).float()


def _gradient_line(rows: Rows, statistics: Tensor, grad: Tensor) -> Tensor:
    """Compute the line by which `statistics` give a row y the gradient copies * (line[1] + line[2] * (y - line[0]))."""
    return torch.stack([statistics[0], grad[0] / rows.total, grad[1] * (2 / rows.total)])


class _Statistics(torch.autograd.Function):
    """The mean and the variance of values[source] - shifts[group]. Later layers sum theirs as they make the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, values: Tensor, shifts: Tensor) -> Tensor:
        moments = _empty_moments(rows, values.shape[1])
        run_on_team(kernels.statistics_forward, rows.chunks, rows, values, shifts, moments)
        ctx.rows, statistics = rows, _mean_and_variance(rows, moments)
        ctx.save_for_backward(values, shifts, statistics)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, statistics = ctx.saved_tensors
        found, line = _empty_gradients(ctx.rows, values), _gradient_line(ctx.rows, statistics, grad)
        run_on_team(kernels.statistics_backward, found.threads, ctx.rows, values, shifts, line, found)
        return None, *_of_values_and_shifts(found)


class _Linear(torch.autograd.Function):
    """An activation times a weight, stored for the next layer, with the product's mean and variance."""

    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, moments = weight.new_empty((len(rows.source), len(weight))), _empty_moments(rows, len(weight))
        activation = _activation_of(values, shifts, terms)
        run_on_team(kernels.linear_forward, rows.chunks, rows, activation, in_panels(weight.T), y, moments)
        ctx.rows, statistics = rows, _mean_and_variance(rows, moments)
        ctx.save_for_backward(values, shifts, terms, weight, y, statistics)
        return y, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_statistics: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, weight, y, statistics = ctx.saved_tensors
        activation, found = _activation_of(values, shifts, terms), _empty_gradients(ctx.rows, values)
        grad_weights = weight.new_zeros((found.threads, len(weight) + TILE, weight.shape[1]))
        operands = in_panels(weight), y, grad.contiguous(), _gradient_line(ctx.rows, statistics, grad_statistics)
        run_on_team(kernels.linear_backward, found.threads, ctx.rows, activation, *operands, found, grad_weights)
        return None, *_of_activation(found, terms), grad_weights[:, : len(weight)].sum(dim=0)


class _Maximum(torch.autograd.Function):
    """The maximum of each group of an activation."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor) -> Tensor:
        ctx.rows, top, winners = rows, torch.empty_like(shifts), torch.empty_like(shifts)
        run_on_team(kernels.max_forward, rows.chunks, rows, _activation_of(values, shifts, terms), top, winners)
        ctx.save_for_backward(values, shifts, terms, winners)
        return top

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, winners = ctx.saved_tensors
        activation, found = _activation_of(values, shifts, terms), _empty_gradients(ctx.rows, values)
        run_on_team(kernels.max_backward, found.threads, ctx.rows, activation, grad.contiguous(), winners, found)
        return None, *_of_activation(found, terms)


class _LinearMax(torch.autograd.Function):
    """Each group's maximum of an activation times a weight and, if it `measures`, the product's mean and variance.

    The product y = x Wt is never kept. Its gradient is that of the winners plus, through the statistics, a term linear
    in y. That term needs only products with a square matrix of x's width.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Rows, values: Tensor, shifts: Tensor, terms: Tensor, weight: Tensor, measures: bool
    ) -> tuple[Tensor, Tensor | None]:
        top, winners = (weight.new_empty((rows.groups, len(weight))) for _ in range(2))
        moments, totals = _empty_moments(rows, len(weight)), weight.new_zeros((rows.chunks, weight.shape[1]))
        arguments = _activation_of(values, shifts, terms), in_panels(weight.T), top, winners, measures, moments, totals
        run_on_team(kernels.linear_max_forward, rows.chunks, rows, *arguments)
        ctx.rows, statistics = rows, _mean_and_variance(rows, moments) if measures else None
        ctx.save_for_backward(values, shifts, terms, weight, winners, totals, statistics)
        return top, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_moments: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, terms, weight, winning_rows, totals, statistics = ctx.saved_tensors
        rows, found, (outputs, inputs) = ctx.rows, _empty_gradients(ctx.rows, values), weight.shape
        threads, measured, total = found.threads, statistics is not None, totals.sum(dim=0)
        _, constant, slope = _gradient_line(rows, statistics, grad_moments) if measured else grad.new_zeros(3, outputs)
        grad_panels = weight.new_zeros((threads, outputs * inputs // LANES, LANES))
        grams, sloped = weight.new_zeros((threads, inputs + TILE, inputs)), slope[:, None] * weight
        with torch.autocast("cpu", enabled=False):  # a backward pass may be started inside an autocast block
            line, square = torch.stack([total / rows.total, constant @ weight]), in_panels(weight.T @ sloped)
        winners = kernels.Winners(*as_arrays(winning_rows, grad.contiguous(), in_panels(weight), grad_panels))
        share = kernels.Share(measured, *as_arrays(line, square, grams))
        activation = _activation_of(values, shifts, terms)
        run_on_team(kernels.linear_max_backward, threads, rows, activation, winners, share, found)

        upper = grams.sum(dim=0)[:inputs].triu()
        grad_weight = from_panels(grad_panels.sum(dim=0), outputs).addr_(constant, total)
        return None, *_of_activation(found, terms), grad_weight.addmm_(sloped, upper + upper.triu(1).T), None


def _in_float32(function: Function) -> Function:
    """Turn autocast off around a function, as the kernels have no other precision."""
    return not_compiled(cast(Function, torch.autocast("cpu", enabled=False)(function)))


def _padded(tensor: Tensor, axes: int = 1) -> Tensor:
    """Pad with zeros until the last `axes` axes hold whole vectors."""
    amounts = [amount for size in tensor.shape[::-1][:axes] for amount in (0, -size % LANES)]
    return (nn.functional.pad(tensor, amounts) if any(amounts) else tensor).contiguous()


def _apply(function: Any, *arguments: Any) -> Any:
    return function.apply(*arguments)  # which torch leaves without types


def _terms(norm: nn.BatchNorm1d, statistics: Tensor | None, total: int) -> Tensor:
    """Compute an activation's terms from a norm. In training, its running statistics move as they do in torch."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        assert statistics is not None
        mean, variance = statistics[:, : norm.num_features]
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach(), momentum)
        norm.running_var.lerp_(variance.detach() * (total / (total - 1)), momentum)
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return _padded(torch.stack([mean, scale, norm.bias, torch.zeros_like(mean)]))


def _linear_norm_max(rows: Rows, activation: Sequence[Tensor], weight: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """Apply a last layer and pool it.

    BatchNorm is monotonic, so only each group's extreme is normalised. With a negative gain, that is the least.
    """
    gain = _padded(norm.weight)
    sign = torch.ones_like(gain).masked_fill_(gain < 0, -1)
    top, statistics = _apply(_LinearMax, rows, *activation, _padded(weight, axes=2) * sign[:, None], norm.training)
    if statistics is not None:
        statistics = torch.stack([statistics[0] * sign, statistics[1]])
    mean, scale, bias, _ = _terms(norm, statistics, rows.total)
    return torch.addcmul(bias, top - mean * sign, scale * sign)


def _finish(rows: Rows, values: Tensor, shifts: Tensor | None, norm: nn.BatchNorm1d | None, layers: Layers) -> Tensor:
    """Pool the input of `norm` through `layers`, to (groups, channels). Without a norm there is no first ReLU."""
    channels, values = len(layers[-1][0]) if layers else values.shape[1], _padded(values)
    shifts = values.new_zeros((rows.groups, values.shape[1])) if shifts is None else _padded(shifts)
    if norm is None:
        terms = values.new_tensor([[0], [1], [0], [-torch.inf]]).repeat(1, values.shape[1])
    else:
        terms = _terms(norm, _apply(_Statistics, rows, values, shifts) if norm.training else None, rows.total)
    for weight, norm in layers[:-1]:
        values, statistics = _apply(_Linear, rows, values, shifts, terms, _padded(weight, axes=2))
        rows, terms = rows.in_order(), _terms(norm, statistics, rows.total)
        shifts = values.new_zeros((rows.groups, values.shape[1]))
    activation = values, shifts, terms
    pooled: Tensor = _linear_norm_max(rows, activation, *layers[-1]) if layers else _apply(_Maximum, rows, *activation)
    return pooled if pooled.shape[1] == channels else pooled[:, :channels]


@_in_float32
def over_balls(
    points: Tensor, features: Tensor | None, centres: Tensor, found: Tensor, unit: float, layers: Layers
) -> Tensor:
    """Pool each ball through `layers`, to (clouds, centres, channels).

    The inputs are ((point - centre) / unit, the point's features). A single layer is followed by a ReLU; the last of
    several is not.
    """
    weight, norm = layers[0]
    # The first linear map commutes with the gather, so it runs on each point once. Measuring from the
    # cloud's first point keeps the difference accurate for clouds far from the origin.
    origin = points[:, :1].detach()
    inputs = ((points - origin) / unit).float()
    if features is not None:
        inputs = torch.cat([inputs, features.float()], dim=2)
    values = inputs.flatten(0, 1) @ weight.T
    shifts = ((centres - origin) / unit).float().flatten(0, 1) @ weight[:, :3].T
    rows = kernels.from_ball_query(found.contiguous().numpy(), points.shape[1])
    return _finish(rows, values, shifts, norm, layers[1:]).view(*centres.shape[:2], -1)


@_in_float32
def over_clouds(x: Tensor, sizes: Sequence[int], layers: Layers) -> Tensor:
    """Pool the rows (points, inputs) of clouds of these `sizes` through `layers`, to (clouds, channels)."""
    (rows, groups), (weight, norm), x = kernels.from_whole_clouds(sizes), layers[0], x.float()
    if x.shape[1] != weight.shape[1]:  # padding would hide it
        raise ValueError(f"expected {weight.shape[1]} input channels, got {x.shape[1]}")
    if len(layers) > 1:
        pooled = _finish(rows, x @ weight.T, None, norm, layers[1:])
    else:
        pooled = _finish(rows, x, None, None, layers)
    if len(set(groups)) == 1:
        return torch.max(pooled.view(len(groups), groups[0], -1), dim=1).values
    return torch.stack([cloud.max(dim=0).values for cloud in torch.split(pooled, groups)])
