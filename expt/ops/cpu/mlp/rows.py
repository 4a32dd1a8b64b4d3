"""The rows that the fused layers work on: their groups and chunks, their activation, and their statistics.

A neighbourhood is a group of distinct rows, and a chunk is a run of groups that fits the cache. Ball query pads with
copies of the first hit. A copy changes no maximum, so it is dropped, and the row that it copied counts several times in
BatchNorm's statistics. That is the same function.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from expt.ops.cpu.threads import Array, as_arrays, kernel, run_on_team
from expt.ops.cpu.vectors import LANES, if_beats, load, multiply_add, spread, store

_CHUNK_ROWS = 132
_MOST_SHEETS = 8  # threads that share one cloud each need a copy of its gradients


class Rows(NamedTuple):
    source: Array  # (rows,) the point behind each row, numbered through the whole batch
    copies: Array  # (rows,) how many times each row counts
    group_starts: Array  # (groups + 1,) in rows
    chunk_starts: Array  # (chunks + 1,) in groups
    part_starts: Array  # (parts + 1,) in chunks; two parts never read the same point
    capacity: int  # no chunk has more rows
    total: int  # the sum of `copies`
    is_gathered: bool  # otherwise each row has a point of its own

    @property
    def groups(self) -> int:
        return len(self.group_starts) - 1

    @property
    def chunks(self) -> int:
        return len(self.chunk_starts) - 1

    def in_order(self) -> "Rows":
        """Describe the input of a later layer, which has each of these rows once."""
        source = np.arange(len(self.source))
        return self._replace(source=source, part_starts=np.arange(self.chunks + 1), is_gathered=False)


@kernel
def span(rows: Rows, chunk: int) -> tuple[int, int]:
    """Return the first row of a chunk, and how many it has."""
    first = rows.group_starts[rows.chunk_starts[chunk]]
    return first, rows.group_starts[rows.chunk_starts[chunk + 1]] - first


@kernel
def _fill(found: Array, size: int, rows: Rows) -> tuple[int, int]:
    clouds, centres, count = found.shape
    row = chunks = room = 0
    for cloud in range(clouds):
        rows.part_starts[cloud], room = chunks, 0
        for centre in range(centres):
            first, group = row, cloud * centres + centre
            for k in range(count):
                if k and found[cloud, centre, k] == found[cloud, centre, 0]:
                    break
                rows.source[row], rows.copies[row] = cloud * size + found[cloud, centre, k], 1
                row += 1
            rows.group_starts[group] = first
            rows.copies[first] += count - (row - first)
            if row - first > room:
                rows.chunk_starts[chunks], chunks, room = group, chunks + 1, rows.capacity
            room -= row - first
    rows.group_starts[-1], rows.chunk_starts[chunks], rows.part_starts[-1] = row, clouds * centres, chunks
    return row, chunks


def from_ball_query(found: Array, size: int) -> Rows:
    """Group the rows that `ball_query` has found in clouds of `size` points."""
    clouds, centres, count = found.shape
    group_starts, chunk_starts = np.empty((2, clouds * centres + 1), np.int64)
    source, copies = np.empty(found.size, np.int64), np.empty(found.size, np.float32)
    part_starts, capacity = np.empty(clouds + 1, np.int64), max(_CHUNK_ROWS, count)
    rows = Rows(source, copies, group_starts, chunk_starts, part_starts, capacity, found.size, is_gathered=True)
    used, chunks = _fill(found, size, rows)
    return rows._replace(source=source[:used], copies=copies[:used], chunk_starts=chunk_starts[: chunks + 1])


def from_whole_clouds(sizes: Sequence[int]) -> tuple[Rows, list[int]]:
    """Cut each cloud into groups of one chunk, and count the groups of each."""
    ends = np.cumsum(sizes)
    cuts = [np.arange(end - size, end, _CHUNK_ROWS) for end, size in zip(ends, sizes, strict=True)]
    starts, total = np.concatenate([*cuts, ends[-1:]]), int(ends[-1])
    each = np.arange(len(starts))
    rows = Rows(np.arange(total), np.ones(total, np.float32), starts, each, each, _CHUNK_ROWS, total, False)
    return rows, [len(cut) for cut in cuts]


class Activation(NamedTuple):
    """A layer's input, relu(norm(values[source] - shifts[group])), made one chunk at a time and never stored."""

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
    """Collect the gradients of the values, the shifts and the terms, once `pass_back` has seen every chunk."""
    sums = found.sums.reshape(-1, 2, terms.shape[1]).sum(axis=0, dtype=np.float64)
    of_bias, of_scale = torch.from_numpy(sums).float()
    of_terms = torch.stack([-of_bias * terms[1], of_scale, of_bias, torch.zeros_like(of_bias)])
    return *of_values_and_shifts(found), of_terms


def empty_moments(rows: Rows, channels: int) -> Tensor:
    """Make room for each chunk's first row, and for its sum and sum of squares from there, where float32 suffices."""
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
    """Add up the chunks' moments in float64 and in a fixed order, however the threads shared them."""
    for chunk in range(len(moments) // 3):
        first, count = span(rows, chunk)
        weight = float(rows.copies[first : first + count].sum())
        for c in range(moments.shape[1]):
            base, plain = np.float64(moments[3 * chunk, c]), moments[3 * chunk + 1, c]
            sums[0, c] += plain + weight * base
            sums[1, c] += moments[3 * chunk + 2, c] + base * (2.0 * plain + weight * base)


def mean_and_variance(rows: Rows, moments: Tensor) -> Tensor:
    """Compute the rows' mean and variance as (2, channels). Each row counts as often as it has copies."""
    sums = np.zeros((2, moments.shape[1]))
    _add_up(rows, moments.numpy(), sums)
    mean, mean_square = sums / rows.total
    return torch.from_numpy(np.stack([mean, np.maximum(mean_square - mean * mean, 0)])).float()


def gradient_line(rows: Rows, statistics: Tensor, grad: Tensor) -> Tensor:
    """Compute the line by which `statistics` give a row y the gradient copies * (line[1] + line[2] * (y - line[0]))."""
    return torch.stack([statistics[0], grad[0] / rows.total, grad[1] * (2 / rows.total)])


@kernel
def _statistics_forward(start: int, stop: int, rows: Rows, values: Array, shifts: Array, moments: Array) -> None:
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
def _statistics_backward(
    start: int, stop: int, rows: Rows, values: Array, shifts: Array, line: Array, out: Gradients
) -> None:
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
        run_on_team(_statistics_forward, rows.chunks, rows, values, shifts, moments)
        ctx.rows, statistics = rows, mean_and_variance(rows, moments)
        ctx.save_for_backward(values, shifts, statistics)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, shifts, statistics = ctx.saved_tensors
        found, line = empty_gradients(ctx.rows, values), gradient_line(ctx.rows, statistics, grad)
        run_on_team(_statistics_backward, len(found.starts) - 1, ctx.rows, values, shifts, line, found)
        return None, *of_values_and_shifts(found)
