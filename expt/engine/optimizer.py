"""The optimizer, with its rate set from outside and its state stored by parameter name."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from expt.constraints import NonNegativeFloat, check_value
from expt.dist.shards import cut_like
from expt.engine.fusing import fused_step, lay_out_state, may_fuse
from expt.engine.param_groups import ParamGroups
from expt.errors import ConfigError

OptimizerFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


def _make(factory: OptimizerFactory, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    try:
        optimizer = factory(groups)
    except ValueError as error:  # how torch's optimizers refuse their arguments
        raise ConfigError(f"The optimizer refuses its settings: {error}. Correct the keys under optim.") from error
    if not hasattr(optimizer, "param_groups") or optimizer.param_groups[0].get("lr") is None:
        raise ConfigError(f"optim must build an optimizer with a learning rate, not a {type(optimizer).__name__}.")
    check_value("optim.lr", float(optimizer.param_groups[0]["lr"]), NonNegativeFloat)
    return optimizer


def try_optimizer(factory: OptimizerFactory) -> torch.optim.Optimizer:
    """An optimizer for a dummy parameter, to learn about it before there is a model."""
    return _make(factory, [{"params": [nn.Parameter(torch.zeros(2, 2))]}])


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Optimizer:
    def __init__(self, factory: OptimizerFactory, groups: ParamGroups, model: nn.Module) -> None:
        has_weight_decay = "weight_decay" in try_optimizer(factory).param_groups[0]
        self.inner = _make(factory, groups.split(model, has_weight_decay))
        self.peak_rate = float(self.inner.param_groups[0]["lr"])
        self.parameters = [parameter for group in self.inner.param_groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = [names[parameter] for parameter in self.parameters]
        self._chooses_fusing = may_fuse(self.inner, self.parameters)
        if self._chooses_fusing:
            for group in self.inner.param_groups:
                group["fused"] = True
        self._configured = [{key: repr(value) for key, value in group.items()} for group in self._group_settings()]

    def _group_settings(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self.inner.param_groups]

    def set_rate(self, rate: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)

    def step(self) -> None:
        if self._chooses_fusing:
            fused_step(self.inner, self.parameters)
        else:
            self.inner.step()

    def state_dict(self) -> dict[str, Any]:
        """Settings come from the config, so of the groups only what has changed since is restored."""
        state = self.inner.state_dict()
        state["state"] = {self._names[index]: values for index, values in state["state"].items()}
        state["param_groups"] = [
            {**group, "params": [self._names[index] for index in group["params"]]} for group in state["param_groups"]
        ]
        state["adapted"] = [
            [key for key, value in group.items() if repr(value) != configured.get(key)]
            for group, configured in zip(self._group_settings(), self._configured, strict=True)
        ]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        adapted = {
            name: {key: group[key] for key in keys}
            for group, keys in zip(state["param_groups"], state["adapted"], strict=True)
            for name in group["params"]
        }
        groups = self.inner.state_dict()["param_groups"]
        by_index = {
            index: {key: cut_like(value, parameter) for key, value in state["state"][name].items()}
            for index, (name, parameter) in enumerate(zip(self._names, self.parameters, strict=True))
            if name in state["state"]
        }
        self.inner.load_state_dict(
            {key: value for key, value in state.items() if key != "adapted"}
            | {
                "state": by_index,
                "param_groups": [group | adapted.get(self._names[group["params"][0]], {}) for group in groups],
            }
        )
        if self._chooses_fusing or self.inner.defaults.get("fused"):
            lay_out_state(self.inner)
