"""Scaling and clipping the gradient of one loss, whichever optimizers share it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from expt.dist.collectives import all_sum
from expt.dist.environment import rank, world_size
from expt.engine.optimizers import Optimizer

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class Clipping:
    """Clips the gradients of `optimizers` as one vector, apart from those of an optimizer with a limit of its own.

    Both methods first multiply the gradients by `factor`. They return the norms that these then have: that of the whole
    gradient, and those of each optimizer after the first.
    """

    def __init__(self, optimizers: Sequence[Optimizer], limit: float | None, norm_type: float) -> None:
        self._optimizers, self._norm_type = optimizers, norm_type
        self._sets: list[tuple[list[Optimizer], float | None]] = [
            ([each], each.clip_norm) for each in optimizers if each.clip_norm is not None
        ]
        if together := [each for each in optimizers if each.clip_norm is None]:
            self._sets.append((together, limit))

    def gradient_norms(self) -> list[Sequence[Tensor]]:
        """For each optimizer the norm of each gradient, on the device."""
        return [each.gradient_norms(self._norm_type) for each in self._optimizers]

    def _joined(self, norms: Sequence[float]) -> float:
        return math.hypot(*norms) if self._norm_type == 2 else float(np.linalg.norm([0.0, *norms], self._norm_type))

    def _of_all_shards(self, norm: float) -> float:
        of_ranks = torch.zeros(world_size(), dtype=torch.float64)
        of_ranks[rank()] = norm
        return self._joined(all_sum(of_ranks).tolist())

    def on_host(self, factor: float, gradient_norms: Sequence[Sequence[float]], keep_graph: bool) -> list[float]:
        """Scale and clip by the `gradient_norms` that the caller has read back."""
        norms = {}
        for optimizer, own in zip(self._optimizers, gradient_norms, strict=True):
            norm = self._joined(own)
            norms[optimizer] = factor * (self._of_all_shards(norm) if optimizer.is_sharded else norm)
        if keep_graph:  # second derivatives must see the factor
            for parameter in (parameter for each in self._optimizers for parameter in each.parameters):
                parameter.grad = None if parameter.grad is None else parameter.grad * factor
            factor = 1.0
        for members, limit in self._sets:
            share = 1.0
            if limit is not None:
                share = min(1.0, limit / (self._joined([norms[each] for each in members]) + _EPSILON))
            if factor * share != 1:
                for optimizer in members:
                    optimizer.scale_gradients(factor * share)
        of_each = list(norms.values())
        return [self._joined(of_each), *of_each[1:]]

    def _joined_on_device(self, norms: Sequence[Tensor]) -> Tensor:
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(list(norms)), self._norm_type)

    @torch.no_grad()
    def on_device(self, factor: Tensor) -> list[Tensor]:
        """Scale and clip with no wait for the device."""
        pairs = zip(self._optimizers, self.gradient_norms(), strict=True)
        norms = {optimizer: self._joined_on_device(own) * factor for optimizer, own in pairs}
        for members, limit in self._sets:
            scale = factor
            if limit is not None:
                norm = self._joined_on_device([norms[each] for each in members])
                scale = factor * (limit / (norm + _EPSILON)).clamp(max=1.0)
            for optimizer in members:
                optimizer.scale_gradients(scale.to(optimizer.parameters[0].dtype))
        of_each = list(norms.values())
        return [norm.float() for norm in (self._joined_on_device(of_each), *of_each[1:])]
