"""A layer's features during a forward pass, and which point each of their rows belongs to."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.patterns import prefixes
from expt.errors import ConfigError, suggest
from expt.nn.hierarchy import SetAbstraction
from expt.nn.points import Points, carry_over
from expt.nn.sparse.voxels import noting_voxels


def _ends_linearly(module: nn.Module) -> bool:
    *_, last = (each for each in module.modules() if list(each.parameters(recurse=False)))
    return isinstance(last, nn.Linear) or (isinstance(last, nn.Conv1d | nn.Conv2d) and set(last.kernel_size) == {1})


@dataclass(frozen=True)
class Tap:
    """Where embeddings are taken: what a module gives, or what it is given."""

    model: nn.Module
    name: str
    module: nn.Module
    is_input: bool = False

    @classmethod
    def at(cls, model: nn.Module, layer: str) -> "Tap":
        """`auto` is what the model names as its `embedding_layer`, or else the input of its head. That is its last
        part with parameters, if the model ends in a linear layer. Of any other model, `auto` is the `output`.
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

    def during(self, forward: Callable[[], Any]) -> Tensor | Points:
        return self._with_levels(forward)[0]

    def _with_levels(self, forward: Callable[[], Any]) -> tuple[Tensor | Points, list[Tensor]]:
        seen: list[Any] = []

        def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            value = next(iter(inputs), None) if self.is_input else output
            seen.append(value.clone() if isinstance(value, Tensor) else value)  # the next layer may write into it

        with self.module.register_forward_hook(note), noting_voxels() as levels:
            forward()
        if len(seen) != 1 or not isinstance(seen[0], Tensor | Points):
            what = f"gives a {type(seen[0]).__name__}" if len(seen) == 1 else f"is called {len(seen)} times"
            raise ConfigError(f"The layer {self.name} {what}. Name one that is called once and gives a tensor.")
        return seen[0], levels

    def of_each_point(self, forward: Callable[[], Any], pos: Tensor) -> Tensor:
        """(points, channels) for one cloud. Other points' features are interpolated, and a voxel's go to its points."""
        holders, given = [name for name in prefixes(self.name) if name != self.name], dict[str, Tensor]()

        def note(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if inputs and isinstance(inputs[0], Points):
                given.setdefault(name, inputs[0].pos)

        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if name in holders or isinstance(module, SetAbstraction):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, name)))
            value, levels = self._with_levels(forward)
        if isinstance(value, Points):
            # The model may have moved the points. And sampling reorders them, even if it keeps them all.
            whole = next((each for each in (*given.values(), value.pos) if each.shape[1] == len(pos)), pos[None])
            if torch.equal(value.pos, whole):
                return value.features[0]
            return carry_over(value.features, value.pos, None, whole, None)[0]
        if holder := next((name for name in reversed(holders) if name in given), None):
            raise ConfigError(f"The rows of {self.name} may be those of sampled points or neighbours. Name {holder}.")
        return self._rows_of_points(value, levels, len(pos))

    def _rows_of_points(self, value: Tensor, levels: list[Tensor], points: int) -> Tensor:
        own = [level for level in levels if len(level) == points and value.shape[:-1] == (int(level.max()) + 1,)]
        if own and all(torch.equal(level, own[0]) for level in own):
            return value[own[0]]
        rows = value[0] if value.ndim == 3 else value
        readings = [rows] if rows.ndim == 2 else []
        if readings and any(isinstance(m, nn.Conv1d) or hasattr(m, "has_channels_first") for m in self.model.modules()):
            is_usual = self.module is self.model or type(self.module) is nn.Linear
            readings = [rows, rows.T] if is_usual else [rows.T, rows]  # with as many channels as points, both fit
        if fitting := [each for each in readings if len(each) == points]:
            return fitting[0]
        raise ConfigError(
            f"The layer {self.name} gives {tuple(value.shape)}, which is no row for each of the model's "
            f"{points} input points, nor for each voxel of one level. Name a later layer."
        )
