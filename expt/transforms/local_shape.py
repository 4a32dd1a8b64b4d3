"""What each point's nearest neighbours look like: a line, a plane or a volume (Weinmann et al., 2015)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from expt._base.validation import PositiveAmount, Range
from expt.errors import ConfigError
from expt.ops import knn
from expt.transforms.points import Cloud, Points, PointTransform

_AT_ONCE = 4096  # points whose neighbours stay in the cache
_ENTRIES = list(itertools.combinations_with_replacement(range(3), 2))


def _eigenvalues(xx: Points, xy: Points, xz: Points, yy: Points, yz: Points, zz: Points) -> Points:
    """(3, ...), the largest first, in closed form (Smith, 1961). LAPACK takes longer than the search for neighbours."""
    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    spread = np.sqrt((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6)
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    angle = np.arccos(np.clip(determinant / (2 * spread**3 + 1e-300), -1, 1)) / 3
    values: Points = mean + 2 * spread * np.cos(angle + np.array([[0], [-1], [1]]) * (2 * np.pi / 3))
    return values.clip(min=0)


@dataclass(frozen=True)
class AddLocalShape(PointTransform):
    """Append five numbers to `x` for each of `counts`, which describe the point and its nearest neighbours.

    They are the logarithms of the deviations along the three principal axes, the share of the variance that is along
    z, and how far the neighbours lie above the point. Moving the cloud, or turning it about z, changes none of them.

    Args:
        counts: The sizes of the neighbourhoods.
        noise: In the cloud's units. Deviations below it hardly count.
    """

    counts: Sequence[Annotated[int, Range(at_least=3, at_most=256)]] = (8, 24)
    noise: PositiveAmount = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.counts:
            raise ConfigError("counts needs at least one size of neighbourhood, such as [8,24].")

    def _described(self, offsets: Points) -> Points:
        """(5, points) from (3, neighbours, points)."""
        mean = offsets.mean(axis=1)
        entries = [np.einsum("kp,kp->p", offsets[i], offsets[j]) / offsets.shape[1] for i, j in _ENTRIES]
        entries = [each - mean[i] * mean[j] for each, (i, j) in zip(entries, _ENTRIES, strict=True)]
        variances = _eigenvalues(*entries)
        total = variances.sum(axis=0) + self.noise**2
        sizes = 0.8 * np.log1p(np.sqrt(variances) / self.noise) - 2
        return np.vstack([sizes, 4 * entries[-1] / total - 1, 2 * mean[2] / np.sqrt(total)])

    def change(self, cloud: Cloud) -> Cloud:
        pos = cloud["pos"][:, :3]
        local = torch.from_numpy((pos - np.median(pos, axis=0)).astype(np.float32))[None]
        nearest = knn(local, local, min(max(self.counts), len(pos)))[0].numpy()
        axes, shape = np.ascontiguousarray(pos.T, np.float64), np.empty((len(pos), 5 * len(self.counts)), pos.dtype)
        for start in range(0, len(pos), _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            offsets = axes.take(np.ascontiguousarray(nearest[rows].T), axis=1) - axes[:, None, rows]
            shape[rows] = np.vstack([self._described(offsets[:, :count]) for count in self.counts]).T
        return {"x": np.hstack([cloud["x"], shape]) if "x" in cloud else shape}
