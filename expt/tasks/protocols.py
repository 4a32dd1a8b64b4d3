"""What the engine asks of a task and of a metric."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from expt.errors import ConfigError
from expt.tasks.metrics import Gathered, is_updated


@dataclass
class Output:
    """What a task returns for one batch.

    Args:
        loss: A tensor of one number, the loss summed over the batch. Because it is a sum, batches of any size add up.
        weight: What that sum is divided by, usually the number of samples.
        prediction: The first argument that the task's metrics are given.
        target: Their second argument.
        values: Further means over the batch, by name. They are logged as `train/NAME` and `val/NAME`.
    """

    loss: Tensor
    weight: Tensor | float
    prediction: Any = None
    target: Any = None
    values: Mapping[str, Tensor | float] = field(default_factory=dict)


class Metric(Protocol):
    """What a metric of your own must have: sums that add up over batches, and a score made from their total."""

    @property
    def higher_is_better(self) -> bool | None:
        """Whether a higher score is better. None if the score is not one number, and so cannot pick a checkpoint."""

    def sums(self, prediction: Any, target: Any) -> Tensor:
        """Compute what one batch adds to the score.

        Args:
            prediction: The `prediction` of the task's `Output`.
            target: Its `target`.

        Returns:
            A tensor whose shape is the same for every batch. The engine adds these up over batches and ranks.
        """
        ...

    def score(self, sums: Tensor) -> Tensor:
        """Turn the total of `sums` into the score.

        Args:
            sums: The results of `sums`, added up over the whole split.

        Returns:
            One number, one for each class, or a matrix of classes by classes.
        """


class Task(Protocol):
    """What a task of your own must be: any callable `task(model, batch)` that returns an `Output`.

    The batch is on the model's device already. A task may be `Stateful` and may own parameters. All of the attributes
    below are optional.

    Attributes:
        metrics: A dict of `Metric` objects, or of torchmetrics' objects, by name.
        phases: Names of optimizers. In each step the task is then called as `task(model, batch, phase)` for each in
            turn.
        whole_batch: True if its loss compares the samples of a batch, with `expt.dist.all_gather(x, grad=True)`.
        needs_fp32: True keeps `engine.precision=auto` from choosing half precision.

    Example:
        def squared_error(model, batch):
            x, y = batch
            return expt.Output((model(x)[:, 0] - y).square().sum(), len(y))
    """

    def __call__(self, model: nn.Module, batch: Any, /) -> Output:
        """Compute the loss of one batch.

        Args:
            model: The network, in training or in evaluation mode.
            batch: The stacked samples, on the model's device.

        Returns:
            The summed loss, what to divide it by, and what the metrics need.
        """
        ...


def metrics_of(task: Task) -> dict[str, Any]:
    metrics = dict(getattr(task, "metrics", {}).items())
    for name, metric in metrics.items():
        if not (isinstance(metric, Gathered) or hasattr(metric, "sums") or is_updated(metric)):
            raise ConfigError(
                f"The task's metric {name} is a {type(metric).__name__}. Give one of expt's or of torchmetrics', or "
                "wrap a function in expt.tasks.Gathered."
            )
    return metrics


def phases_of(task: Task) -> tuple[str, ...]:
    """List a task's phases. A task that takes no phase has none, whatever it keeps under that name."""
    phases = getattr(task, "phases", None)
    if not (isinstance(phases, str | list | tuple) and phases and all(isinstance(each, str) for each in phases)):
        return ()
    try:
        inspect.signature(task.forward if isinstance(task, nn.Module) else task).bind("model", "batch", "phase")
    except TypeError:
        if "main" in phases:
            raise ConfigError("The task has phases, so it must take them: task(model, batch, phase).") from None
        return ()
    return (phases,) if isinstance(phases, str) else tuple(phases)


def in_phase(task: Any, phase: str) -> Task:
    return (lambda model, batch: task(model, batch, phase)) if phases_of(task) else task


def wants_whole_batch(task: Task) -> bool:
    return getattr(task, "whole_batch", False) is True
