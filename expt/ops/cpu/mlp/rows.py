"""Neighbourhoods as groups of distinct rows, and runs of groups as chunks that fit the cache.

Ball query pads with copies of the first hit. A copy changes no maximum, so it is dropped, and the
row that it copied counts several times in BatchNorm's statistics. That is the same function.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expt.ops.cpu.threads import Array, kernel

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
        """For a later layer, whose input has these rows."""
        source = np.arange(len(self.source))
        return self._replace(source=source, part_starts=np.arange(self.chunks + 1), is_gathered=False)


@kernel
def span(rows: Rows, chunk: int) -> tuple[int, int]:
    """The first row of a chunk, and how many it has."""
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
    """`found` is the result of `ball_query` on clouds of `size` points."""
    clouds, centres, count = found.shape
    group_starts, chunk_starts = np.empty((2, clouds * centres + 1), np.int64)
    source, copies = np.empty(found.size, np.int64), np.empty(found.size, np.float32)
    part_starts, capacity = np.empty(clouds + 1, np.int64), max(_CHUNK_ROWS, count)
    rows = Rows(source, copies, group_starts, chunk_starts, part_starts, capacity, found.size, is_gathered=True)
    used, chunks = _fill(found, size, rows)
    return rows._replace(
        source=rows.source[:used], copies=rows.copies[:used], chunk_starts=rows.chunk_starts[: chunks + 1]
    )


def from_whole_clouds(sizes: Sequence[int]) -> tuple[Rows, list[int]]:
    """Each cloud cut into groups of one chunk, and how many groups each has."""
    ends = np.cumsum(sizes)
    cuts = [np.arange(end - size, end, _CHUNK_ROWS) for end, size in zip(ends, sizes, strict=True)]
    starts, total = np.concatenate([*cuts, ends[-1:]]), int(ends[-1])
    each = np.arange(len(starts))
    rows = Rows(np.arange(total), np.ones(total, np.float32), starts, each, each, _CHUNK_ROWS, total, False)
    return rows, [len(cut) for cut in cuts]
