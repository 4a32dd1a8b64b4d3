"""The held-out metric that picks the best checkpoint."""

import math
from dataclasses import dataclass
from typing import Any

from expt.errors import ConfigError, suggest
from expt.tasks.protocols import Task, metrics_of


@dataclass(frozen=True)
class Monitor:
    name: str
    higher_is_better: bool

    @classmethod
    def find(cls, name: str, task: Task, has_ema: bool) -> "Monitor":
        directions = {"loss": False} | {key: metric.higher_is_better for key, metric in metrics_of(task).items()}
        choices = {
            f"{split}/{key}": higher
            for split in (("val", "val_ema") if has_ema else ("val",))
            for key, higher in directions.items()
            if higher is not None
        }
        if name in choices:
            return cls(name, choices[name])
        if name.startswith("val_ema/") and not has_ema:
            raise ConfigError(f"ckpt.monitor={name} needs EMA weights. Set engine.ema, to 0.999 for example.")
        hint = suggest(name if "/" in name else f"val/{name}", choices, "ckpt.monitor=")
        raise ConfigError(
            f"ckpt.monitor={name} is not a held-out score of this task, which has {', '.join(choices)}. "
            + (hint if hint.endswith("?") else "Set ckpt.monitor to one of them.")
        )

    def improves(self, value: float, best: float | None, min_delta: float = 0.0) -> bool:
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
