"""A layer's input, relu(norm(values[source] - shifts[group])), which is made one chunk at a time and never stored."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.statistics import empty_moments, mean_and_inverse_std, measure
from expt.ops.cpu.mlp.vectors import LANES, if_beats, load, multiply_add, spread, store
from expt.ops.cpu.threads import Array, kernel, run_parallel

_MOST_SHEETS = 8  # threads that share one cloud each need a copy of its gradients


class Activation(NamedTuple):
    values: Array  # (points, channels)
    shifts: Array  # (groups, channels)
    terms: Array  # (4, channels): the mean, the scale and the bias of the norm, and the floor of the ReLU


class Gradients(NamedTuple):
    """What threads add an activation's gradients to. Thread i takes the chunks from `starts[i]` to the next."""

    starts: Array
    values: Array  # (sheets, points, channels): one sheet, unless threads share a cloud
    shifts: Array
    sums: Array  # (chunks * 2, channels): of the norm's output gradient, and of that times the centred input


@kernel
def _measure(start: int, stop: int, rows: Rows, values: Array, shifts: Array, moments: Array) -> None:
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
def activate(rows: Rows, chunk: int, activation: Activation, out: Array) -> None:
    values, shifts, terms = activation
    first = span(rows, chunk)[0]
    for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
        for column in range(0, values.shape[1], LANES):
            origin = load(shifts, group, column) + load(terms, 0, column)
            scale, bias, floor = load(terms, 1, column), load(terms, 2, column), load(terms, 3, column)
            for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                value = multiply_add(load(values, rows.source[row], column) - origin, scale, bias)
                store(out, row - first, column, if_beats(value, floor, value, floor))


@kernel
def pass_back(rows: Rows, chunk: int, activation: Activation, grad: Array, thread: int, out: Gradients) -> None:
    """Take a chunk's gradient through the ReLU and the norm, with its statistics held still, to the points."""
    values, shifts, terms = activation
    first, sheet, zero = span(rows, chunk)[0], out.values[thread % len(out.values)], spread(0)
    for column in range(0, values.shape[1], LANES):
        scale, bias, floor = load(terms, 1, column), load(terms, 2, column), load(terms, 3, column)
        plain = by_centred = zero
        for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
            origin, of_group = load(shifts, group, column) + load(terms, 0, column), zero
            for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                point = rows.source[row]
                centred = load(values, point, column) - origin
                passed = if_beats(multiply_add(centred, scale, bias), floor, load(grad, row - first, column), zero)
                of_group, by_centred = of_group + passed, multiply_add(passed, centred, by_centred)
                earlier = load(sheet, point, column) if rows.is_gathered else zero
                store(sheet, point, column, multiply_add(passed, scale, earlier))
            store(out.shifts, group, column, zero - of_group * scale)
            plain = plain + of_group
        store(out.sums, 2 * chunk, column, plain)
        store(out.sums, 2 * chunk + 1, column, by_centred)


@kernel
def _through_statistics(start: int, stop: int, rows: Rows, activation: Activation, line: Array, out: Gradients) -> None:
    """Each row also has the gradient copies * (line[0] + line[1] * centred)."""
    values, shifts, terms = activation
    for thread in range(start, stop):
        sheet = out.values[thread % len(out.values)]
        for group in range(rows.chunk_starts[out.starts[thread]], rows.chunk_starts[out.starts[thread + 1]]):
            for column in range(0, values.shape[1], LANES):
                origin = load(shifts, group, column) + load(terms, 0, column)
                constant, slope, total = load(line, 0, column), load(line, 1, column), load(out.shifts, group, column)
                for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                    point = rows.source[row]
                    own = multiply_add(load(values, point, column) - origin, slope, constant) * spread(rows.copies[row])
                    store(sheet, point, column, load(sheet, point, column) + own)
                    total = total - own
                store(out.shifts, group, column, total)


class Input:
    """A fused layer's hold on its activation, from the forward pass to the backward pass.

    Without a norm there is no ReLU either. The layer saves `values` and `shifts` itself, so that autograd frees them.
    """

    def __init__(
        self, rows: Rows, norm: nn.BatchNorm1d | None, values: Tensor, shifts: Tensor, gain: Tensor, bias: Tensor
    ) -> None:
        self.rows, self._has_batch_statistics = rows, norm is not None and norm.training
        moments = empty_moments(rows, len(gain))
        if self._has_batch_statistics:
            run_parallel(_measure, rows.chunks, rows, values, shifts, moments.flatten(0, 1))
        if norm is None:
            mean, self._inverse_std, floor = torch.zeros_like(gain), torch.ones_like(gain), -torch.inf
        else:
            (mean, self._inverse_std), floor = mean_and_inverse_std(norm, rows, moments), 0.0
        self._terms = torch.stack([mean, gain * self._inverse_std, bias, torch.full_like(bias, floor)])

    def activation(self, values: Tensor, shifts: Tensor) -> Activation:
        return Activation(values.detach().numpy(), shifts.detach().numpy(), self._terms.numpy())

    def empty_gradients(self, activation: Activation) -> Gradients:
        rows, threads, parts = self.rows, torch.get_num_threads(), len(self.rows.part_starts) - 1
        shares_clouds = rows.is_gathered and parts < min(threads, _MOST_SHEETS)
        threads = min(threads, _MOST_SHEETS if shares_clouds else parts)
        starts = np.arange(threads + 1) * (rows.chunks if shares_clouds else parts) // threads
        sheets = self._terms.new_empty((threads if shares_clouds else 1, *activation.values.shape))
        return Gradients(
            starts if shares_clouds else rows.part_starts[starts],
            (sheets.zero_() if rows.is_gathered else sheets).numpy(),
            np.empty_like(activation.shifts),
            np.empty((2 * rows.chunks, activation.values.shape[1]), np.float32),
        )

    def finish(self, activation: Activation, found: Gradients) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the values, the shifts, the gain and the bias, once `pass_back` has seen every chunk."""
        sums = found.sums.reshape(self.rows.chunks, 2, -1).sum(axis=0, dtype=np.float64)
        grad_bias, by_centred = torch.from_numpy(sums).float()
        grad_gain = by_centred * self._inverse_std
        if self._has_batch_statistics:
            line = torch.stack([grad_bias, grad_gain * self._inverse_std]) * self._terms[1] / -self.rows.total
            run_parallel(_through_statistics, len(found.starts) - 1, self.rows, activation, line, found)
        sheets = torch.from_numpy(found.values)
        grad_values = sheets[0] if len(sheets) == 1 else sheets.sum(dim=0)
        return grad_values, torch.from_numpy(found.shifts), grad_gain, grad_bias
