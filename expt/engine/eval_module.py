"""A model and its task on their device: their modes, and the forward pass that training and scoring share."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.kernels import reference_kernels
from expt._base.seeding import seed_globals
from expt.data.batches import to_device
from expt.dist.environment import task_pass
from expt.dist.strategies import Strategy
from expt.engine.backend import AutotuningWatch
from expt.engine.ema import Ema
from expt.engine.precision import Precision
from expt.errors import ConfigError
from expt.tasks.protocols import Output, Task, in_phase, wants_whole_batch


class EvalModule:
    """Scoring a stored run needs no more than this."""

    ema: Ema | None = None
    create_graph = False

    def __init__(self, model: nn.Module, task: Task, strategy: Strategy, precision: Precision, compile: bool) -> None:
        self.model, self.task, self.strategy, self.precision = model, task, strategy, precision
        self.device, self.whole_batch = strategy.device, wants_whole_batch(task)
        self.evaluation_task = in_phase(task, "main")
        self._called_model: Any = torch.compile(model) if compile else model
        self._roots = [model, *([task.to(self.device)] if isinstance(task, nn.Module) else [])]
        self._first_modes, self._is_evaluating = self._modes(), False
        self._autotuning = AutotuningWatch()

    def _modes(self) -> dict[nn.Module, bool]:
        return {module: module.training for root in self._roots for module in root.modules()}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module is in the mode that it had."""
        modes, outer = self._modes(), self._is_evaluating
        if not (outer or self.model.training):  # a callback has forgotten to undo its eval()
            modes |= self._first_modes
        self._is_evaluating = True
        for root in self._roots:
            root.eval()
        try:
            yield
        finally:
            for root in self._roots:
                root.train(modes[root])  # which a module may have overridden, to undo what eval() did
            for module, mode in modes.items():
                module.training = mode
            self._is_evaluating = outer

    def forward(self, data: Any, seed: int, ranks: Sequence[int], task: Task) -> Output:
        """`ranks` are those that have samples in this pass."""
        seed_globals(seed, self.device)
        self._autotuning.see(data)
        # The CPU kernels have no second derivatives. And memory that NumPy has seen cannot be resized, as FSDP needs.
        if self.device.type == "cpu" and (self.strategy.is_sharded or (self.create_graph and torch.is_grad_enabled())):
            with reference_kernels():
                return self.strategy.forward(self._call_task, task, data, ranks)
        return self.strategy.forward(self._call_task, task, data, ranks)

    def _call_task(self, task: Task, data: Any, ranks: Sequence[int]) -> Output:
        try:
            with self.precision.autocast(), task_pass(ranks if self.whole_batch else None):
                return _checked(task(self._called_model, to_device(data, self.device)))
        except RuntimeError as error:
            if re.search(r"\b[Dd]ouble", str(error)):
                error.add_note("NumPy's and Python's numbers are float64 in a batch. Convert them with .float().")
            raise
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "BatchNorm cannot train on one sample at a time. Use an engine.batch_size of 2 or more for each "
                "rank and an engine.micro_batch of 2 or more, or a model with another kind of norm."
            ) from error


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
