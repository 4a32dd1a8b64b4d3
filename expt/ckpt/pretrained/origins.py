"""Weights that fit a model's shapes, but were trained for a network that computes something else."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from expt._base.constructors import arguments_of
from expt._base.dotted import as_typed
from expt._base.tables import printable
from expt.runs.describe import describe

# They matter only in training, or show in a shape. A module names more as its `unchecked_arguments`.
_UNCHECKED = {"dropout", "drop_path", "norm_momentum", "num_classes", "in_channels"}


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
    """Of the classes that a config may have named to build it: its own, or that of the network that it is `part_of`."""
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
            warnings += check(module, own, trained_as if is_same else None) if check else []
            warnings += _other_arguments(module, trained_as)
    return [printable(each) for each in warnings]
