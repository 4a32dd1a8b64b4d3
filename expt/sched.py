"""Learning-rate schedules: functions of the step, not objects that are stepped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

from expt._base.timeline import Timeline
from expt._base.validation import Checked, Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Range
from expt.tasks.monitor import Monitor, Patience

__all__ = ["Constant", "Cosine", "Plateau", "Polynomial", "Schedule", "Steps"]

Factor = Annotated[float, Range(above=0, at_most=1)]


class Schedule(Protocol):
    """May also be Stateful, and may have `observe(monitor, value)`, called after each evaluation."""

    def __call__(self, peak: float, step: int, timeline: Timeline, /) -> float:
        """The rate of `step`, which counts from 1. `peak` is `optim.lr`."""


@dataclass(kw_only=True)
class Constant(Checked):
    """The rate rises in a line from `warmup_start_lr`, reaches its peak just after the warm-up, and stays."""

    warmup_epochs: NonNegativeFloat = 0
    warmup_steps: NonNegativeInt | None = None  # wins over warmup_epochs
    warmup_start_lr: NonNegativeFloat = 0

    def warmup_length(self, timeline: Timeline) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        return round(self.warmup_epochs * timeline.steps_per_epoch)

    def __call__(self, peak: float, step: int, timeline: Timeline) -> float:
        warmup = self.warmup_length(timeline)
        if step > warmup:
            return self._after_warmup(peak, step, timeline)
        # A line from zero begins one step early, so that no step is wasted on a rate of zero.
        start = self.warmup_start_lr or peak / (warmup + 1)
        return start + (peak - start) * (step - 1) / warmup

    def _after_warmup(self, peak: float, step: int, timeline: Timeline) -> float:
        return peak


@dataclass(kw_only=True)
class _ToFloor(Constant):
    min_lr: NonNegativeFloat = 1e-6

    def _remaining(self, progress: float) -> float:
        raise NotImplementedError

    def _after_warmup(self, peak: float, step: int, timeline: Timeline) -> float:
        first = self.warmup_length(timeline) + 1
        if step == 1:
            return peak
        progress = (step - first) / (timeline.total_steps - first) if step < timeline.total_steps else 1.0
        floor = min(self.min_lr, peak)
        return floor + (peak - floor) * self._remaining(progress)


@dataclass(kw_only=True)
class Cosine(_ToFloor):
    """Half a cosine, down to `min_lr` at the last step."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(kw_only=True)
class Polynomial(_ToFloor):
    """Down to `min_lr` at the last step; in a line when `power` is 1."""

    power: PositiveFloat = 1.0

    def _remaining(self, progress: float) -> float:
        return math.pow(1 - progress, self.power)


@dataclass(kw_only=True)
class Steps(Constant):
    """Multiplies by `factor` once each of the `milestones`, fractions of the whole run, is done."""

    milestones: Sequence[Fraction] = (0.5, 0.75)
    factor: Factor = 0.1

    def _after_warmup(self, peak: float, step: int, timeline: Timeline) -> float:
        done = (step - 1) / timeline.total_steps
        return peak * self.factor ** sum(done >= milestone for milestone in self.milestones)


@dataclass(kw_only=True)
class Plateau(Constant):
    """Multiplies by `factor` each time `patience` evaluations in a row fail to improve `ckpt.monitor`."""

    factor: Factor = 0.1
    patience: PositiveInt = 5
    min_delta: NonNegativeFloat = 0.0
    min_lr: NonNegativeFloat = 1e-6
    _reductions: int = field(default=0, init=False)
    _patience: Patience = field(default_factory=Patience, init=False)

    def _after_warmup(self, peak: float, step: int, timeline: Timeline) -> float:
        return max(peak * self.factor**self._reductions, min(self.min_lr, peak))

    def observe(self, monitor: Monitor, value: float) -> None:
        if self._patience.observe(monitor, value, self.min_delta) >= self.patience:
            self._reductions += 1
            self._patience.bad_evaluations = 0

    def state_dict(self) -> dict[str, Any]:
        return {"reductions": self._reductions, **self._patience.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reductions = state["reductions"]
        self._patience.load_state_dict(state)
