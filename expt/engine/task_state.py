"""The state of a task that has no `state_dict` for it: the counters and tensors that it keeps as attributes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.constructors import is_expts
from expt.ckpt.state import Stateful, is_same
from expt.data.batches import map_tensors, on_cpu, tensors_in


def _keeps_its_own(task: Any) -> bool:
    """Whether a task has methods for its state, other than those of every module."""
    methods = "state_dict", "get_extra_state"
    is_usual_module = all(getattr(type(task), name, None) is getattr(nn.Module, name) for name in methods)
    return isinstance(task, Stateful) and not is_usual_module


def _is_value(value: Any) -> bool:
    """Whether it is a number or a tensor. A flag is none, as it often stands for something that was done, as a hook."""
    if type(value) is tuple:
        return all(map(_is_value, value))
    return type(value) in (int, float, type(None)) or (
        type(value) is Tensor and not (value.is_leaf and value.requires_grad)
    )


def _copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


class TaskAttributes:
    """The numbers and tensors among a task's attributes that have changed since this object was made.

    It has none if the task has been given another object meanwhile, of which they may tell. Without a `device`, tensors
    that lay on one are not loaded.
    """

    def __init__(self, task: Any, device: torch.device | None = None) -> None:
        self._attributes, self._device = getattr(task, "__dict__", {}), device
        self._first = {name: _copied(each) if _is_value(each) else each for name, each in self._attributes.items()}

    def _changed(self) -> dict[str, Any]:
        values = {name: each for name, each in self._attributes.items() if _is_value(each)}
        first = self._first
        return {k: each for k, each in values.items() if k not in first or not is_same(on_cpu(each), on_cpu(first[k]))}

    def state_dict(self) -> dict[str, Any]:
        objects = {
            k: each for k, each in self._attributes.items() if not (_is_value(each) or isinstance(each, bool | str))
        }
        has_new_object = any(self._first.get(name) is None for name in objects)
        values = {} if has_new_object else self._changed()
        on_device = [name for name, value in values.items() if not all(each.is_cpu for each in tensors_in(value))]
        return {"values": _copied(values), "on_device": on_device}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_dict()["values"]:
            if name in self._first:
                self._attributes[name] = _copied(self._first[name])
            else:
                del self._attributes[name]
        for name, value in state["values"].items():
            if name not in state["on_device"]:
                self._attributes[name] = _copied(value)
            elif self._device is not None:
                self._attributes[name] = map_tensors(lambda tensor: tensor.to(self._device, copy=True), value)


def attributes_of(task: Any, device: torch.device | None = None) -> TaskAttributes | None:
    """What has to be saved of a task beside its own state. expt's tasks keep nothing from step to step."""
    return None if _keeps_its_own(task) or is_expts(type(task)) else TaskAttributes(task, device)


def saved_state(task: Any, device: torch.device) -> Callable[[], object]:
    """A function that gives a task the state that it has now. Of its modules' tensors, that is only the buffers."""
    owner = task if _keeps_its_own(task) else TaskAttributes(task, device)
    state = copy.deepcopy(owner.state_dict())
    named = task.named_buffers() if isinstance(task, nn.Module) else ()
    buffers = {name: each.detach().clone() for name, each in named if not nn.parameter.is_lazy(each)}

    def restore() -> None:
        owner.load_state_dict(state)
        for name, before in buffers.items():
            task.get_buffer(name).data = before

    return restore
