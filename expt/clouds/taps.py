"""Which point each row of a layer belongs to, in networks that sample points or merge them into voxels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.trees import prefixes
from expt.errors import ConfigError
from expt.inference.passes import Tap
from expt.nn.layers import SetAbstraction
from expt.nn.points import Points, carry_over
from expt.nn.sparse.voxels import noting_voxels


@contextlib.contextmanager
def finding_rows(tap: Tap, pos: Tensor) -> Iterator[Callable[[Tensor | Points], Tensor | None]]:
    """Watch a pass, and give a function from the tap's value to a row for each of `pos`, or to None.

    The features of other points are interpolated, and a voxel's go to its points.
    """
    holders, given = [name for name in prefixes(tap.name) if name != tap.name], dict[str, Tensor]()

    def note(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Points):
            given.setdefault(name, inputs[0].pos)

    def find(value: Tensor | Points) -> Tensor | None:
        if isinstance(value, Points):
            # The model may have moved the points. And sampling reorders them, even if it keeps them all.
            whole = next((each for each in (*given.values(), value.pos) if each.shape[1] == len(pos)), pos[None])
            if torch.equal(value.pos, whole):
                return value.features[0]
            return carry_over(value.features, value.pos, None, whole, None)[0]
        if holder := next((name for name in reversed(holders) if name in given), None):
            raise ConfigError(f"The rows of {tap.name} may be those of sampled points or neighbours. Name {holder}.")
        own = [level for level in levels if len(level) == len(pos) and value.shape[:-1] == (int(level.max()) + 1,)]
        return value[own[0]] if own and all(torch.equal(level, own[0]) for level in own) else None

    with contextlib.ExitStack() as hooks, noting_voxels() as levels:
        for name, module in tap.model.named_modules():
            if name in holders or isinstance(module, SetAbstraction):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, name)))
        yield find
