"""Attention within patches, forwards only. torch's kernel is made for wider heads than the usual 16 here.

Each lane is a query, so no step reduces across lanes. Scores are raised while they are still in registers, before their
maximum is known: a softmax needs that only to stay within float32's range, so only queries that leave it go again.
"""

import math

import numpy as np
from torch import Tensor

from expt.ops.cpu.threads import Array, kernel, run_on_team
from expt.ops.cpu.vectors import (
    LANES,
    ROWS,
    add_along_row,
    filled,
    largest,
    load,
    multiply_add,
    powers_of_two,
    scratch,
    spread,
    spread_element,
    store,
)

_KEYS = 8 * ROWS  # whose weights wait in the cache for the values
_LEAST, _MOST = -30, 60  # that a query's highest score may be, as a power of two
_HIGHEST, _TOTAL, _SHIFT = range(3)  # rows of a state
Head = tuple[int, ...]  # as long as a head is wide, which makes that a constant of the compiled loops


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
def _pack(head: Head, qkv: Array, column: int, rows: Array, keys: Array, values: Array, is_key: Array) -> None:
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
        _pack(head, qkv, column, order[first_key:end], keys, values, is_key)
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
