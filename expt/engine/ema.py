"""An exponential moving average of the parameters and buffers of the model, and of those that a task trains."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.compat import foreach
from expt.dist.collectives import local_shard, shard_like, unsharded

_POWER_ITERATIONS = 50
_OF_TASK = "task/"  # no name in a model begins so


def _trained_by(task: nn.Module, model: nn.Module) -> dict[str, nn.Module]:
    """The owner of each tensor of a task's that trains or lies in a part that does. Its counters and queues do not."""
    of_model = {*model.parameters(), *model.buffers()}
    named = *task.named_parameters(), *task.named_buffers()
    parts = {name.partition(".")[0] for name, tensor in named if tensor.requires_grad and tensor not in of_model}
    names = [name for name, tensor in named if name.partition(".")[0] in parts and tensor not in of_model]
    return {name: task.get_submodule(name.rpartition(".")[0]) for name in names}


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

    def __init__(self, model: nn.Module, warmup: bool, task: nn.Module | None = None) -> None:
        self._model, self._warmup = model, warmup
        self._of_task = {} if task is None else _trained_by(task, model)
        self.restart()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {key: value for key, value in self._model.state_dict().items() if isinstance(value, Tensor)}
        for name, owner in self._of_task.items():
            tensors[_OF_TASK + name] = getattr(owner, name.rpartition(".")[2]).detach()
        return tensors

    def restart(self) -> None:
        self.updates = 0
        self.weights = {key: value.clone() for key, value in self._tensors().items()}
        self._own = {key: local_shard(value) for key, value in self.weights.items()}
        # Counters are copied, and so are masks, whose infinities would average to NaN.
        self._averaged = [key for key, v in self._own.items() if v.is_floating_point() and v.isfinite().all()]
        self._copied = [key for key in self.weights if key not in set(self._averaged)]
        self._resized: list[str] = []

    def follow_types(self) -> None:
        """Widen the averages of weights that have been widened."""
        for key, value in self._tensors().items():
            if key in self.weights and value.dtype != self.weights[key].dtype:
                self.weights[key] = self.weights[key].to(value.dtype)
                self._own[key] = local_shard(self.weights[key])

    def _take_resized(self, key: str, value: Tensor) -> None:
        """Copy a buffer from here on, as one that changes its shape has no average."""
        self.weights[key] = self._own[key] = value.clone()
        if key not in self._resized:
            self._resized.append(key)
            self._averaged = [other for other in self._averaged if other != key]
            self._copied = list(dict.fromkeys([*self._copied, key]))

    def _live(self) -> dict[str, Tensor]:
        live = {key: local_shard(value) for key, value in self._tensors().items()}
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
        live = self._tensors()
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
        of_model = {key: value for key, value in self.weights.items() if not key.startswith(_OF_TASK)}
        state = {"model": of_model, "updates": self.updates}
        if self._of_task:
            state["task"] = {name: self.weights[_OF_TASK + name] for name in self._of_task}
        return state | {"resized": self._resized} if self._resized else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        live = self._tensors()
        stored = state["model"] | {_OF_TASK + name: value for name, value in state.get("task", {}).items()}
        for key in state.get("resized", ()):
            self._take_resized(key, stored[key].to(next(iter(self._own.values())).device))
        self.follow_types()
        for key, value in self.weights.items():
            value.copy_(live[key] if key.startswith(_OF_TASK) and key not in stored else shard_like(stored[key], value))
