"""The held-out score that picks the best checkpoint, and the count of evaluations without a better one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from expt.errors import ConfigError, suggest
from expt.tasks.protocols import Task, metrics_of


@dataclass(frozen=True)
class Monitor:
    """The validation score that picks the best checkpoint. A callback finds it as `run.monitor`.

    Attributes:
        name: The score's name, such as `val/acc`.
        higher_is_better: Whether a higher value is a better one.
    """

    name: str
    higher_is_better: bool

    @classmethod
    def find(
        cls, name: str, task: Task, has_ema: bool, of_callbacks: Mapping[str, bool], sets: Sequence[str] | None = None
    ) -> "Monitor":
        """Find the score of this name. `sets` names the validation sets, or is None while the data is not known."""
        if name in of_callbacks:
            return cls(name, of_callbacks[name])
        metrics = {key: getattr(metric, "higher_is_better", None) for key, metric in metrics_of(task).items()}
        directions = {key: higher for key, higher in ({"loss": False} | metrics).items() if higher is not None}
        prefixes = ("val", "val_ema") if has_ema else ("val",)
        prefix, _, key = name.partition("/")
        if key in directions:
            chosen = sets[0] if sets else ""
        else:
            chosen, _, key = key.partition("/")
        if prefix in prefixes and key in directions and (sets is None or chosen in (sets or [""])):
            return cls("/".join(filter(None, [prefix, chosen, key])), directions[key])
        if prefix == "val_ema" and not has_ema:
            raise ConfigError(f"ckpt.monitor={name} needs EMA weights. Set engine.ema, to 0.999 for example.")
        places = [f"{each}/{own}" for each in prefixes for own in sets] if sets else prefixes
        choices = [*(f"{place}/{key}" for place in places for key in directions), *of_callbacks]
        hint = suggest(name if "/" in name else f"val/{name}", choices, "ckpt.monitor=")
        raise ConfigError(
            f"ckpt.monitor={name} is not a held-out score of this task, which has {', '.join(choices)}. "
            + (hint if hint.endswith("?") else "Set ckpt.monitor to one of them.")
            + f" A callback that logs it needs the attribute higher_is_better = {{{name!r}: True}}, or False."
        )

    def improves(self, value: float, best: float | None, min_delta: float = 0.0) -> bool:
        """Tell whether a score beats the best so far.

        Args:
            value: The new score.
            best: The best so far, or None if there is none yet.
            min_delta: The score must be better by more than this.

        Returns:
            True if it is better, or the first. A score that is not finite never improves.
        """
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        return (value - best if self.higher_is_better else best - value) > min_delta


class Patience:
    """Counts the evaluations since the monitored score last improved."""

    def __init__(self) -> None:
        self.best: float | None = None
        self.bad_evaluations = 0

    def observe(self, monitor: Monitor, value: float, min_delta: float) -> int:
        if monitor.improves(value, self.best, min_delta):
            self.best, self.bad_evaluations = value, 0
        else:
            self.bad_evaluations += 1
        return self.bad_evaluations

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "length": self.bad_evaluations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.bad_evaluations = state["best"], state["length"]
