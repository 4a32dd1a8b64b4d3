"""The kernels on voxels: their neighbours, a convolution and its weight's gradient, and attention within patches.

The convolution needs no gathered copy of the features. Both its products go through the pairs block by block. A block's
voxels lie close together, so all its taps find their rows in the cache. Every sum has one thread and a fixed order, so
the number of threads does not change a bit of the result.

Attention runs forwards only; torch's kernel is made for wider heads than the usual 16 here. Each lane is a query, so no
step reduces across lanes. Scores are raised while they are still in registers, before their maximum is known: a softmax
needs that only to stay within float32's range, so only queries that leave it go again.
"""

import math

import numpy as np
import torch
from torch import Tensor

from expt.ops.cpu.compiling import Array, kernel, run_on_team
from expt.ops.cpu.vectors import (
    LANES,
    LINE,
    ROWS,
    add_along_row,
    add_gathered,
    filled,
    largest,
    load,
    multiply_add,
    powers_of_two,
    prefetch,
    scratch,
    spread,
    spread_element,
    store,
)

_PAIRS = 96  # that the weight's gradient takes at once
_KEYS = 8 * ROWS  # whose weights wait in the cache for the values
_LEAST, _MOST = -30, 60  # that a query's highest score may be, as a power of two
_HIGHEST, _TOTAL, _SHIFT = range(3)  # rows of a state
Head = tuple[int, ...]  # as long as a head is wide, which makes that a constant of the compiled loops


@kernel
def _search(start: int, stop: int, keys: Array, shifts: Array, size: int, found: Array, counts: Array) -> None:
    """Find the neighbours at each shift, all below zero. In sorted keys they ascend too, so one pass finds them.

    The work is shared by lines of `size` taps along z, whose keys follow one another.
    """
    for line in range(start, stop):
        first = line * size
        taps, place = min(size, len(shifts) - first), 0
        found[first : first + taps] = -1
        for voxel in range(len(keys)):
            lowest = keys[voxel] + shifts[first]
            while keys[place] < lowest:
                place += 1
            other = place
            while keys[other] < lowest + taps:
                found[first + keys[other] - lowest, voxel] = other
                other += 1
        for tap in range(first, first + taps):
            count = 0
            for voxel in range(len(keys)):
                count += found[tap, voxel] >= 0
            counts[tap] = count


@kernel
def _collect(start: int, stop: int, found: Array, ends: Array, block: int, pairs: Array, bounds: Array) -> None:
    """Write each tap's pairs and, turned round, those of the opposite tap."""
    sources, targets = pairs[0], pairs[1]
    for tap in range(start, stop):
        opposite, first, voxel = len(ends) - 1 - tap, ends[tap - 1] if tap else 0, 0
        place, there = first, ends[opposite - 1]
        while place < ends[tap]:  # without a branch, which would be mispredicted for every third voxel
            sources[np.uintp(place)], targets[np.uintp(place)] = found[tap, np.uintp(voxel)], voxel
            place += found[tap, np.uintp(voxel)] >= 0
            voxel += 1
        for pair in range(place - first):
            mirrored, own = np.uintp(there + pair), np.uintp(first + pair)
            sources[mirrored], targets[mirrored] = targets[own], sources[own]
        for edge in range(bounds.shape[1]):
            bounds[tap, edge] = first + np.searchsorted(targets[first:place], edge * block)
            bounds[opposite, edge] = there + np.searchsorted(sources[first:place], edge * block)


