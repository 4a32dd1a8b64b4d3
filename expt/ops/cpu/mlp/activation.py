"""A layer's input, relu(norm(values[source] - shifts[group])), which is made one chunk at a time and never stored."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.vectors import LANES, if_beats, load, multiply_add, spread, store
from expt.ops.cpu.threads import Array, as_arrays, kernel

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


def activation_of(values: Tensor, shifts: Tensor, terms: Tensor) -> Activation:
    return Activation(*as_arrays(values, shifts, terms))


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
    """Take a chunk's gradient through the ReLU and the norm's terms to the points."""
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


def empty_gradients(rows: Rows, values: Tensor) -> Gradients:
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


def of_values_and_shifts(found: Gradients) -> tuple[Tensor, Tensor]:
    sheets = torch.from_numpy(found.values)
    return sheets[0] if len(sheets) == 1 else sheets.sum(dim=0), torch.from_numpy(found.shifts)


def of_activation(found: Gradients, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the values, the shifts and the terms, once `pass_back` has seen every chunk."""
    sums = found.sums.reshape(-1, 2, terms.shape[1]).sum(axis=0, dtype=np.float64)
    of_bias, of_scale = torch.from_numpy(sums).float()
    return *of_values_and_shifts(found), torch.stack(
        [-of_bias * terms[1], of_scale, of_bias, torch.zeros_like(of_bias)]
    )
