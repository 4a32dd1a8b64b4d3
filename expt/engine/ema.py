"""An exponential moving average of the model's parameters and buffers."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.compat import foreach
from expt.dist.collectives import local_shard, shard_like, unsharded

_POWER_ITERATIONS = 50


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _spectral_norms(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str, str]]:
    """The keys of each weight and its two singular vectors, for both of torch's kinds of spectral norm."""
    for u in [key for key in tensors if key.endswith("_u")]:
        weight, v = re.sub(r"_u$", "_orig", re.sub(r"\.0\._u$", ".original", u)), u.removesuffix("u") + "v"
        if weight in tensors and v in tensors and tensors[weight].numel() == tensors[u].numel() * tensors[v].numel():
            yield weight, u, v


def _singular_vectors(averaged: Tensor, live: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The first singular vectors of `averaged`, found from those of `live`."""
    # A transposed convolution's rows are its second axis.
    axes = [axis for axis, size in enumerate(live.shape) if size == len(u)]
    axis = max(axes, key=lambda axis: float((u.conj() @ live.movedim(axis, 0).flatten(1) @ v).abs()))
    matrix = averaged.movedim(axis, 0).flatten(1)
    for _ in range(_POWER_ITERATIONS):
        u = nn.functional.normalize(matrix @ v, dim=0)
        v = nn.functional.normalize(matrix.H @ u, dim=0)
    return u, v


class Ema:
    """The average. With `warmup`, the n-th update uses a decay of at most (1 + n) / (10 + n), counting from 0."""

    def __init__(self, model: nn.Module, warmup: bool) -> None:
        self._model, self._warmup = model, warmup
        self.restart()

    def restart(self) -> None:
        self.updates = 0
        self.weights = {key: value.clone() for key, value in _tensors(self._model).items()}
        self._own = {key: local_shard(value) for key, value in self.weights.items()}
        # Counters are copied, and so are masks, whose infinities would average to NaN.
        self._averaged = [key for key, v in self._own.items() if v.is_floating_point() and v.isfinite().all()]
        self._copied = [key for key in self.weights if key not in set(self._averaged)]
        self._resized: list[str] = []

    def _take_resized(self, key: str, value: Tensor) -> None:
        """Copy a buffer from here on, as one that changes its shape has no average."""
        self.weights[key] = self._own[key] = value.clone()
        if key not in self._resized:
            self._resized.append(key)
            self._averaged = [other for other in self._averaged if other != key]
            self._copied = list(dict.fromkeys([*self._copied, key]))

    def _live(self) -> dict[str, Tensor]:
        live = {key: local_shard(value) for key, value in _tensors(self._model).items()}
        for key, value in live.items():
            if key not in self._own or value.shape != self._own[key].shape:
                self._take_resized(key, value)
        return live

    def update(self, decay: float, skipped: Tensor | None = None) -> None:
        """Move the average. If the device has `skipped` the step, the caller later takes one off `updates`."""
        decay = min(decay, (1 + self.updates) / (10 + self.updates)) if self._warmup else decay
        self.updates += 1
        live = self._live()
        averages, values = [self._own[k] for k in self._averaged], [live[k] for k in self._averaged]
        if skipped is None:
            foreach("lerp_")(averages, values, 1 - decay)
        else:
            foreach("mul_")(steps := foreach("sub")(values, averages), ~skipped * (1 - decay))
            foreach("add_")(averages, steps)
        if self._copied:
            foreach("copy_")([self._own[k] for k in self._copied], [live[k] for k in self._copied])

    @torch.no_grad()
    def _renew_spectral_norms(self) -> None:
        """Find the singular vectors of the averaged weights, which are not the averages of the vectors."""
        live = _tensors(self._model)
        for weight, u, v in _spectral_norms(live):
            vectors = _singular_vectors(unsharded(self.weights[weight]), unsharded(live[weight]), live[u], live[v])
            foreach("copy_")([self.weights[u], self.weights[v]], list(vectors))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block the model holds the averaged weights."""
        live = self._live()
        self._renew_spectral_norms()
        raw = [value.clone() for value in live.values()]
        foreach("copy_")(list(live.values()), [self._own[key] for key in live])
        try:
            yield
        finally:
            foreach("copy_")(list(live.values()), raw)

    def state_dict(self) -> dict[str, Any]:
        self._renew_spectral_norms()
        state = {"model": self.weights, "updates": self.updates}
        return state | {"resized": self._resized} if self._resized else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for key in state.get("resized", ()):
            self._take_resized(key, state["model"][key].to(next(iter(self._own.values())).device))
        for key, value in self.weights.items():
            value.copy_(shard_like(state["model"][key], value))
