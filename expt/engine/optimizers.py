"""An optimizer with its schedule and the clipping of its gradients. Its state is stored by parameter name."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from expt._base.compat import foreach
from expt._base.timeline import Timeline
from expt._base.validation import NonNegativeFloat, check_value
from expt.dist.collectives import all_sum
from expt.dist.environment import rank, world_size
from expt.dist.shards import is_sharded, local_shard, shard_like
from expt.engine.settings import Settings
from expt.errors import ConfigError
from expt.sched import Schedule

OptimizerFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
# torch's fused kernels, which it does not use unless it is told to.
_FUSED_ON: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("cpu", "cuda", "mps"),
    torch.optim.AdamW: ("cpu", "cuda", "mps"),
    torch.optim.SGD: ("cpu", "cuda", "mps"),
    torch.optim.Adagrad: ("cpu",),
}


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


def _may_fuse(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether there is a kernel for this optimizer and these parameters, and the config leaves the choice."""
    settings = optimizer.defaults
    devices = _FUSED_ON.get(type(optimizer), ())  # not for a subclass, whose step may do anything
    if settings.get("differentiable") or settings.get("fused") is not None or settings.get("foreach") is not None:
        return False
    return len({each.dtype for each in parameters}) == 1 and all(
        type(each) is nn.Parameter  # not sharded
        and each.device.type in devices
        and each.dtype in (torch.float32, torch.float64)
        and each.layout == torch.strided
        and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
        for each in parameters
    )


def _fits_kernel(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """SGD and Adagrad fuse no sparse gradient, and SGD no parameter's first step with another's later one."""
    stepping = [parameter for parameter in group["params"] if parameter.grad is not None]
    has_state = {bool(optimizer.state.get(parameter)) for parameter in stepping}
    return len(has_state) < 2 and not any(parameter.grad.is_sparse for parameter in stepping)


class Optimizer:
    def __init__(
        self,
        factory: OptimizerFactory,
        groups: list[dict[str, Any]],
        model: nn.Module,
        schedule: Schedule,
        timeline: Timeline,
        settings: Settings,
    ) -> None:
        self.inner, self.schedule, self._timeline = _make(factory, groups), schedule, timeline
        self.rate = self._peak_rate = float(self.inner.param_groups[0]["lr"])
        self.parameters = [parameter for group in self.inner.param_groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = [names[parameter] for parameter in self.parameters]
        self._clip_norm, self._norm_type = settings.clip_norm, settings.clip_norm_type
        self._is_sharded, self._needs_closure = is_sharded(self.parameters[0]), needs_closure(self.inner)
        self._fuses = _may_fuse(self.inner, self.parameters)
        for group in self.inner.param_groups if self._fuses else ():
            group["fused"] = True
        self._configured = [{key: repr(value) for key, value in group.items()} for group in self._group_settings()]

    def rate_at(self, step: int) -> float:
        return float(self.schedule(self._peak_rate, step, self._timeline))

    def set_rate(self, step: int) -> None:
        self.rate = self.rate_at(step)
        for group in self.inner.param_groups:
            group["lr"] = self.rate * group.get("lr_scale", 1.0)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _gradients(self) -> list[Tensor]:
        gradients = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return list(map(local_shard, gradients)) if self._is_sharded else gradients

    def gradient_norms(self) -> Sequence[Tensor]:
        """Of each gradient, or of this rank's shard of it, on the device."""
        dense = [each.coalesce().values() if each.is_sparse else each for each in self._gradients()]
        dense = [each for each in dense if each.numel()]
        return foreach("norm")(dense, self._norm_type) if dense else ()

    def _total_norm(self, norms: Sequence[float]) -> float:
        return math.hypot(*norms) if self._norm_type == 2 else float(np.linalg.norm([0.0, *norms], self._norm_type))

    def scale_and_clip(self, factor: float, norms: Sequence[float], keep_graph: bool) -> float:
        """Returns the gradients' norm between the two. `norms` are the values of `gradient_norms()`."""
        norm = self._total_norm(norms)
        if self._is_sharded:
            of_ranks = torch.zeros(world_size(), dtype=torch.float64)
            of_ranks[rank()] = norm
            norm = self._total_norm(all_sum(of_ranks).tolist())
        norm *= factor
        if keep_graph:  # second derivatives must see the factor
            for parameter in self.parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad * factor
            factor = 1.0
        if self._clip_norm is not None:
            factor *= min(1.0, self._clip_norm / (norm + 1e-6))
        if factor != 1 and (gradients := self._gradients()):
            with torch.no_grad():
                foreach("mul_")(gradients, factor)
        return norm

    def step(self, loss: float, recompute: Callable[[], float]) -> None:
        """The gradients of `loss` are in place. `recompute` makes both anew."""
        if self._needs_closure:
            known = [loss]
            closure: Any = lambda: torch.tensor(known.pop() if known else recompute())  # noqa: E731
            self.inner.step(closure)
            return
        if self._fuses and not isinstance(self.inner, torch.optim.Adam):
            for group in self.inner.param_groups:
                group["fused"] = _fits_kernel(self.inner, group)
        self.inner.step()
        if self._fuses:  # the kernels do not tell autograd what they have changed
            torch.autograd.graph.increment_version(self.parameters)

    def _group_settings(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "params"} for group in self.inner.param_groups]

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
        groups = [group | adapted.get(self._names[group["params"][0]], {}) for group in groups]
        by_index = {
            index: {key: shard_like(value, parameter) for key, value in state["state"][name].items()}
            for index, (name, parameter) in enumerate(zip(self._names, self.parameters, strict=True))
            if name in state["state"]
        }
        others = {key: value for key, value in state.items() if key != "adapted"}
        self.inner.load_state_dict(others | {"state": by_index, "param_groups": groups})
        # A fused kernel walks a parameter and its state in the order of their memory, so they need equal strides.
        for parameter, own in self.inner.state.items() if self._fuses or self.inner.defaults.get("fused") else ():
            for key, value in own.items():
                if (
                    isinstance(value, Tensor)
                    and value.shape == parameter.shape
                    and value.stride() != parameter.stride()
                ):
                    own[key] = torch.empty_like(parameter).copy_(value)

    def load_initial_state(self, states: dict[str, Any]) -> None:
        """Another program's state of each parameter, by its name."""
        if states:
            self.load_state_dict(self.state_dict() | {"state": states})
