"""Weights that fit a model's shapes, but were trained for a network that computes something else."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from expt._base.constructors import arguments_of
from expt._base.dotted import as_typed
from expt._base.tables import printable
from expt.runs.describe import describe

# They act only in training, or the report shows their effect, or the network checks them itself.
_NOT_COMPARED = {"dropout", "drop_path", "norm_momentum", "initial_values", "num_classes", "in_channels", "variant"}


def _other_arguments(module: nn.Module, trained_as: Mapping[str, Any]) -> Iterator[str]:
    """Of a built-in network. A radius or a patch size changes the outputs, but no shape."""
    own = arguments_of(module)
    if own is None or own["_target_"] != trained_as.get("_target_"):
        return
    for name, parameter in inspect.signature(type(module)).parameters.items():
        theirs, given = describe(trained_as.get(name, parameter.default)), describe(own[name])
        ours = describe(vars(module).get(name)) if given is None else given  # what the network made of None
        if name not in _NOT_COMPARED and theirs not in (given, ours):
            yield printable(f"The weights were trained with model.{name}={as_typed(theirs)}, not {as_typed(ours)}.")


def check_origin(model: nn.Module, keys: Collection[str], trained_as: Mapping[str, Any]) -> list[str]:
    """Warnings about a file with these keys. `trained_as` is its model's config, if expt wrote it.

    A module's `check_pretrained` may add to them, or refuse. It gets that config if it is the network that the config
    names, or `part_of` it.
    """
    warnings: list[str] = []
    loaded, trained_class = model.state_dict().keys() & set(keys), str(trained_as.get("_target_")).rpartition(".")[2]
    for name, module in model.named_modules():
        check, prefix = getattr(type(module), "check_pretrained", None), f"{name}." if name else ""
        if (check or arguments_of(module)) and any(key.startswith(prefix) for key in loaded):
            own = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
            is_same = trained_class == getattr(type(module), "part_of", type(module).__name__)
            warnings += check(module, own, trained_as if is_same else None) if check else []
            warnings += _other_arguments(module, trained_as)
    return warnings
