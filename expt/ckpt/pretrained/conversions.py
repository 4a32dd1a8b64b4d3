"""Stored tensors in another form that computes the same: 1x1 convolutions as linear layers, and biases in norms."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from expt._base.seeding import own_random_state
from expt.ckpt.pretrained.layers import DENSE, is_linear, layer_of

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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
    """For a bias that the model's layer lacks: what becomes of it, and the `values` that change. None if it is lost.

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
