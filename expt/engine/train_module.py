"""The model with its task, optimizers, precision and modes. One step is `TrainModule.train_step`."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.ckpt.state import ModelState
from expt.data.loader import Batch, to_device
from expt.dist.environment import rank, world_size
from expt.dist.strategies import Strategy, parallelize
from expt.engine.averages import Value, read_back
from expt.engine.ema import Ema
from expt.engine.experiment import Experiment
from expt.engine.nonfinite import BufferGuard
from expt.engine.optimizers import Optimizer
from expt.engine.precision import Precision, agree_on_precision
from expt.errors import ConfigError
from expt.ops.dispatch import reference_kernels
from expt.tasks.protocols import Output, Task


class EvalModule:
    """A model and its task on their device. Scoring a stored run needs no more than this."""

    ema: Ema | None = None
    is_training = create_graph = False

    def __init__(self, model: nn.Module, task: Task, strategy: Strategy, precision: Precision, compile: bool) -> None:
        self.model, self.task, self.strategy, self.precision = model, task, strategy, precision
        self.device = strategy.device
        self._called_model: Any = torch.compile(model) if compile else model
        if isinstance(task, nn.Module):
            task.to(self.device)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(self.is_training)

    def forward(self, data: Any, seed: int, *task_arguments: Any) -> Output:
        seed_globals(seed, self.device)
        # The CPU kernels have no second derivatives. And memory that NumPy has seen cannot be resized, as FSDP needs.
        if self.device.type == "cpu" and (self.strategy.is_sharded or (self.create_graph and torch.is_grad_enabled())):
            with reference_kernels():
                return self.strategy.forward(self._call_task, data, task_arguments)
        return self.strategy.forward(self._call_task, data, task_arguments)

    def _call_task(self, data: Any, arguments: tuple[Any, ...]) -> Output:
        try:
            with self.precision.autocast():
                return _checked(self.task(self._called_model, to_device(data, self.device), *arguments))
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "BatchNorm cannot train on one sample at a time. Use an engine.batch_size of 2 or more for each "
                "rank and an engine.micro_batch of 2 or more, or a model with another kind of norm."
            ) from error


@dataclass(frozen=True)
class Phase:
    """One pass over a step's batch, and the optimizers that step on its loss."""

    optimizers: list[Optimizer]
    task_arguments: tuple[Any, ...] = ()
    prefix: str = "train/"  # of what it logs


@dataclass
class StepResult:
    loss: float = math.nan  # the mean
    not_finite: str | None = None  # what was, if the step was skipped for it
    overflowed: bool = False  # only fp16's loss scale was too high, which is how it finds its level
    sums: list[tuple[str, float, float]] = field(default_factory=list)  # to be logged: names, totals and weights


