"""Callbacks observe a run, log values, or ask it to stop."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from expt._base.validation import NonNegativeFloat, PositiveInt, check_value
from expt.data.splits import is_stream
from expt.errors import ConfigError, suggest
from expt.log import media
from expt.tasks.monitor import Patience

if TYPE_CHECKING:
    from expt.engine.loop import Loop

HOOKS = ("on_start", "on_step", "on_evaluation", "on_end")


def scores_of(callback: Any) -> Mapping[str, bool]:
    """The names of the scores that it gives, and whether higher is better."""
    declared = getattr(callback, "higher_is_better", None)
    return declared if isinstance(declared, Mapping) else {}


class Run:
    """What a callback sees of the run.

    Attributes:
        optimizers: torch's optimizers by name; `optim` is `main`. Each step sets a group's rate anew, to the schedule's
            times the group's `lr_scale`.
        data: The `Splits`, whose `datasets` give samples before the transforms.
        config: A copy of the resolved config.
    """

    def __init__(self, loop: "Loop") -> None:
        experiment = loop.experiment
        self.model, self.task, self.data = experiment.model, experiment.components.task, experiment.data
        self.optimizers = {name: each.inner for name, each in loop.module.optimizers.items()}
        self.config, self.folder, self.device = copy.deepcopy(loop.run.spec.config), loop.run.path, loop.module.device
        self.monitor, self.timeline = experiment.monitor, experiment.timeline
        self._progress, self._collect = loop.progress, loop.collect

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

    def log_image(self, name: str, image: Any) -> None:
        """Show an image in every tracker.

        Args:
            image: An array (height, width), (channels, height, width) or (height, width, channels), a batch of those,
                which becomes a grid, a PIL image or a Matplotlib figure. Values outside 0 to 1 are stretched to fit,
                unless they are bytes.
        """
        self._progress.media.append((name, media.image(name, image)))

    def log_histogram(self, name: str, values: Any) -> None:
        """Of an array's finite values. All ranks must call it for a parameter that FSDP has sharded."""
        self._progress.media.append((name, media.histogram(values)))

    def log_text(self, name: str, text: str) -> None:
        self._progress.media.append((name, {"text": str(text)}))

    def collect(self, function: Callable[[nn.Module, Any], Any], split: str = "val", limit: int | None = None) -> Any:
        """Call `function(model, batch)` on a split's batches as evaluation would. The ranks share the work.

        Args:
            split: A key of `data.datasets`. `train` too is read in order, with the transforms of `test`.
            limit: Use only that many samples, the same ones each time.

        Returns:
            The results of all ranks, joined along their first axis on the CPU. A tuple or a dict is joined by member.
        """
        check_value("limit", limit, PositiveInt | None)
        if split not in self.data.datasets:
            raise ConfigError(f"A callback asks for the split {split!r}. {suggest(split, self.data.datasets)}")
        if split == "train" and is_stream(self.data.datasets[split]):
            raise ConfigError("Reading the train stream would move it on. Give the callback a named val set instead.")
        return self._collect(function, split, limit)

    def stop(self, reason: str) -> None:
        """Make this step the last. The run is evaluated, saved and tested, and counts as finished."""
        self._progress.stop_reason = reason


class Callback:
    """Any object with some of these methods will do. One that is Stateful is saved with the run.

    One that gives scores declares them, as `higher_is_better = {"val/knn": True}`, and logs them in `on_evaluation` or
    `on_end`. They join the run's scores, and `ckpt.monitor` can follow them.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step of every attempt, once any saved state is restored."""

    def on_step(self, run: Run) -> None:
        """After each step."""

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each evaluation of the held-out data. The model is in evaluation mode."""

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
