"""The two layers whose size may differ from the file's: the head and the input layer."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from expt._base.patterns import select

DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def is_linear(layer: nn.Module | None) -> bool:
    """Whether it is a linear map plus a bias: one of torch's, or any layer that declares an `input_axis`."""
    return isinstance(layer, DENSE) or hasattr(layer, "input_axis")


def input_axis(layer: nn.Module) -> int | None:
    """The axis of a linear layer's weight that runs along its input channels, if there is one."""
    return getattr(layer, "input_axis", 1 if isinstance(layer, DENSE) else None)


def head_keys(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The keys of the layers that `patterns` name, or else of the last layer that has parameters."""
    keys = list(model.state_dict())
    if patterns:
        return select(keys, patterns, "ckpt.init.heads")
    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    return [key for key in keys if layers and layer_of(key) == layers[-1]]


def input_weight(model: nn.Module, mismatched: Mapping[str, Any]) -> tuple[str | None, int]:
    """Which of the `mismatched` values is the input layer's weight with other channels, and the axis of those.

    The input layer is the first linear one, or a later one that takes the model's `in_channels`.
    """
    layers = [(name, layer, axis) for name, layer in model.named_modules() if (axis := input_axis(layer)) is not None]
    for index, (name, layer, axis) in enumerate(layers):
        key, wanted = f"{name}.weight".lstrip("."), cast(Tensor, layer.weight)
        if key in mismatched and (index == 0 or wanted.shape[axis] == getattr(model, "in_channels", None)):
            return key if _differs_only_along(axis, mismatched[key], wanted) else None, axis
    return None, 1


def _differs_only_along(axis: int, stored: Any, wanted: Tensor) -> bool:
    if not isinstance(stored, Tensor) or stored.ndim != wanted.ndim:
        return False
    return stored.movedim(axis, 0).shape[1:] == wanted.movedim(axis, 0).shape[1:]


def adapt_channels(weight: Tensor, wanted: Tensor, axis: int) -> Tensor:
    """Give a weight the wanted input channels.

    An image layer keeps its answer to a grey picture. Any other keeps its first inputs, and ignores new ones.
    """
    channels, stored = wanted.shape[axis], weight.shape[axis]
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    adapted = weight.new_zeros(wanted.shape)
    if axis != 1 or weight.ndim < 4 or weight[0, 0].numel() == 1:
        shared = min(channels, stored)
        adapted.narrow(axis, 0, shared).copy_(weight.narrow(axis, 0, shared))
        return adapted
    if channels < stored:
        return adapted.index_add_(1, torch.arange(stored) % channels, weight)
    origin = torch.arange(channels) % stored
    copies = origin.bincount()[origin]
    return weight[:, origin] / copies.view(-1, *[1] * (weight.ndim - 2))
