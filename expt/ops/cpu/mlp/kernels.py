"""The kernels of the fused layers, and the groups and chunks of rows that they work on.

A neighbourhood is a group of distinct rows, and a chunk is a run of groups that fits the cache. Ball query pads with
copies of the first hit. A copy changes no maximum, so it is dropped, and the row that it copied counts several times in
BatchNorm's statistics. That is the same function.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expt.ops.cpu.compiling import Array, kernel
from expt.ops.cpu.vectors import LANES, if_beats, load, multiply, multiply_add, scratch, spread, spread_element, store

_CHUNK_ROWS = 132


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
def _span(rows: Rows, chunk: int) -> tuple[int, int]:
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

    @property
    def threads(self) -> int:
        return len(self.starts) - 1


@kernel
def _activate(rows: Rows, chunk: int, activation: Activation, out: Array) -> None:
    values, shifts, terms = activation
    first = _span(rows, chunk)[0]
    for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
        for column in range(0, values.shape[1], LANES):
            origin = load(shifts, group, column) + load(terms, 0, column)
            scale, bias, floor = load(terms, 1, column), load(terms, 2, column), load(terms, 3, column)
            for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                value = multiply_add(load(values, rows.source[row], column) - origin, scale, bias)
                store(out, row - first, column, if_beats(value, floor, value, floor))


@kernel
def _pass_back(rows: Rows, chunk: int, activation: Activation, grad: Array, thread: int, out: Gradients) -> None:
    """Take a chunk's gradient through the ReLU and the norm's terms to the points."""
    values, shifts, terms = activation
    first, sheet, zero = _span(rows, chunk)[0], out.values[thread % len(out.values)], spread(0)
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
def _measure(rows: Rows, chunk: int, panel: Array, moments: Array, column: int) -> None:
    """Enter one panel of a chunk in `moments`."""
    first, count = _span(rows, chunk)
    base, plain, squared = load(panel, 0, 0), spread(0), spread(0)
    for row in range(count):
        offset = load(panel, row, 0) - base
        weighted = offset * spread(rows.copies[first + row])
        plain, squared = plain + weighted, multiply_add(weighted, offset, squared)
    store(moments, 3 * chunk, column, base)
    store(moments, 3 * chunk + 1, column, plain)
    store(moments, 3 * chunk + 2, column, squared)


@kernel
def add_up(rows: Rows, moments: Array, sums: Array) -> None:
    """Add up the chunks' moments in float64 and in a fixed order, however the threads shared them."""
    for chunk in range(len(moments) // 3):
        first, count = _span(rows, chunk)
        weight = float(rows.copies[first : first + count].sum())
        for c in range(moments.shape[1]):
            base, plain = np.float64(moments[3 * chunk, c]), moments[3 * chunk + 1, c]
            sums[0, c] += plain + weight * base
            sums[1, c] += moments[3 * chunk + 2, c] + base * (2.0 * plain + weight * base)


@kernel
def statistics_forward(start: int, stop: int, rows: Rows, values: Array, shifts: Array, moments: Array) -> None:
    panel = np.empty((rows.capacity, LANES), np.float32)
    for chunk in range(start, stop):
        first = _span(rows, chunk)[0]
        for column in range(0, values.shape[1], LANES):
            for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
                shift = load(shifts, group, column)
                for row in range(rows.group_starts[group], rows.group_starts[group + 1]):
                    store(panel, row - first, 0, load(values, rows.source[row], column) - shift)
            _measure(rows, chunk, panel, moments, column)


@kernel
def statistics_backward(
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


@kernel
def linear_forward(
    start: int, stop: int, rows: Rows, activation: Activation, panels: Array, out: Array, moments: Array
) -> None:
    inputs, outputs = activation.values.shape[1], out.shape[1]
    x, y = scratch(rows.capacity, inputs), scratch(rows.capacity, LANES)
    for chunk in range(start, stop):
        first, count = _span(rows, chunk)
        _activate(rows, chunk, activation, x)
        for column in range(0, outputs, LANES):
            multiply(x, count, inputs, panels, column // LANES * inputs, 0, y, 0, False)
            for row in range(count):
                store(out, first + row, column, load(y, row, 0))
            _measure(rows, chunk, y, moments, column)


@kernel
def _whole_gradient(rows: Rows, chunk: int, y: Array, grad: Array, line: Array, out: Array) -> None:
    first, count = _span(rows, chunk)
    for row in range(first, first + count):
        copies = spread(rows.copies[row])
        for column in range(0, y.shape[1], LANES):
            centred = load(y, row, column) - load(line, 0, column)
            through_statistics = multiply_add(centred, load(line, 2, column), load(line, 1, column))
            store(out, row - first, column, multiply_add(through_statistics, copies, load(grad, row, column)))


@kernel
def linear_backward(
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
            count = _span(rows, chunk)[1]
            _activate(rows, chunk, activation, x)
            _whole_gradient(rows, chunk, y, grad, line, grad_y)
            for column in range(0, inputs, LANES):
                multiply(grad_y, count, outputs, panels, column // LANES * outputs, 0, grad_x, column, False)
                multiply(grad_y.T, outputs, count, x, 0, column, grad_weights[thread], column, True)
            _pass_back(rows, chunk, activation, grad_x, thread, out)


@kernel
def _pool(rows: Rows, chunk: int, y: Array, y_column: int, top: Array, winners: Array, column: int) -> None:
    """Find one panel of each group's maximum, and the row in the chunk, as a float, that first has it."""
    first, one = _span(rows, chunk)[0], spread(1)
    for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
        low = rows.group_starts[group] - first
        best, winner, number = load(y, low, y_column), spread(low), spread(low)
        for row in range(low + 1, rows.group_starts[group + 1] - first):
            value, number = load(y, row, y_column), number + one
            best, winner = if_beats(value, best, value, best), if_beats(value, best, number, winner)
        store(top, group, column, best)
        store(winners, group, column, winner)


@kernel
def max_forward(start: int, stop: int, rows: Rows, activation: Activation, top: Array, winners: Array) -> None:
    x = scratch(rows.capacity, top.shape[1])
    for chunk in range(start, stop):
        _activate(rows, chunk, activation, x)
        for column in range(0, top.shape[1], LANES):
            _pool(rows, chunk, x, column, top, winners, column)


@kernel
def max_backward(
    start: int, stop: int, rows: Rows, activation: Activation, grad: Array, winners: Array, out: Gradients
) -> None:
    grad_x = scratch(rows.capacity, grad.shape[1])
    for thread in range(start, stop):
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            grad_x.fill(0)
            for group in range(rows.chunk_starts[chunk], rows.chunk_starts[chunk + 1]):
                for c in range(grad.shape[1]):
                    grad_x[np.int64(winners[group, c]), c] = grad[group, c]
            _pass_back(rows, chunk, activation, grad_x, thread, out)


class Winners(NamedTuple):
    rows: Array  # (groups, outputs)
    grad: Array  # (groups, outputs) of y
    panels: Array  # of W
    grad_panels: Array  # of W, for each thread


class Share(NamedTuple):
    """The statistics' share of a row's gradient, which is copies * (constant + (x - mean) @ square)."""

    apply: bool  # not with running statistics
    terms: Array  # (2, inputs): the mean and the constant
    square: Array  # in panels
    grams: Array  # for each thread, the upper triangle of the sum of copies * outer(x - mean, x - mean)


@kernel
def linear_max_forward(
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
        first, count = _span(rows, chunk)
        _activate(rows, chunk, activation, x)
        for column in range(0, top.shape[1], LANES):
            multiply(x, count, inputs, panels, column // LANES * inputs, 0, y, 0, False)
            _pool(rows, chunk, y, 0, top, winners, column)
            if measures:
                _measure(rows, chunk, y, moments, column)
        if not measures:
            continue
        for column in range(0, inputs, LANES):
            total = spread(0)
            for row in range(count):
                total = multiply_add(load(x, row, column), spread(rows.copies[first + row]), total)
            store(totals, chunk, column, total)


@kernel
def _through_statistics(
    rows: Rows, chunk: int, x: Array, share: Share, centred: Array, gram: Array, grad_x: Array
) -> None:
    (first, count), terms, inputs = _span(rows, chunk), share.terms, share.terms.shape[1]
    for row in range(count):
        root = spread(np.sqrt(rows.copies[first + row]))
        for column in range(0, inputs, LANES):
            store(centred, row, column, (load(x, row, column) - load(terms, 0, column)) * root)
    for column in range(0, inputs, LANES):
        multiply(centred.T, column + LANES, count, centred, 0, column, gram, column, True)
        multiply(centred, count, inputs, share.square, column // LANES * inputs, 0, grad_x, column, False)
    for row in range(count):
        root = spread(np.sqrt(rows.copies[first + row]))
        for column in range(0, inputs, LANES):
            store(grad_x, row, column, multiply_add(load(terms, 1, column), root, load(grad_x, row, column)) * root)


@kernel
def _to_winners(rows: Rows, chunk: int, x: Array, winners: Winners, grad_panels: Array, grad_x: Array) -> None:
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
def linear_max_backward(
    start: int, stop: int, rows: Rows, activation: Activation, winners: Winners, share: Share, out: Gradients
) -> None:
    inputs = activation.values.shape[1]
    x, centred, grad_x = scratch(rows.capacity, inputs), scratch(rows.capacity, inputs), scratch(rows.capacity, inputs)
    for thread in range(start, stop):
        for chunk in range(out.starts[thread], out.starts[thread + 1]):
            _activate(rows, chunk, activation, x)
            if share.apply:
                _through_statistics(rows, chunk, x, share, centred, share.grams[thread], grad_x)
            else:
                grad_x.fill(0)
            _to_winners(rows, chunk, x, winners, winners.grad_panels[thread], grad_x)
            _pass_back(rows, chunk, activation, grad_x, thread, out)
