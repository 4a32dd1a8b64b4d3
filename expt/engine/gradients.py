"""The gradients of a step: their norm, their scale and their clipping."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from expt.dist.collectives import all_sum
from expt.dist.launchers import rank, world_size
from expt.dist.shards import is_sharded, own_part
from expt.engine.settings import Settings


class Gradients:
    def __init__(self, parameters: Sequence[Tensor], settings: Settings, keep_graph: bool) -> None:
        self._parameters, self._keep_graph = parameters, keep_graph
        self._limit, self._norm_type = settings.clip_norm, settings.clip_norm_type
        self._is_sharded = is_sharded(parameters[0])

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _own(self) -> list[Tensor]:
        gradients = [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]
        return list(map(own_part, gradients)) if self._is_sharded else gradients

    def norms(self) -> Sequence[Tensor]:
        """Of each gradient, or of this rank's part of it, on the device."""
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in self._own()]
        dense = [gradient for gradient in dense if gradient.numel()]
        return torch._foreach_norm(dense, self._norm_type) if dense else ()

    def _joined(self, norms: Sequence[float]) -> float:
        return math.hypot(*norms) if self._norm_type == 2 else float(np.linalg.norm([0.0, *norms], self._norm_type))

    def rescale_and_clip(self, factor: float, norms: Sequence[float]) -> float:
        """Returns the norm of the whole between the two. `norms` are the values of `norms()`."""
        norm = self._joined(norms)
        if self._is_sharded:
            of_ranks = torch.zeros(world_size(), dtype=torch.float64)
            of_ranks[rank()] = norm
            norm = self._joined(all_sum(of_ranks).tolist())
        norm *= factor
        if self._keep_graph:  # second derivatives must see the factor
            for parameter in self._parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad * factor
            factor = 1.0
        if self._limit is not None:
            factor *= min(1.0, self._limit / (norm + 1e-6))
        if factor != 1 and (gradients := self._own()):
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor)
        return norm