class TrainModule(EvalModule):
    """`earlier_precision` is that of the checkpoint from which the run goes on."""

    is_training = True

    def __init__(self, experiment: Experiment, earlier_precision: str | None) -> None:
        model, components, settings = experiment.model.train(), experiment.components, experiment.settings
        device = components.device
        precision = agree_on_precision(settings.precision, device, earlier_precision, components.is_fp32_only)
        strategy = parallelize(model, device, components.dist, settings.deterministic)
        experiment.freeze()  # again, as SyncBatchNorm may have replaced the norms
        super().__init__(model, components.task, strategy, Precision(precision, device), settings.compile)
        self.create_graph, self._seed = components.create_graph, experiment.seed
        groups = components.groups.split(model, components.has_weight_decay)
        main = Optimizer(components.optim, groups, model, components.sched, experiment.timeline, settings)
        self.optimizers = {"main": main}
        self.phases = [Phase(list(self.optimizers.values()))]
        self.ema = None if settings.ema is None else Ema(model, settings.ema, settings.ema_warmup)
        self._buffers = BufferGuard(model)

    def stateful(self) -> dict[str, Any]:
        """What a checkpoint may hold of this module, by its keys there."""
        objects = {"model": ModelState(self.model), "task": self.task, "ema": self.ema, "scaler": self.precision.scaler}
        for name, optimizer in self.optimizers.items():
            suffix = "" if name == "main" else f".{name}"
            objects |= {f"optimizer{suffix}": optimizer, f"sched{suffix}": optimizer.schedule}
        return objects

    def train_step(self, batch: Batch, step: int) -> StepResult:
        """Update the weights, phase by phase, unless a number is not finite. All ranks see the same numbers."""
        result = StepResult()
        self._buffers.save()
        for optimizer in self.optimizers.values():
            optimizer.set_rate(step)
        for phase in self.phases:
            self.compute_gradients(batch, step, phase, result)
            if result.not_finite:
                self._buffers.restore()
                result.overflowed = self.precision.can_lower_scale() and math.isfinite(result.loss)
                break
            for optimizer in phase.optimizers:  # L-BFGS and its like ask for the loss again
                optimizer.step(result.loss, partial(self.compute_gradients, batch, step, phase, StepResult()))
        else:
            self.strategy.sync_buffers()
            if self.ema is not None:
                self.ema.update()
        self.precision.update_scale()
        return result

    def compute_gradients(self, batch: Batch, step: int, phase: Phase, result: StepResult) -> float:
        """Leave the clipped gradients of the global batch's mean loss on the parameters, and return that loss."""
        for optimizer in phase.optimizers:
            optimizer.zero_grad()
        size, totals = len(batch.indices), _Totals()
        micro_batches = batch.padded() if self.strategy.trains_in_lockstep else batch.micro_batches
        for micro_batch in micro_batches:
            with self.strategy.accumulating(is_last=micro_batch is micro_batches[-1]):
                seed = derive_seed(self._seed, Draw.TRAIN_FORWARD, step, micro_batch.number)
                output = self.forward(micro_batch.data, seed, *phase.task_arguments)
                # The true divisor is known only after the last micro-batch; this one keeps fp16 in range.
                self.backward(output.loss, 0.0 if micro_batch.is_padding else 1 / size)
            if not micro_batch.is_padding:
                totals.add(output, len(micro_batch.indices))
        if not micro_batches:
            self.strategy.sync_without_samples()

        # The one wait for the device in a phase. The rest is arithmetic in Python, which is faster on single numbers.
        self.precision.unscale([optimizer.inner for optimizer in phase.optimizers])
        (loss, weight, buffers), means, *norms = read_back(
            self.strategy.all_reduce([totals.loss, totals.weight, self._buffers.nan_if_overflowed()]),
            totals.means,
            *[optimizer.gradient_norms() for optimizer in phase.optimizers],
        )
        divisor = weight if weight > 0 else 1.0  # a batch may hold only ignored labels
        factor = size * world_size() / divisor  # the ranks' gradients were averaged
        pairs = zip(phase.optimizers, norms, strict=True)
        norm = math.hypot(*[optimizer.scale_and_clip(factor, own, self.create_graph) for optimizer, own in pairs])

        result.loss, result.not_finite = loss / divisor, _first_not_finite(loss, norm, buffers)
        sums = [(name, mean * count, count) for (name, count), mean in zip(totals.counts, means, strict=True)]
        sums = sums if rank() else [("loss", loss, weight), *sums, ("grad_norm", norm, 1.0)]
        result.sums += [(phase.prefix + name, total, count) for name, total, count in sums]
        return result.loss

    def backward(self, loss: Tensor, factor: float) -> None:
        loss = self.precision.scale(loss)
        start = torch.full_like(loss, factor)  # anew each time, as it may become a parameter's gradient
        if not self.create_graph:
            loss.backward(start)
            return
        with warnings.catch_warnings():  # of a reference cycle, which clearing the gradients breaks
            warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")
            loss.backward(start, create_graph=True)


class _Totals:
    """Of this rank's micro-batches. Tensors stay on their device."""

    def __init__(self) -> None:
        self.loss: Value = 0.0
        self.weight: Value = 0.0
        self.means: list[Value] = []  # the task's values
        self.counts: list[tuple[str, float]] = []  # the name and the number of samples of each
        self._is_empty = True

    def add(self, output: Output, samples: int) -> None:
        loss, weight = output.loss.detach().float(), output.weight
        self.loss, self.weight = (loss, weight) if self._is_empty else (self.loss + loss, self.weight + weight)
        self.means += output.values.values()
        self.counts += [(name, float(samples)) for name in output.values]
        self._is_empty = False


def _first_not_finite(loss: float, gradient_norm: float, buffers: float) -> str | None:
    if not math.isfinite(loss):
        return "the loss"
    if not math.isfinite(gradient_norm):
        return "a gradient"
    return None if math.isfinite(buffers) else "a buffer"


def _checked(output: Any) -> Output:
    if not isinstance(output, Output) or not isinstance(output.loss, Tensor) or output.loss.ndim:
        raise ConfigError("A task must return expt.Output(loss, weight), with the loss summed to one number.")
    output.values = values = dict(output.values)
    for name, value in values.items():
        if name in ("loss", "grad_norm", "skipped_steps", "loss_scale"):
            raise ConfigError(f"The task logs {name!r}, which the engine logs itself. Choose another name.")
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ConfigError(f"The task logs {name!r} with shape {tuple(value.shape)}. Log one number: its mean.")
        values[name] = value.detach().float().reshape(()) if isinstance(value, Tensor) else float(value)
    return output
