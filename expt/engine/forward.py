"""The task's forward pass on one micro-batch, for training and evaluation alike."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from expt.engine.batches import to_device
from expt.engine.parts import Parts
from expt.engine.precision import Precision
from expt.engine.strategies import Sharded, Strategy
from expt.errors import ConfigError
from expt.ops.dispatch import reference_kernels
from expt.seeding import seed_globals
from expt.tasks.protocols import Output


class Forward:
    def __init__(self, model: nn.Module, parts: Parts, precision: Precision, strategy: Strategy) -> None:
        self.strategy = strategy
        self._model: Any = torch.compile(model) if parts.settings.compile else model
        self._parts, self._precision = parts, precision

    def __call__(self, batch: Any, seed: int) -> Output:
        outputs: list[Output] = []

        def work() -> Tensor:
            outputs.append(self._run_task(batch, seed))
            return outputs[0].loss

        loss = self.strategy.forward(work)  # the same number, but its backward pass syncs the gradients
        outputs[0].loss = loss
        return outputs[0]

    def _run_task(self, batch: Any, seed: int) -> Output:
        parts = self._parts
        seed_globals(seed, parts.device)
        # Memory that NumPy has seen cannot be resized, which is how FSDP frees it.
        plain = (parts.create_graph and torch.is_grad_enabled()) or isinstance(self.strategy, Sharded)
        kernels = reference_kernels() if plain and parts.device.type == "cpu" else contextlib.nullcontext()
        try:
            with kernels, self._precision.autocast():
                output = parts.task(self._model, to_device(batch, parts.device))
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "BatchNorm cannot train on one sample at a time. Use an engine.batch_size of 2 or more for each "
                "rank and an engine.micro_batch of 2 or more, or a model with another kind of norm."
            ) from error
        if not isinstance(output, Output) or not isinstance(output.loss, Tensor) or output.loss.ndim:
            raise ConfigError("A task must return expt.Output(loss, weight), with the loss summed to one number.")
        output.values = {name: _one_number(name, value) for name, value in output.values.items()}
        return output


def _one_number(name: str, value: Tensor | float) -> Tensor | float:
    if name in ("loss", "grad_norm", "skipped_steps", "loss_scale"):
        raise ConfigError(f"The task logs {name!r}, which the engine logs itself. Choose another name.")
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise ConfigError(f"The task logs {name!r} with shape {tuple(value.shape)}. Log one number: the batch's mean.")
    return value.detach().float().reshape(())
