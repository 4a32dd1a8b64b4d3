"""BatchNorm's bookkeeping, for kernels that sum the batch themselves."""

import numpy as np
import torch
from torch import Tensor, nn

from expt.ops.cpu.mlp.rows import Rows, span
from expt.ops.cpu.mlp.vectors import load, multiply_add, spread, store
from expt.ops.cpu.threads import Array, kernel


def empty_moments(rows: Rows, channels: int) -> Tensor:
    """For each chunk: its first row, and its sum and sum of squares measured from that, so that float32 is enough."""
    return torch.empty((rows.chunks, 3, channels), dtype=torch.float32)


@kernel
def measure(rows: Rows, chunk: int, panel: Array, moments: Array, column: int) -> None:
    """Enter one panel of a chunk in `moments` (chunks * 3, channels)."""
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
    """In float64 and in a fixed order, so that the result does not depend on how threads shared the chunks."""
    for chunk in range(len(moments)):
        first, count = span(rows, chunk)
        weight = float(rows.copies[first : first + count].sum())
        for c in range(moments.shape[2]):
            base, plain = np.float64(moments[chunk, 0, c]), moments[chunk, 1, c]
            sums[0, c] += plain + weight * base
            sums[1, c] += moments[chunk, 2, c] + base * (2.0 * plain + weight * base)


def mean_and_inverse_std(norm: nn.BatchNorm1d, rows: Rows, moments: Tensor) -> tuple[Tensor, Tensor]:
    """What `norm` normalises with, as wide as `moments`. In training, its running statistics move as in torch."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        sums = torch.zeros((2, moments.shape[2]), dtype=torch.float64)
        _add_up(rows, moments.numpy(), sums.numpy())
        mean, mean_square = sums[:, : len(mean)] / rows.total
        variance = (mean_square - mean * mean).clamp(min=0)
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.float(), momentum)
        norm.running_var.lerp_((variance * rows.total / (rows.total - 1)).float(), momentum)
    found = torch.zeros((2, moments.shape[2]), dtype=torch.float32)
    found[0, : len(mean)], found[1, : len(mean)] = mean, torch.rsqrt(variance + norm.eps)
    return found[0], found[1]
