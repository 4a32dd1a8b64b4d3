"""Samples and batches of any structure: stacking them, moving them to a device, and joining them again."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from expt._base.transfers import remember_source

log = logging.getLogger(__name__)


def is_graph(value: Any) -> bool:
    """Whether it is one of PyG's samples or batches. PyG is imported only by those who use it."""
    kind: type = type(value)
    return _is_graph_class(kind)


@functools.cache
def _is_graph_class(kind: type) -> bool:
    return any(each.__module__.startswith("torch_geometric.data.") for each in kind.__mro__)


def named_fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of a mapping, a named tuple, a dataclass, a namespace or a graph. None for anything else."""
    if is_graph(value):
        return dict(value.to_dict())
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _with_fields(like: Any, fields: Mapping[str, Any]) -> Any:
    """An object of the class of `like`, with these fields."""
    if isinstance(like, tuple):
        return type(like)(*fields.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return dict(fields)
    other = copy.copy(like)
    for name, value in fields.items():
        if isinstance(like, Mapping):
            other[name] = value
        else:
            object.__setattr__(other, name, value)  # also of a frozen dataclass
    return other


def stack_samples(samples: Sequence[Any]) -> Any:
    """Stack as torch's `default_collate` does, and also dataclasses, namespaces, graphs, paths and None."""
    try:
        return default_collate(samples)  # type: ignore[arg-type]
    except TypeError:
        first = samples[0]
        if is_graph(first):
            from torch_geometric.data import Batch

            return Batch.from_data_list(samples)
        if (fields := named_fields(first)) is not None:
            rows = [named_fields(sample) or {} for sample in samples]
            return _with_fields(first, {name: stack_samples([row[name] for row in rows]) for name in fields})
        if isinstance(first, list | tuple):
            return [stack_samples(column) for column in zip(*samples, strict=True)]
        if all(sample is None for sample in samples):
            return None
        if isinstance(first, PurePath) or (isinstance(first, np.ndarray) and first.dtype.kind in "SU"):
            return list(samples)
        raise


def map_tensors(function: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """The same structure with `function` of each tensor, and `other` of each object that has no known structure."""
    if isinstance(value, Tensor):
        return function(value)
    if is_graph(value):
        return copy.copy(value).apply(lambda leaf: map_tensors(function, leaf, other))  # a leaf may be a number
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # some of its tensors must stay on the CPU
        return other(value)
    if (fields := named_fields(value)) is not None:
        return _with_fields(value, {name: map_tensors(function, each, other) for name, each in fields.items()})
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, each, other) for each in value])
    return other(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


@functools.cache
def _mention_rounding() -> None:
    log.warning("Apple's GPUs have no float64, so batches are rounded to float32. To keep it, set dist.device=cpu.")


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch. An object of an unknown class moves by its own `to`, or else its attributes' tensors do."""
    if device.type == "cpu":
        return batch

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(device)
        if device.type == "mps" and tensor.dtype == torch.float64:
            _mention_rounding()
            tensor = tensor.float()
        # Only a copy from pinned memory runs beside the host. A worker's batch has been pinned already.
        moved = tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        return remember_source(moved, tensor)

    def move_object(value: Any) -> Any:
        if callable(getattr(value, "to", None)):
            return value.to(device)
        tensors = {key: move(each) for key, each in getattr(value, "__dict__", {}).items() if isinstance(each, Tensor)}
        return _with_fields(value, tensors) if tensors else value

    return map_tensors(move, batch, move_object)


def on_cpu(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), value)


def join_batches(batches: Sequence[Any]) -> Any:
    """Join batches into one with all their samples."""
    first = batches[0]
    if isinstance(first, Tensor):
        tensors = list(map(torch.atleast_1d, batches))
        is_ragged = len({each.shape[1:] for each in tensors if len(each)}) > 1
        return [row for each in tensors for row in each] if is_ragged else torch.cat(tensors)
    if isinstance(first, np.ndarray):
        return np.concatenate(list(map(np.atleast_1d, batches)))
    if not is_graph(first) and (fields := named_fields(first)) is not None:
        rows = [named_fields(batch) or {} for batch in batches]
        return _with_fields(first, {name: join_batches([row[name] for row in rows]) for name in fields})
    if isinstance(first, tuple) and not all(isinstance(each, str) for each in first):  # as torch stacks text
        return tuple(join_batches(column) for column in zip(*batches, strict=True))
    if isinstance(first, list | tuple):
        return [sample for batch in batches for sample in batch]
    return None if first is None else list(batches)
