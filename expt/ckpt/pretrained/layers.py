"""The two layers whose size may differ from the file's: the head and the input layer."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from expt._base.patterns import select
from expt.nn import SubmanifoldConv3d

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def head_keys(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Of the layers that `patterns` name, or else of the last one with parameters, in the order of definition."""
    keys = list(model.state_dict())
    if patterns:
        return select(keys, patterns, "ckpt.init.heads")
    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    return [key for key in keys if layers and layer_of(key) == layers[-1]]


def input_weight(model: nn.Module, mismatched: Collection[str]) -> str | None:
    """Which of the `mismatched` keys is the weight of the input layer.

    That is the first linear or convolutional layer, or a later one that takes the model's `in_channels`, as in a
    PointNet behind its T-Net.
    """
    kinds = (nn.Linear, SubmanifoldConv3d, *CONVOLUTIONS)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, kinds)]
    for index, (name, module) in enumerate(layers):
        key = f"{name}.weight".lstrip(".")
        if key in mismatched and (index == 0 or module.weight.shape[1] == getattr(model, "in_channels", None)):
            return key
    return None


def has_channels_last(model: nn.Module, key: str) -> bool:
    return isinstance(model.get_submodule(layer_of(key)), SubmanifoldConv3d)


def differs_only_in_channels(stored: Tensor, wanted: Tensor, channels_last: bool) -> bool:
    if channels_last:
        return stored.shape[:-1] == wanted.shape[:-1]
    return stored.ndim == wanted.ndim and (len(stored), *stored.shape[2:]) == (len(wanted), *wanted.shape[2:])


def adapt_channels(weight: Tensor, wanted: Tensor, channels_last: bool) -> Tensor:
    """An image layer keeps its answer to a grey picture. Any other keeps its first inputs, and ignores new ones."""
    if channels_last:
        return adapt_channels(weight.flatten(0, -2), wanted.flatten(0, -2), False).view(wanted.shape)
    channels = wanted.shape[1]
    weight, stored = weight.to(torch.promote_types(weight.dtype, torch.float32)), weight.shape[1]
    adapted = weight.new_zeros(len(weight), channels, *weight.shape[2:])
    if weight.ndim < 4 or weight[0, 0].numel() == 1:
        adapted[:, :stored] = weight[:, :channels]
        return adapted
    if channels < stored:
        return adapted.index_add_(1, torch.arange(stored) % channels, weight)
    origin = torch.arange(channels) % stored
    copies = origin.bincount()[origin]
    return weight[:, origin] / copies.view(-1, *[1] * (weight.ndim - 2))
