"""Builds objects from a checked config.

It follows the rules of Hydra's `instantiate`, but works on plain data, so that text is never resolved
twice, and lets an exception in the user's constructor through as it is.
"""

import functools
import re
from typing import Any

from torch import nn

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.config.check import EXTRA_KEYS, FROM_DATA
from expt.config.targets import SPECIAL_KEYS, inherited_defaults, locate, parameters_of
from expt.data.protocol import adopt_members
from expt.data.splits import Splits, Transforms
from expt.engine.experiment import Components
from expt.engine.optimizers import ExtraOptim, ParamGroups
from expt.engine.settings import Settings
from expt.errors import ConfigError

_TOO_LARGE = re.compile("can't allocate memory|Overflow when unpacking long|size calculation overflowed")


def build(node: Any, key: str) -> Any:
    if isinstance(node, list):
        return [build(item, f"{key}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: build(value, f"{key}.{name}") for name, value in node.items()}
    given = node.get("_args_", []), {name: value for name, value in node.items() if name not in SPECIAL_KEYS}
    positional, named = (build(part, key) for part in given) if node.get("_recursive_", True) else given
    call = functools.partial(locate(node["_target_"], key), *positional, **named)
    try:
        return call if node.get("_partial_") else call()
    except ConfigError as error:
        if key in str(error):
            raise
        raise ConfigError(f"In {key}: {error}") from error
    except (MemoryError, RuntimeError, TypeError, ValueError) as error:
        if (name := _fixed_by_subclass(error, call)) is not None:
            return build(_without(node, name), key)
        if not (isinstance(error, MemoryError) or _TOO_LARGE.search(str(error))):
            raise
        cause = str(error).partition("\n")[0] or "out of memory"
        raise ConfigError(f"{key} is too large to build here ({cause}). Lower the sizes under {key}.") from error


def _fixed_by_subclass(error: Exception, call: functools.partial[Any]) -> str | None:
    """The argument that a subclass gives its base class itself, beside `**kwargs` that hold only the default for it."""
    if twice := re.search(r"got multiple values for (?:keyword )?argument '(\w+)'", str(error)):
        defaults, name = inherited_defaults(call.func), twice[1]
        if name in defaults and name in call.keywords and call.keywords[name] == defaults[name]:
            return name
    return None


def _without(node: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key not in names}


def _extra_optim(node: dict[str, Any], key: str) -> ExtraOptim:
    own = {name: build(node[name], f"{key}.{name}") for name in EXTRA_KEYS if name in node}
    return ExtraOptim(build(_without(node, *EXTRA_KEYS) | {"_partial_": True}, key), **own)


def build_components(config: dict[str, Any], seed: int) -> Components:
    seed_globals(derive_seed(seed, Draw.COMPONENTS))
    extra = config["optim"].get("extra", {})
    return Components(
        settings=Settings(**config["engine"]),
        transforms=Transforms(**build(config["data"]["transforms"], "data.transforms")),
        optim=build(_without(config["optim"], "groups", "extra") | {"_partial_": True}, "optim"),
        extra_optim={name: _extra_optim(node, f"optim.extra.{name}") for name, node in extra.items() if node},
        groups=ParamGroups(**config["optim"]["groups"]),
        callbacks={name: each for name, each in build(config["callbacks"], "callbacks").items() if each is not None},
        **{group: build(config[group], group) for group in ("task", "sched", "dist", "ckpt", "log")},
    )


def build_data(config: dict[str, Any], seed: int) -> Splits:
    seed_globals(derive_seed(seed, Draw.DATA))
    data = build(_without(config["data"], "transforms"), "data")
    if not isinstance(data, Splits):
        raise ConfigError(
            f"data._target_ must give an expt.Splits, not a {type(data).__name__}. Write `_target_: expt.Splits`, "
            "and below it `train: {_target_: ...}` and `val: {_target_: ...}`."
        )
    adopt_members(data, locate(config["data"]["_target_"], "data"))
    return data


def wanted_from_data(node: dict[str, Any]) -> dict[str, bool]:
    """The arguments of FROM_DATA that the model takes and its config omits, and whether each is required."""
    parameters = parameters_of(locate(node["_target_"], "model")) or {}
    given = [*node, *list(parameters)[: len(node.get("_args_", ()))]]
    wanted = (parameters[name] for name in FROM_DATA if name in parameters and name not in given)
    return {parameter.name: parameter.default is parameter.empty for parameter in wanted}


def build_model(config: dict[str, Any], data: Splits, transforms: Transforms, seed: int) -> nn.Module:
    node = dict(config["model"])
    seed_globals(derive_seed(seed, Draw.DATA, 1))
    for name, is_required in wanted_from_data(node).items():
        value = data.num_classes if name == "num_classes" else data.find_in_channels(transforms)
        if value is not None:
            node[name] = value
        elif is_required:
            raise ConfigError(f"The model needs {name}, which the data does not tell. Set data.{name} or model.{name}.")
    seed_globals(derive_seed(seed, Draw.MODEL))
    model = build(node, "model")
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_ must give a torch.nn.Module, not a {type(model).__name__}.")
    return model
