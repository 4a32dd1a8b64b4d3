"""Callbacks observe a run, log values, or ask it to stop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from expt._base.timeline import Timeline
from expt._base.validation import NonNegativeFloat, PositiveInt, check_value
from expt.ckpt.state import Progress
from expt.errors import ConfigError
from expt.tasks.monitor import Monitor, Patience

HOOKS = ("on_start", "on_step", "on_evaluation", "on_end")


class Run:
    """What a callback sees of the run."""

    def __init__(
        self, model: nn.Module, folder: Path, monitor: Monitor, timeline: Timeline, progress: Progress
    ) -> None:
        self.model, self.folder, self.monitor, self.timeline = model, folder, monitor, timeline
        self._progress = progress

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        return self.timeline.epoch_of(self.step)

    def log(self, name: str, value: float | Tensor) -> None:
        """Put `value` in the next record. Logging a name again before then replaces its value."""
        if name in ("step", "epoch", "time", "lr"):
            raise ConfigError(f"A callback logged {name!r}, which the engine logs itself. Choose another name.")
        self._progress.logged[name] = value.detach().clone() if isinstance(value, Tensor) else float(value)

    def stop(self, reason: str) -> None:
        """Make this step the last. The run is evaluated, saved and tested, and counts as finished."""
        self._progress.stop_reason = reason


class Callback:
    """Any object with some of these methods will do. One that is Stateful is saved with the run."""

    def on_start(self, run: Run) -> None:
        """Before the first step of every attempt, once any saved state is restored."""

    def on_step(self, run: Run) -> None:
        """After each step."""

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each evaluation of the held-out split."""

    def on_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After the final test, with the run's scores. The model holds the best weights."""


class EarlyStopping(Callback):
    """Stops once `patience` evaluations in a row fail to improve `ckpt.monitor` by more than `min_delta`."""

    def __init__(self, patience: PositiveInt = 10, min_delta: NonNegativeFloat = 0.0) -> None:
        check_value("patience", patience, PositiveInt)
        self.patience, self.min_delta = patience, min_delta
        self._patience = Patience()

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self._patience.observe(run.monitor, metrics[run.monitor.name], self.min_delta) >= self.patience:
            run.stop(f"{run.monitor.name} has not improved in {self.patience} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return self._patience.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._patience.load_state_dict(state)
