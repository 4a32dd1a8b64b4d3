"""Keeps NaN and infinity out of the model's buffers and out of checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from expt.errors import TrainingError


class BufferGuard:
    """Takes back what a bad step's forward passes did to BatchNorm's statistics and other buffers."""

    def __init__(self, model: nn.Module) -> None:
        # Found through their module each time, because a module may replace its buffer.
        self._places = [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
        self._saved = [buffer.detach().clone() for buffer in self._buffers()]
        self._watched = [
            i for i, b in enumerate(self._saved) if b.is_floating_point() and b.numel() and b.isfinite().all()
        ]

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def remember(self) -> None:
        if not self._places:
            return
        buffers = [buffer.detach() for buffer in self._buffers()]
        if any(buffer.shape != saved.shape for buffer, saved in zip(buffers, self._saved, strict=True)):
            self._saved = [buffer.clone() for buffer in buffers]
        else:
            torch._foreach_copy_(self._saved, buffers)

    def restore(self) -> None:
        for (module, name), saved in zip(self._places, self._saved, strict=True):
            setattr(module, name, saved.clone())

    def alarm(self) -> Tensor | float:
        """Zero, or NaN if a statistic has overflowed, which the loss need not show."""
        if not self._watched:
            return 0.0
        buffers = self._buffers()
        return (torch.stack(torch._foreach_norm([buffers[i] for i in self._watched], 1)) * 0).sum()


def _non_finite_keys(state: Any, key: str) -> Iterator[str]:
    if isinstance(state, Mapping):
        for name, item in state.items():
            yield from _non_finite_keys(item, f"{key}/{name}")
    elif isinstance(state, Tensor) and state.is_floating_point() and state.layout == torch.strided:
        # NumPy, as this runs beside training, whose threads a torch operation would compete for.
        values = state if state.dtype in (torch.float16, torch.float32, torch.float64) else state.float()
        if not np.isfinite(values.numpy()).all():
            yield key


def refuse_poisoned(checkpoint: dict[str, Any], parameter_names: set[str]) -> None:
    """Buffers are left out: BufferGuard has watched them, and a mask may hold infinities by design."""
    weights = {name: value for name, value in checkpoint["model"].items() if name in parameter_names}
    for key in _non_finite_keys({"model": weights, "optimizer": checkpoint["optimizer"]["state"]}, ""):
        raise TrainingError(
            f"After step {checkpoint['step']}, {key[1:]} is not finite, so that state was not saved. "
            "Lower optim.lr or set engine.clip_norm; earlier checkpoints are untouched."
        )
