"""The config of a run made from Python, and the part of it that can be built again."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

UNKNOWN_DATA = {"_target_": "Splits"}  # as no module has it, it is never built
_PLAIN = (type(None), bool, int, float, str)


def describe(value: Any) -> Any:
    """Plain data that stands for an object: its class, and those arguments that it keeps as attributes.

    Ids are hashed from it, so a class that it can meet, such as `EarlyStopping`, must stay in its module.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, functools.partial):
        return describe(value.func) | describe(value.keywords)
    if inspect.isclass(value) or inspect.isroutine(value):
        return {"_target_": f"{value.__module__}.{value.__qualname__}"}
    if hasattr(value, "tolist"):
        return value.tolist() if math.prod(value.shape) <= 1024 else f"array of shape {tuple(value.shape)}"
    arguments = inspect.signature(type(value).__init__).parameters
    kept = {name: item for name, item in getattr(value, "__dict__", {}).items() if name in arguments}
    # Containers that a user's object was given are often logs that it appends to.
    if not type(value).__module__.startswith("expt."):
        kept = {name: item for name, item in kept.items() if type(item) in _PLAIN}
    return describe(type(value)) | describe(kept)


def is_described(config: Mapping[str, Any]) -> bool:
    return "_target_" not in config["data"]


def with_public_targets(node: Any) -> Any:
    """expt's tasks and transforms keep all their arguments, so their descriptions are configs too."""
    if not isinstance(node, dict):
        return node
    node = {name: with_public_targets(item) for name, item in node.items()}
    if (target := str(node.get("_target_"))).startswith(("expt.tasks.", "expt.transforms.")):
        node["_target_"] = ".".join([*target.split(".")[:2], target.rpartition(".")[2]])
    return node


def buildable_config(config: dict[str, Any], constructors: Mapping[str, Any] | None) -> dict[str, Any]:
    """`config`, if it came from the command. Else what has no public target of expt's in it is only described."""
    if not is_described(config):
        return config
    constructors = constructors or {}
    data = constructors.get("data") or UNKNOWN_DATA
    return config | {
        "model": constructors.get("model") or config["model"],
        "data": data | {"transforms": with_public_targets(config["data"]["transforms"])},
        "task": with_public_targets(config["task"]),
    }
