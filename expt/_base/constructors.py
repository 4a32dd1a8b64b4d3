"""How expt's own networks and data sets were made, so that a run from Python can be rebuilt like one from a config."""

import functools
import importlib
import inspect
import json
import os
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def is_expts(found: Any) -> bool:
    """Whether a class or a function is one of expt's own."""
    return str(getattr(found, "__module__", "")).partition(".")[0] == "expt"


def public_name(found: Any) -> str | None:
    """The shortest name of one of expt's or torch's own classes or functions, which stays when its code moves."""
    modules, name = str(getattr(found, "__module__", "")).split("."), getattr(found, "__name__", "")
    if modules[0] not in ("expt", "torch"):
        return None
    packages = [".".join(modules[: depth + 1]) for depth in range(len(modules))]
    if modules[0] == "expt":
        packages.insert(1, "expt.data")  # which exports the data sets
    for package in packages:
        if getattr(importlib.import_module(package), name, None) is found:
            return f"{package}.{name}"
    return None


def _outline(instance: Any) -> str:
    """A text that changes when a layer or a split is replaced, hooked or set; not by training or moving."""
    is_network = hasattr(instance, "modules")
    members: Any = list if is_network else lambda mapping: list(map(id, mapping.values()))
    return repr(
        [
            (type(owner), name, members(value) if isinstance(value, dict) else value)
            for owner in (instance.modules() if is_network else [instance])
            for name, value in vars(owner).items()
            if name not in ("training", "train", "_constructor")
        ]
    )


def records_arguments(cls: Class) -> Class:
    """Make a class that expt exports keep what its instances were made with."""
    init = vars(cls)["__init__"]

    @functools.wraps(init)
    def recording(self: Any, *positional: Any, **named: Any) -> None:
        init(self, *positional, **named)
        if type(self) is cls:  # a subclass may add anything
            bound = inspect.signature(cls).bind(*positional, **named)
            bound.apply_defaults()
            vars(self)["_constructor"] = {"_target_": public_name(cls), **bound.arguments}, _outline(self)

    cls.__init__ = recording  # type: ignore[misc]
    return cls


def arguments_of(instance: Any) -> dict[str, Any] | None:
    """What one of expt's own was made with, whatever has been done to it since."""
    node: dict[str, Any] | None = vars(instance).get("_constructor", (None, None))[0]
    return node


def constructor_of(instance: Any) -> dict[str, Any] | None:
    """The config that builds `instance`. None unless it is expt's own, and has not been altered since."""
    node, outline = vars(instance).get("_constructor", (None, None))
    if node is None or outline != _outline(instance):
        return None
    try:
        return dict(json.loads(json.dumps(node, default=os.fspath)))
    except TypeError:  # an argument that no config can hold
        return None