def neighbour_pairs(keys: Tensor, shifts: Tensor, size: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find the sources, targets and bounds of a kernel map. `shifts` are those of the taps before the middle one."""
    half, voxels = len(shifts), len(keys)
    found, counts = torch.empty((half, voxels), dtype=torch.int32), torch.empty(half, dtype=torch.long)
    run_on_team(_search, -(-half // size), keys, shifts, size, found, counts)
    ends = torch.cat([counts, torch.tensor([voxels]), counts.flip(0)]).cumsum(0)
    pairs = torch.empty((2, int(ends[-1])), dtype=torch.int32)
    edges, middle = torch.arange(0, voxels + block, block), int(ends[half]) - voxels
    bounds = torch.empty((len(ends), len(edges)), dtype=torch.long)
    pairs[:, middle : middle + voxels] = torch.arange(voxels, dtype=torch.int32)
    bounds[half] = middle + edges.clamp(max=voxels)
    run_on_team(_collect, half, found, ends, block, pairs, bounds)
    return pairs[0], pairs[1], bounds


def _padded(width: int) -> int:
    return -(-width // LANES) * LANES


@kernel
def _pack_weight(start: int, stop: int, weight: Array, transposed: bool, panels: Array) -> None:
    """Lay the weight out so that `panels[panel, tap]` is a tap's (inputs, LANES) matrix, for LANES of the outputs."""
    taps, depth = panels.shape[1:3]
    for item in range(start, stop):
        panel, tap = divmod(item, taps)
        first, matrix = panel * LANES, panels[panel, tap]
        lanes = min(LANES, weight.shape[2 if transposed else 0] - first)
        if lanes < LANES:
            matrix[:] = 0
        if transposed:
            for k in range(depth):
                for lane in range(lanes):
                    matrix[k, lane] = weight[k, tap, np.uintp(first + lane)]
        else:
            for lane in range(lanes):
                for k in range(depth):
                    matrix[k, lane] = weight[np.uintp(first + lane), tap, k]


@kernel
def _convolve(
    start: int,
    stop: int,
    x: Array,
    panels: Array,
    sources: Array,
    targets: Array,
    bounds: Array,
    middle: int,
    out: Array,
) -> None:
    """Add the convolution to `out`; or, given a `middle` tap that reaches every row, begin with that and overwrite."""
    taps, depth = len(bounds), x.shape[1]
    for item in range(start, stop):
        block, panel = divmod(item, len(panels) // (taps * depth))
        column = panel * LANES
        for step in range(taps):
            tap, is_first = (step + middle) % taps if middle >= 0 else step, middle >= 0 and step == 0
            top, last = (panel * taps + tap) * depth, bounds[tap, block + 1] - 1
            for first in range(bounds[tap, block], last + 1, ROWS):
                for i in range(ROWS):
                    for line in range(0, LANES, LINE):
                        prefetch(out, targets[np.uintp(min(first + i, last))], column + line)
                sums = filled(spread(0))
                for k in range(depth):
                    sums = add_gathered(sums, x, sources, first, last, k, load(panels, top + k, 0))
                for i in range(ROWS):
                    if first + i <= last:
                        row = targets[np.uintp(first + i)]
                        store(out, row, column, sums[i] if is_first else load(out, row, column) + sums[i])


def convolve(
    x: Tensor, weight: Tensor, transposed: bool, sources: Tensor, targets: Tensor, bounds: Tensor, rows: int
) -> Tensor:
    """Convolve `x` with a `weight` of (outputs, taps, inputs), or the other way round if `transposed`."""
    width, taps = weight.shape[2 if transposed else 0], len(bounds)
    panels = x.new_empty((_padded(width) // LANES, taps, x.shape[1], LANES))
    # Tensor.numpy would forbid resizing the weight's memory, which is how FSDP frees it.
    run_on_team(_pack_weight, len(panels) * taps, np.from_dlpack(weight.detach().contiguous()), transposed, panels)
    middle = taps // 2 if bounds[taps // 2, -1] - bounds[taps // 2, 0] == rows else -1
    out = (x.new_zeros if middle < 0 else x.new_empty)((rows, _padded(width)))
    tiles = np.repeat(((np.diff(bounds.numpy()) + ROWS - 1) // ROWS).sum(0), len(panels))  # of each block's panels
    run_on_team(_convolve, tiles, x.contiguous(), panels.view(-1, LANES), sources, targets, bounds, middle, out)
    return out if width == out.shape[1] else out[:, :width].contiguous()


@kernel
def _gather(matrix: Array, rows: Array, first: int, count: int, into: Array) -> None:
    whole = matrix.shape[1] - matrix.shape[1] % LANES
    for i in range(count):
        row = rows[np.uintp(first + i)]
        for column in range(0, whole, LANES):
            store(into, i, column, load(matrix, row, column))
        for column in range(whole, matrix.shape[1]):
            into[i, column] = matrix[row, column]


@kernel
def _correlate(
    start: int, stop: int, a: Array, a_rows: Array, b: Array, b_rows: Array, bounds: Array, owners: Array, out: Array
) -> None:
    """Add `a[a_rows].T @ b[b_rows]` for each tap whose owner is in the range. `out` has the taps side by side."""
    height, width = a.shape[1], out.shape[1] // len(bounds)
    left, right = scratch(_PAIRS, height), scratch(_PAIRS, width)
    for block in range(bounds.shape[1] - 1):
        for tap in range(len(bounds)):
            if not start <= owners[tap] < stop:
                continue
            for first in range(bounds[tap, block], bounds[tap, block + 1], _PAIRS):
                count = min(_PAIRS, bounds[tap, block + 1] - first)
                _gather(a, a_rows, first, count, left)
                _gather(b, b_rows, first, count, right)
                for column in range(0, width, LANES):
                    place = tap * width + column
                    for top in range(0, height, ROWS):
                        for i in range(min(ROWS, height - top)):
                            for line in range(0, LANES, LINE):
                                prefetch(out, top + i, place + line)
                        sums = filled(spread(0))
                        for pair in range(count):
                            sums = add_along_row(sums, left, pair, top, load(right, pair, column))
                        for i in range(ROWS):
                            if top + i < height:
                                store(out, top + i, place, load(out, top + i, place) + sums[i])


def _deal(bounds: Tensor, threads: int) -> Array:
    """Give each tap a thread, such that all have about as many pairs."""
    pairs = (bounds[:, -1] - bounds[:, 0]).numpy()
    owners, loads = np.empty_like(pairs), [0] * threads
    for tap in np.argsort(-pairs):
        owners[tap] = thread = loads.index(min(loads))
        loads[thread] += pairs[tap]
    return owners


def weight_gradient(x: Tensor, gradient: Tensor, sources: Tensor, targets: Tensor, bounds: Tensor) -> Tensor:
    """Compute the weight's gradient (outputs, taps, inputs) from that of the outputs."""
    inputs, outputs, threads = x.shape[1], gradient.shape[1], min(torch.get_num_threads(), len(bounds))
    if inputs * _padded(outputs) < outputs * _padded(inputs):  # a stem's few inputs would leave most lanes empty
        return weight_gradient(gradient, x, targets, sources, bounds).permute(2, 1, 0).contiguous()
    out = x.new_zeros((outputs, len(bounds), _padded(inputs)))
    operands = gradient.contiguous(), targets, x.contiguous(), sources
    run_on_team(_correlate, threads, *operands, bounds, _deal(bounds, threads), out.flatten(1))
    return out[..., :inputs].contiguous()


@kernel
def _mix(head: Head, size: int, queries: Array, keys: Array, values: Array, work: tuple[Array, ...]) -> None:
    """Write the weighted sums of the values to `mixed`, and the highest score and the weights' total to `state`."""
    width, (is_key, weights, mixed, state) = len(head), work
    highest, total = spread(-np.inf), spread(0)
    for k in range(width):
        store(mixed, k, 0, spread(0))
    for first in range(0, size, _KEYS):
        count = min(_KEYS, size - first)
        for top in range(0, count, ROWS):
            sums, place = filled(load(state, _SHIFT, 0)), (first + top) * width
            for k in range(width):
                sums = add_along_row(sums, keys, 0, place + k * ROWS, load(queries, 0, k * LANES))
            highest, raised = largest(sums, highest), powers_of_two(sums)
            for i in range(ROWS):
                total = multiply_add(raised[i], spread_element(is_key, 0, first + top + i), total)
                store(weights, 0, (top + i) * LANES, raised[i])
        for top in range(0, width, ROWS):
            sums = filled(spread(0))
            for key in range(count):
                sums = add_along_row(sums, values, top // ROWS, (first + key) * ROWS, load(weights, 0, key * LANES))
            for i in range(ROWS):
                store(mixed, top + i, 0, load(mixed, top + i, 0) + sums[i])
    store(state, _HIGHEST, 0, highest)
    store(state, _TOTAL, 0, total)


@kernel
def _pack_patch(head: Head, qkv: Array, column: int, rows: Array, keys: Array, values: Array, is_key: Array) -> None:
    """Lay keys and values out as tiles read them. Copies fill the last tile, and leave its maximum as it is."""
    width, channels = len(head), qkv.shape[1] // 3
    for key in range(len(rows) + -len(rows) % ROWS):
        row, place = np.uintp(rows[min(key, len(rows) - 1)]), key // ROWS * ROWS * width + key % ROWS
        is_key[0, key] = key < len(rows)
        for k in range(width):
            keys[0, np.uintp(place + k * ROWS)] = qkv[row, np.uintp(channels + column + k)]
            values[k // ROWS, np.uintp(key * ROWS + k % ROWS)] = qkv[row, np.uintp(2 * channels + column + k)]


@kernel
def _attend(start: int, stop: int, head: Head, qkv: Array, order: Array, spans: Array, out: Array) -> None:
    width, room = len(head), (spans[:, 2] - spans[:, 0]).max() + ROWS
    scale = np.float32(math.log2(math.e) / math.sqrt(width))
    queries, keys, values = scratch(1, width * LANES), scratch(1, room * width), scratch(width // ROWS, room * ROWS)
    is_key, mixed, state = scratch(1, room), scratch(width, LANES), scratch(3, LANES)
    work = is_key, scratch(1, _KEYS * LANES), mixed, state
    for item in range(start, stop):
        patch, column = divmod(item * width, out.shape[1])
        first_key, first_query, end = spans[patch]
        _pack_patch(head, qkv, column, order[first_key:end], keys, values, is_key)
        for first in range(first_query, end, LANES):
            for lane in range(LANES):
                row = np.uintp(order[min(first + lane, end - 1)])
                for k in range(width):
                    queries[0, k * LANES + lane] = scale * qkv[row, np.uintp(column + k)]
            store(state, _SHIFT, 0, spread(0))
            _mix(head, end - first_key, queries, keys, values, work)
            strays = 0
            for lane in range(LANES):
                strays += not _LEAST <= state[_HIGHEST, lane] <= _MOST
            if strays:
                store(state, _SHIFT, 0, spread(0) - load(state, _HIGHEST, 0))
                _mix(head, end - first_key, queries, keys, values, work)
            for lane in range(min(LANES, end - first)):
                row, share = np.uintp(order[first + lane]), np.float32(1) / state[_TOTAL, lane]
                for k in range(width):
                    out[row, np.uintp(column + k)] = mixed[k, lane] * share


def attend(qkv: Tensor, order: Tensor, spans: Tensor) -> Tensor:
    """Attend within spans (first key, first query, end) of `order`. `qkv` is (rows, 3, heads, width)."""
    rows, _, heads, width = qkv.shape
    out = qkv.new_empty((rows, heads, width))
    first_key, first_query, end = spans.numpy().T
    scores = np.repeat((end - first_key) * (end - first_query + LANES), heads)  # packing costs as LANES queries do
    run_on_team(_attend, scores, (0,) * width, qkv.flatten(1).contiguous(), order, spans, out.flatten(1))
    return out
