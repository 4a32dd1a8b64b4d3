"""Matrix products on rows that are in the cache, one panel of LANES columns at a time.

BLAS would need its operands in memory, and writing and reading them costs as much as multiplying them.
"""

import numpy as np
from torch import Tensor

from expt.ops.cpu.mlp.vectors import LANES, load, multiply_add, spread, spread_element, store
from expt.ops.cpu.threads import Array, kernel

TILE = 6  # rows multiplied at once; their sums fill twelve registers
_LINE = 16  # floats in a cache line


def in_panels(matrix: Tensor) -> Tensor:
    """(panels * rows, LANES): each panel's rows follow one another in memory."""
    return matrix.reshape(len(matrix), -1, LANES).transpose(0, 1).reshape(-1, LANES).contiguous()


def from_panels(panels: Tensor, rows: int) -> Tensor:
    return panels.view(-1, rows, LANES).transpose(0, 1).flatten(1)


@kernel
def scratch(rows: int, columns: int) -> Array:
    """Zeros with room for a last tile, either way round. The wider rows also spread a panel over the cache's sets."""
    size = (rows + TILE) * (columns + _LINE)
    room = np.zeros(size + _LINE, np.float32)
    skipped = -(np.int64(room.ctypes.data) // 4) % _LINE
    return room[skipped : skipped + size].reshape(rows + TILE, columns + _LINE)


@kernel
def multiply(
    a: Array, rows: int, depth: int, b: Array, first: int, column: int, out: Array, out_column: int, adds: bool
) -> None:
    """Write or add `a[:rows, :depth] @ b[first : first + depth]` for one panel. `a` and `out` must be scratch."""
    for row in range(0, rows, TILE):
        s0 = s1 = s2 = s3 = s4 = s5 = spread(0)
        for k in range(depth):
            factor = load(b, first + k, column)
            s0 = multiply_add(spread_element(a, row, k), factor, s0)
            s1 = multiply_add(spread_element(a, row + 1, k), factor, s1)
            s2 = multiply_add(spread_element(a, row + 2, k), factor, s2)
            s3 = multiply_add(spread_element(a, row + 3, k), factor, s3)
            s4 = multiply_add(spread_element(a, row + 4, k), factor, s4)
            s5 = multiply_add(spread_element(a, row + 5, k), factor, s5)
        sums = s0, s1, s2, s3, s4, s5
        for i in range(TILE):
            store(out, row + i, out_column, sums[i] + load(out, row + i, out_column) if adds else sums[i])
