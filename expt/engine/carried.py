"""Tensors that one forward pass leaves in an attribute for the next, as a recurrent network does its hidden state."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from expt._base.reach import OF_EVERY_MODULE
from expt._base.trees import members, walk
from expt.accepting import refuse
from expt.data.batches import map_tensors, tensors_in
from expt.data.loader import MicroBatch
from expt.data.order import Batching
from expt.dist.environment import world_size
from expt.errors import ConfigError

_MOST_MEMBERS = 64  # of a list or a dict that may be a state
_NOT_WATCHING = contextlib.nullcontext()


def _is_state(value: Any, depth: int = 3) -> bool:
    """Whether it is a tensor, or a few in plain containers."""
    if type(value) in (list, tuple, dict):
        return depth > 0 and len(value) <= _MOST_MEMBERS and all(_is_state(v, depth - 1) for _, v in members(value))
    return value is None or (type(value) is Tensor and not (value.is_leaf and value.requires_grad))


def _shapes(value: Any) -> list[torch.Size]:
    return [each.shape for each in tensors_in(value)]


class _Reads(TorchFunctionMode):
    """Notes which of some attributes' tensors are computed with. Their shapes and types do not count."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._names = {id(tensor): name for name, value in values.items() for tensor in tensors_in(value)}
        self.found: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if isinstance(result, Tensor | tuple) and not (name.endswith("_like") or name.startswith("new")):
            given = () if isinstance(result, torch.Size) else walk((args, kwargs), 3, _MOST_MEMBERS)
            self.found.update(self._names[id(each)] for each in given if id(each) in self._names)
        return result


class CarriedState:
    """The plain attributes of a model and a task that a pass reads and then replaces. The first two steps show which.

    They are saved with the run. One is `recurrent` if it has a row for each sample, and is carried in evaluation mode
    too. It belongs to the samples' sequences, so each split begins with it as it was built, and training gets it back.
    """

    def __init__(self, model: nn.Module | None, task: Any, device: torch.device | None = None) -> None:
        owners = {"task": task}
        for prefix, root in {"task": task, "model": model}.items():
            owners |= dict(root.named_modules(prefix=prefix)) if isinstance(root, nn.Module) else {}
        self._owners = {name: getattr(each, "__dict__", {}) for name, each in owners.items()}
        self._device, self._built = device, self._values()
        self._replaced: set[str] = set()  # by the last pass that was watched
        self._saved: set[str] = set()
        self._step = 0
        self._untried: MicroBatch | None = None
        self.recurrent: set[str] = set()

    def _values(self) -> dict[str, Any]:
        """Each attribute that may be a state, in containers of its own."""
        return {
            f"{owner}.{name}": map_tensors(lambda tensor: tensor, value)
            for owner, attributes in self._owners.items()
            for name, value in attributes.items()
            if name not in OF_EVERY_MODULE and _is_state(value)
        }

    def _set(self, names: Iterable[str], values: Mapping[str, Any]) -> None:
        for name in names:
            owner, _, attribute = name.rpartition(".")
            attributes = self._owners.get(owner, {})
            if name in values:
                attributes[attribute] = map_tensors(lambda tensor: tensor, values[name])
            else:
                attributes.pop(attribute, None)

    @contextlib.contextmanager
    def _observed(self) -> Iterator[set[str]]:
        """Fill the set with what the block reads and replaces, of that which the pass before has replaced."""
        before, carried = self._values(), set[str]()
        reads = _Reads({name: before.get(name) for name in self._replaced})
        with contextlib.ExitStack() as stack:
            if self._replaced:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(reads)
            yield carried
        old = {id(each) for each in tensors_in(before)}
        self._replaced = {k for k, v in self._values().items() if any(id(each) not in old for each in tensors_in(v))}
        carried |= reads.found & self._replaced

    def watching(self, batch: MicroBatch, step: int) -> contextlib.AbstractContextManager[None]:
        """A context for each forward pass of training."""
        is_due = (step == 1 and not self._step) or (step == 2 and self._replaced and not self._untried)
        return self._watched(batch, step) if is_due else _NOT_WATCHING

    @contextlib.contextmanager
    def _watched(self, batch: MicroBatch, step: int) -> Iterator[None]:
        with self._observed() as carried:
            yield
        self._step, self._saved = step, self._replaced if step == 1 else carried
        self._untried = batch if carried else None

    def take_back_first_step(self) -> None:
        self._set(self._replaced, self._built)
        self._step, self._replaced = 0, set()

    @property
    def awaits_trial(self) -> bool:
        return self._untried is not None

    def find_recurrent(self, evaluate: Callable[[MicroBatch], None]) -> None:
        """Try the batch that has shown carried state in evaluation mode."""
        assert self._untried is not None
        batch, self._untried, values, replaced = self._untried, None, self._values(), self._replaced
        size = len(batch.indices)

        def has_rows(name: str) -> bool:  # a single sample may be a whole batch
            shapes = _shapes(values[name])
            is_as_built = shapes == _shapes(self._built.get(name))  # so that a size fits by chance
            return not is_as_built and any(len(shape) > 1 and (size in shape or size == 1) for shape in shapes)

        if with_rows := set(filter(has_rows, self._saved)):
            with self._observed() as carried:
                evaluate(batch)
            after = self._values()  # what grows is a record of the passes, such as their predictions
            self.recurrent = {name for name in carried & with_rows if _shapes(after[name]) == _shapes(values[name])}
            self._set(replaced | self._replaced, values)

    def check(self, batching: Batching, is_shuffled: bool = False) -> None:
        """Refuse batches in which a recurrent state would reach other sequences than its own."""
        if not self.recurrent:
            return
        if is_shuffled:
            cause = "the samples are shuffled. Give expt.Splits sampler=SequentialSampler(train)"
        elif world_size() > 1 and not batching.whole:
            cause = "each rank would score another stretch of a split. Give the task `whole_batch = True`"
        elif batching.samples_per_pass < batching.batch_size and not batching.whole:
            cause = "the next micro-batch holds other rows. Set engine.micro_batch=null"
        else:
            return
        refuse(
            "carried_state",
            f"{min(self.recurrent)} carries a state for each row of a batch from one forward pass to the next, "
            f"but {cause}.",
            ConfigError,
        )

    def begin_anew(self) -> None:
        self._set(self.recurrent, self._built)

    @contextlib.contextmanager
    def for_a_split(self) -> Iterator[None]:
        values = self._values() if self.recurrent else {}
        self.begin_anew()
        try:
            yield
        finally:
            self._set(self.recurrent, values)

    def follow(self, checkpoint: Mapping[str, Any]) -> None:
        """Learn from a checkpoint which attributes are recurrent, and leave their values."""
        self.recurrent = set(checkpoint.get("carried", {}).get("recurrent", ()))

    def state_dict(self) -> dict[str, Any]:
        values = {name: each for name, each in self._values().items() if name in self._saved} if self._saved else {}
        on_cpu = [name for name, value in values.items() if all(each.is_cpu for each in tensors_in(value))]
        values = map_tensors(Tensor.detach, values)
        return {"names": sorted(self._saved), "recurrent": sorted(self.recurrent), "values": values, "on_cpu": on_cpu}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._replaced = set(state["names"]), set(state["names"])
        self.recurrent = set(state["recurrent"])
        for name, value in state["values"].items():
            on_device = map_tensors(lambda tensor: tensor.to(self._device, copy=True), value)
            self._set([name], {name: map_tensors(Tensor.clone, value) if name in state["on_cpu"] else on_device})
