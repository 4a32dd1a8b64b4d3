"""Weights that are stored in half precision. They train in float32, as most steps are smaller than their last digit."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

HALF = (torch.bfloat16, torch.float16)
_LARGE = 2**30  # bytes


def _halves(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those in half precision, but for a quantised or sharded subclass, whose storage is its own affair."""
    return [each for each in tensors if each.dtype in HALF and (type(each) in (Tensor, nn.Parameter) or is_lazy(each))]


def _widen(tensors: Iterable[Tensor]) -> None:
    for tensor in _halves(tensors):
        tensor.grad = None
        tensor.data = tensor.data.float()  # in place, as ties, hooks and optimizers know the tensor by its identity


def has_half(module: nn.Module) -> bool:
    return bool(_halves(module.parameters()))


def widen(module: nn.Module) -> None:
    """Turn all of a module's half precision into float32, if any of its parameters has that."""
    if has_half(module):
        _widen([*module.parameters(), *module.buffers()])


def widen_to_train(model: nn.Module, task: nn.Module | None, computed_in: torch.dtype | None = None) -> None:
    """Give float32 to what trains, and to what would not work beside that in a pass of type `computed_in`.

    A network of two types runs only under autocast, so it is made of one unless that takes much memory. Without
    `computed_in`, only what holds in any precision is done.
    """
    both = nn.ModuleList([model] if task is None else [model, task])
    halves = _halves(both.parameters())
    trained = [each for each in halves if each.requires_grad]
    is_large = sum(each.nbytes for each in halves if not each.requires_grad) > _LARGE
    if trained and not is_large:
        widen(both)
    elif computed_in is not None:
        is_as_computed = all(each.dtype == computed_in for each in _halves(model.parameters()))
        if not (is_as_computed or (is_large and computed_in in HALF)):
            widen(model)
    _widen(trained)
    for module in model.modules():
        if getattr(module, "track_running_stats", False) is True:
            widen(module)  # its statistics may move though it is frozen


def fit_to(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Make a module as it was built able to take `state` unrounded. Lazy layers get their shapes from it too."""
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    buffers = dict(module.named_buffers())
    stored = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if (
        not any(stored[name].dtype in HALF for name in tensors.keys() & stored.keys())
        and tensors.keys() <= stored.keys()
    ):
        widen(module)  # with the buffers that no state holds
    for name, tensor in (tensors | buffers).items():
        if name not in stored:
            continue
        if is_lazy(tensor):
            tensor.materialize(stored[name].shape)
        if stored[name].dtype == torch.float32:
            _widen([tensor])
