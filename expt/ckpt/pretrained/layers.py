"""What a model's layers make of stored weights that do not fit as they are, or were trained for other arithmetic.

A layer takes part through optional attributes: `input_axis`, `norms_of_layers()`, `check_pretrained()`, `part_of` and
`unchecked_arguments`.
"""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from expt._base.constructors import arguments_of
from expt._base.dotted import as_typed
from expt._base.patterns import select
from expt._base.seeding import own_random_state
from expt._base.tables import printable
from expt.runs.describe import describe

DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# They matter only in training, or show in a shape. A module names more as its `unchecked_arguments`.
_UNCHECKED = {"dropout", "drop_path", "norm_momentum", "num_classes", "in_channels"}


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


def _layer(model: nn.Module, key: str) -> nn.Module | None:
    return dict(model.named_modules(remove_duplicate=False)).get(layer_of(key))


def reshaped(model: nn.Module, key: str, stored: Any, wanted: Any) -> Tensor | None:
    """The weight of a linear layer or a 1x1 convolution as that of the model's kind of them, if that is another."""
    if not (isinstance(stored, Tensor) and isinstance(wanted, Tensor) and 2 <= stored.ndim != wanted.ndim >= 2):
        return None
    is_pointwise = {*stored.shape[2:], *wanted.shape[2:]} == {1} and key.rpartition(".")[2] == "weight"
    if not (is_pointwise and isinstance(_layer(model, key), DENSE)):
        return None
    return stored.reshape(*stored.shape[:2], *wanted.shape[2:])


class _PathTracer(fx.Tracer):
    """Looks only into the modules that hold `layer`, and into sequences."""

    proxy_buffer_attributes = True  # so that a forward that counts its calls changes nothing

    def __init__(self, layer: str) -> None:
        super().__init__()
        self._layer = layer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not (self._layer.startswith(f"{module_qualified_name}.") or isinstance(m, nn.Sequential))


def _fed_within(owner: nn.Module, layer: str, training: bool) -> str | None:
    """The module of `owner` that alone takes the output of its `layer`, and takes nothing else."""
    if declared := getattr(owner, "norms_of_layers", None):  # a layer that no trace can follow says it
        return dict[str, str](declared()).get(layer)
    (traced := copy.copy(owner)).training = training
    try:
        with own_random_state():
            calls = [node for node in _PathTracer(layer).trace(traced).nodes if node.op == "call_module"]
    except Exception:  # noqa: BLE001 (a forward that looks at its input can raise anything; then nothing is known)
        return None
    own = [node for node in calls if node.target == layer]
    if len(own) != 1 or len(users := list(own[0].users)) != 1 or users[0] not in calls:
        return None
    return str(users[0].target) if sum(node.target == users[0].target for node in calls) == 1 else None


def _norm_after(model: nn.Module, layer: str) -> str | None:
    parts = layer.split(".")
    for depth in reversed(range(len(parts))):
        owner, within = model.get_submodule(".".join(parts[:depth])), ".".join(parts[depth:])
        if fed := _fed_within(owner, within, training=False):
            if fed != _fed_within(owner, within, training=True):
                return None
            name = ".".join([*parts[:depth], fed])
            return name if isinstance(model.get_submodule(name), _NORMS) else None
    return None


def folded(model: nn.Module, key: str, bias: Any, values: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]] | None:
    """Fold a bias that the model's layer lacks. Returns how, and the `values` that change; None if it is lost.

    A BatchNorm takes away the mean, so in training a bias before it has no effect. In evaluation it takes away the
    running mean, which has learned to hold that bias.
    """
    weight = values.get(f"{layer_of(key)}.weight")
    if key.rpartition(".")[2] != "bias" or not (isinstance(bias, Tensor) and isinstance(weight, Tensor)):
        return None
    if not is_linear(_layer(model, key)) or bias.shape != weight.shape[:1] or not bias.isfinite().all():
        return None
    if not bias.any():
        return "zero, so not needed", {}
    mean = values.get(name := f"{_norm_after(model, layer_of(key))}.running_mean")
    if not isinstance(mean, Tensor) or mean.shape != bias.shape:
        return None
    exact = torch.promote_types(mean.dtype, torch.float32)
    return f"folded into {layer_of(name)}", {name: mean.to(exact) - bias.to(exact)}


def _other_arguments(module: nn.Module, trained_as: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each recorded argument that differs from the file's. It may change the outputs, but no shape."""
    own = arguments_of(module)
    if own is None or own["_target_"] != trained_as.get("_target_"):
        return
    unchecked = {*_UNCHECKED, *getattr(module, "unchecked_arguments", ())}
    for name, parameter in inspect.signature(type(module)).parameters.items():
        theirs, ours = describe(trained_as.get(name, parameter.default)), describe(own[name])
        if name not in unchecked and None not in (theirs, ours) and theirs != ours:
            yield f"The weights were trained with model.{name}={as_typed(theirs)}, not {as_typed(ours)}."


def _names_of(module: nn.Module, holder: nn.Module) -> set[str]:
    """The classes that a config may have named to build a module: its own, or the network's that it is `part_of`."""
    whole = getattr(type(module), "part_of", type(module).__name__)
    is_in_whole = any(base.__name__ == whole for base in type(holder).__mro__)
    return {whole, type(holder).__name__} if is_in_whole else {whole}


def check_origin(model: nn.Module, keys: Collection[str], trained_as: Mapping[str, Any]) -> list[str]:
    """Warnings about a file with these keys. `trained_as` is its model's config, if expt wrote it.

    A module's `check_pretrained` may add to them, or refuse. It gets that config if that built a module like it.
    """
    warnings: list[str] = []
    loaded, trained_class = model.state_dict().keys() & set(keys), str(trained_as.get("_target_")).rpartition(".")[2]
    for name, module in model.named_modules():
        check, prefix = getattr(type(module), "check_pretrained", None), f"{name}." if name else ""
        if (check or arguments_of(module)) and any(key.startswith(prefix) for key in loaded):
            own = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
            is_same = trained_class in _names_of(module, model.get_submodule(name.rpartition(".")[0]))
            if check:
                warnings += check(module, own, trained_as if is_same else None)
            warnings += _other_arguments(module, trained_as)
    return [printable(each) for each in warnings]
