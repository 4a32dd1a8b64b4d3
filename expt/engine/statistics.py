"""BatchNorm's statistics for the weights that a schedule-free optimizer gives, which no training pass has used."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.compat import foreach

PASSES = 50  # as the authors of these optimizers advise
Forward = Callable[[Any, int], None]


def has_norms(parts: nn.Module) -> bool:
    return any(getattr(module, "track_running_stats", False) is True for module in parts.modules())


class ResultStatistics:
    """Measures the statistics of the norms in `parts` on `batches`, which `forward` gets with their numbers.

    Its state is the statistics of training, while they are put aside. `save_task` gives a function that takes back
    what the passes do to the task.
    """

    def __init__(self, parts: nn.Module, batches: Iterable[Any], save_task: Callable[[], Callable[[], object]]) -> None:
        self._parts, self._batches = parts, batches
        self._save_task = save_task
        self._measured: dict[str, Tensor] | None = None
        self._of_training: dict[str, Tensor] = {}

    def _norms(self) -> dict[str, Any]:
        modules = self._parts.named_modules()
        return {name: m for name, m in modules if getattr(m, "track_running_stats", False) is True and m.training}

    def _copied(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._parts.get_buffer(name).detach().clone() for name in names}

    @torch.no_grad()
    def _write(self, values: dict[str, Tensor]) -> None:
        if values:
            foreach("copy_")([self._parts.get_buffer(name) for name in values], list(values.values()))

    def forget(self) -> None:
        """Note that the weights have moved."""
        self._measured = None

    def _measure(self, forward: Forward) -> dict[str, Tensor]:
        if not (norms := self._norms()):
            return {}
        before = {name: buffer.detach().clone() for name, buffer in self._parts.named_buffers()}
        with contextlib.ExitStack() as undo, torch.no_grad():
            undo.callback(self._save_task())
            for name, buffer in before.items():
                undo.callback(lambda n, b: setattr(self._parts.get_buffer(n), "data", b), name, buffer)
            for norm in norms.values():
                undo.callback(setattr, norm, "momentum", norm.momentum)
            for count, batch in enumerate(self._batches, 1):
                for norm in norms.values():
                    norm.momentum = 1 / count  # which makes the plain mean of the passes
                forward(batch, count)
            return self._copied(f"{name}.running_{kind}" for name in norms for kind in ("mean", "var"))

    def apply(self, forward: Forward) -> None:
        """Give the norms the statistics of the weights that the model has now."""
        if self._measured is None:
            self._measured = self._measure(forward)
        self._of_training = self._copied(self._measured)
        self._write(self._measured)

    @contextlib.contextmanager
    def applied(self, forward: Forward) -> Iterator[None]:
        if self._of_training:
            yield
            return
        self.apply(forward)
        try:
            yield
        finally:
            self._write(self._of_training)
            self._of_training = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._of_training)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._write(state)
