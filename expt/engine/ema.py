"""An exponential moving average of the model's parameters and buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from expt._base.compat import foreach
from expt.dist.shards import local_shard, shard_like


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _local_shards(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: local_shard(value) for key, value in tensors.items()}


class Ema:
    """With `warmup`, the n-th update uses a decay of at most (1 + n) / (10 + n), counting from 0."""

    def __init__(self, model: nn.Module, warmup: bool) -> None:
        self._model, self._warmup = model, warmup
        self.restart()

    def restart(self) -> None:
        self.updates = 0
        self.weights = {key: value.clone() for key, value in _tensors(self._model).items()}
        self._own = _local_shards(self.weights)
        # Counters are copied, and so are masks, whose infinities would average to NaN.
        self._averaged = [key for key, v in self._own.items() if v.is_floating_point() and v.isfinite().all()]
        self._copied = [key for key in self.weights if key not in set(self._averaged)]

    def update(self, decay: float) -> None:
        decay = min(decay, (1 + self.updates) / (10 + self.updates)) if self._warmup else decay
        self.updates += 1
        live = _local_shards(_tensors(self._model))
        foreach("lerp_")([self._own[k] for k in self._averaged], [live[k] for k in self._averaged], 1 - decay)
        if self._copied:
            foreach("copy_")([self._own[k] for k in self._copied], [live[k] for k in self._copied])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block the model holds the averaged weights."""
        live = _local_shards(_tensors(self._model))
        raw = [value.clone() for value in live.values()]
        foreach("copy_")(list(live.values()), [self._own[key] for key in live])
        try:
            yield
        finally:
            foreach("copy_")(list(live.values()), raw)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.weights, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for key, value in self.weights.items():
            value.copy_(shard_like(state["model"][key], value))
