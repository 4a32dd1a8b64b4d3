"""A layer's features during a forward pass, and which of the input's points each of their rows belongs to."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.hooks import row_finders
from expt.errors import ConfigError, suggest


def _ends_linearly(module: nn.Module) -> bool:
    *_, last = (each for each in module.modules() if list(each.parameters(recurse=False)))
    return isinstance(last, nn.Linear) or (isinstance(last, nn.Conv1d | nn.Conv2d) and set(last.kernel_size) == {1})


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.as_tensor(value.as_output())


@dataclass(frozen=True)
class Tap:
    """Where embeddings are taken: what a module gives, or what it is given."""

    model: nn.Module
    name: str
    module: nn.Module
    is_input: bool = False

    @classmethod
    def at(cls, model: nn.Module, layer: str) -> "Tap":
        """The tap at a layer of a model. `auto` is the model's `embedding_layer`, or else the input of its head.

        The head is the last part with parameters, if that ends in a linear layer. Without one, `auto` is the `output`.
        """
        modules = {name: module for name, module in model.named_modules() if name}
        heads = [name for name, child in model.named_children() if list(child.parameters())]
        layer = getattr(model, "embedding_layer", layer) if layer == "auto" else layer
        if layer in modules:
            return cls(model, layer, modules[layer])
        if layer == "auto" and heads and _ends_linearly(modules[heads[-1]]):
            return cls(model, heads[-1], modules[heads[-1]], is_input=True)
        if layer in ("auto", "output") and modules:
            return cls(model, "output", model)
        hint = suggest(layer, modules) if modules else "An ONNX file has no layers; use its run."
        raise ConfigError(f"The model has no layer {layer}. {hint}")

    def __str__(self) -> str:
        return f"the input of {self.name}" if self.is_input else self.name

    def during(self, forward: Callable[[], Any]) -> Any:
        """The layer's value in one pass: a tensor, or an object whose `as_output()` gives one."""
        seen: list[Any] = []

        def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            value = next(iter(inputs), None) if self.is_input else output
            seen.append(value.clone() if isinstance(value, Tensor) else value)  # the next layer may write into it

        with self.module.register_forward_hook(note):
            forward()
        if len(seen) != 1 or not (isinstance(seen[0], Tensor) or hasattr(seen[0], "as_output")):
            what = f"gives a {type(seen[0]).__name__}" if len(seen) == 1 else f"is called {len(seen)} times"
            raise ConfigError(f"The layer {self.name} {what}. Name one that is called once and gives a tensor.")
        return seen[0]

    def tensor_during(self, forward: Callable[[], Any]) -> Tensor:
        return _as_tensor(self.during(forward))

    def of_each_point(self, forward: Callable[[], Any], pos: Tensor) -> Tensor:
        """The layer's features as (points, channels), for one sample with the points `pos`.

        Each of the `row_finders` watches the pass, and may then tell the rows of a layer that has fewer or others.
        """
        with contextlib.ExitStack() as watching:
            finders = [watching.enter_context(watch(self, pos)) for watch in row_finders]
            value = self.during(forward)
        for find in finders:
            if isinstance(rows := find(value), Tensor):
                return rows
        return self._rows_by_shape(_as_tensor(value), len(pos))

    def _rows_by_shape(self, value: Tensor, points: int) -> Tensor:
        rows = value[0] if value.ndim == 3 else value
        readings = [rows] if rows.ndim == 2 else []
        if readings and any(isinstance(m, nn.Conv1d) or hasattr(m, "has_channels_first") for m in self.model.modules()):
            is_usual = self.module is self.model or type(self.module) is nn.Linear
            readings = [rows, rows.T] if is_usual else [rows.T, rows]  # with as many channels as points, both fit
        if fitting := [each for each in readings if len(each) == points]:
            return fitting[0]
        raise ConfigError(
            f"The layer {self.name} gives {tuple(value.shape)}, which is no row for each of the model's "
            f"{points} input points, nor for each cell of one level. Name a later layer."
        )
