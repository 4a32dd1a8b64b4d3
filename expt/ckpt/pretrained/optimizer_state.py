"""Another program's optimizer state, by the names of the model's parameters."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.trees import walk
from expt.ckpt.pretrained.entries import is_optimizer
from expt.ckpt.pretrained.keys import unwrapped_forms
from expt.ckpt.pretrained.plan import Plan
from expt.errors import ConfigError

States = dict[str, dict[str, Any]]
_WITHOUT = "or start without it: ckpt.init.optimizer=false."
_STATISTICS = re.compile(r"(running_mean|running_var|num_batches_tracked)$")


def _shape(state: Mapping[str, Any]) -> torch.Size | None:
    shapes = [value.shape for value in state.values() if isinstance(value, Tensor) and value.ndim]
    return max(shapes, key=torch.Size.numel, default=None)


def _by_position(groups: list[list[Any]], states: Mapping[Any, Any], parameters: dict[str, Tensor]) -> dict[Any, str]:
    """Name the parameters that torch has numbered group by group, and within a group in the model's order."""
    numbers = [number for group in groups for number in group]
    shapes = {number: _shape(states.get(number, {})) for number in numbers}
    if len(numbers) == len(parameters):
        in_order = dict(zip(numbers, parameters, strict=True))
        if all(shapes[number] in (None, parameters[key].shape) for number, key in in_order.items()):
            return in_order
    keys: dict[Any, str] = {}
    for shape in set(shapes.values()) - {None}:
        holders = [held for group in groups if (held := [number for number in group if shapes[number] == shape])]
        alike = [key for key, value in parameters.items() if value.shape == shape]
        if len(holders) > 1 or len(holders[0]) != len(alike):
            raise ConfigError(
                "The file's optimizer state has no parameter names, and its order and shapes do not tell them. Save "
                f"it from an optimizer that was given model.named_parameters(), {_WITHOUT}"
            )
        keys |= zip(holders[0], alike, strict=True)
    return keys


def _file_parameters(model: nn.Module, plan: Plan) -> dict[str, Tensor]:
    """The file's tensors, less buffers and second names of tied weights."""
    own = dict(model.named_parameters())
    others = {source for key, item in plan.origins.items() if key not in own for source in item.sources}
    return {
        key: value
        for key, value in plan.entry.tensors.items()
        if isinstance(value, Tensor) and value.is_floating_point() and not (key in others or _STATISTICS.search(key))
    }


def _by_name(names: Mapping[Any, str], parameters: Iterable[str]) -> dict[Any, str]:
    """Match the optimizer's names to the state dict's, which may have seen the model in other wrappers."""
    keys = {form: key for key in parameters for form in unwrapped_forms(key)}
    return {
        number: next((keys[form] for form in unwrapped_forms(name) if form in keys), name)
        for number, name in names.items()
    }


def _fuse(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        name: torch.cat([part[name] for part in parts])
        if isinstance(value, Tensor) and value.ndim
        else copy.deepcopy(value)
        for name, value in parts[0].items()
    }


def optimizer_states(content: Any, model: nn.Module, plan: Plan) -> States:
    """The file's state of each parameter that is loaded as it is. One that is reset or adapted gets none."""
    found, parameters = list(filter(is_optimizer, walk(content, 2))), _file_parameters(model, plan)
    if len(found) != 1:
        raise ConfigError(f"{plan.report.source} holds {len(found)} optimizer states. Give a file with one, {_WITHOUT}")
    groups, states = found[0]["param_groups"], found[0]["state"]
    if all(isinstance(number, str) for number in states):
        keys = _by_name({name: name for name in states}, parameters)
    elif all("param_names" in group for group in groups):
        pairs = (pair for group in groups for pair in zip(group["params"], group["param_names"], strict=False))
        keys = _by_name(dict(pairs), parameters)
    else:
        keys = _by_position([group["params"] for group in groups], states, parameters)
    by_key = {keys[number]: dict(state) for number, state in states.items() if number in keys}
    taken = {
        name: _fuse([by_key[source] for source in plan.origins[name].sources])
        for name, _ in model.named_parameters()
        if name in plan.origins and by_key.keys() >= set(plan.origins[name].sources)
    }
    if not taken:
        raise ConfigError(f"{plan.report.source} has no optimizer state for what it loads. Use another, {_WITHOUT}")
    return taken


def check_kind(optimizer: torch.optim.Optimizer, states: States) -> None:
    """Refuse state that lacks what `optimizer` keeps, which one step on a dummy parameter shows."""
    signature, dummy = inspect.signature(type(optimizer)), nn.Parameter(torch.ones(2, 2))
    settings = {name: value for name, value in optimizer.defaults.items() if name in signature.parameters}
    settings |= dict.fromkeys(settings.keys() & {"fused", "capturable"}, False)
    probe = type(optimizer)([dummy], **settings)
    dummy.grad = torch.ones(2, 2)
    probe.step(lambda: 0.0)
    kept, stored = set(probe.state[dummy]), {name for state in states.values() for name in state}
    if not kept or kept - stored:
        raise ConfigError(
            f"The file's optimizer kept {', '.join(sorted(stored))}, but this {type(optimizer).__name__} keeps "
            f"{', '.join(sorted(kept)) or 'nothing'}. Choose the optimizer that the file was trained with, {_WITHOUT}"
        )


def give_states(optimizer: torch.optim.Optimizer, model: nn.Module, states: States) -> None:
    """Load the parameters' states into an optimizer, whose settings stay its own."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    ordered = [names.get(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    state = {number: states[name] for number, name in enumerate(ordered) if name in states}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
