"""What the ranks do together. Every rank must make the same calls in the same order."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as c10d
from torch import Tensor

from expt.dist.environment import rank, world_size
from expt.dist.group import init_group, no_timeout

Item = TypeVar("Item")
Number = TypeVar("Number", Tensor, float)
_LARGE = 1024  # elements
_in_turn = False  # within `rank_zero_first`


def _group_for(tensor: Tensor) -> Any:
    group = init_group()
    return group.control if group and tensor.device.type == "cpu" else None


def all_sum(value: Number) -> Number:
    """The sum over the ranks of a number or a tensor, which is left as it is."""
    if not isinstance(value, Tensor):
        return sum(all_gather_objects(value))
    total = value.detach().clone(memory_format=torch.contiguous_format)
    if world_size() > 1:
        c10d.all_reduce(total, group=_group_for(total))
    return total


def all_mean(value: Number) -> Number:
    return all_sum(value) / world_size()


def all_gather(tensor: Tensor) -> Tensor:
    """The ranks' tensors joined along their first axis, whose length may differ."""
    parts = all_gather_objects(torch.atleast_1d(tensor.detach()).to("cpu", copy=True))
    return torch.cat([part for part in parts if len(part)] or parts[:1]).to(tensor.device)


def all_gather_objects(item: Item) -> list[Item]:
    """Each rank's `item`, which must pickle, in the order of the ranks."""
    items = [item] * world_size()
    if group := init_group():
        c10d.all_gather_object(items, item, group.control)
    return items


def barrier() -> None:
    if group := init_group():
        c10d.barrier(group.control)


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """The other ranks enter the block when rank 0 has left it, however long that takes. It may hold no collective."""
    global _in_turn
    if _in_turn or not init_group():
        yield
        return
    with no_timeout():
        if rank():
            barrier()
        _in_turn = True
        try:
            yield
        finally:
            _in_turn = False
        if not rank():
            barrier()


class _Packer(pickle.Pickler):
    """Leaves large tensors out. Within a pickle, a checkpoint would take three times its size on every rank."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not (is_plain and value.numel() >= _LARGE and value.is_contiguous() and not value.requires_grad):
            return None
        self.tensors.append(value)
        return tuple(value.shape), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, form: Any) -> Tensor:
        self.tensors.append(torch.empty(form[0], dtype=form[1]))
        return self.tensors[-1]


def broadcast(item: Item, source: int = 0) -> Item:
    if not (group := init_group()):
        return item
    packer = _Packer(packed := io.BytesIO())
    packer.dump(item if rank() == source else None)
    c10d.broadcast_object_list(box := [packed.getvalue()], source, group.control)
    tensors = packer.tensors
    if rank() != source:
        unpacker = _Unpacker(io.BytesIO(box[0]))
        item, tensors = unpacker.load(), unpacker.tensors
    for tensor in tensors:
        c10d.broadcast(tensor.view(-1).view(torch.uint8), source, group.control)
    return item


def from_rank_zero(function: Callable[[], Item]) -> Item:
    """Only rank 0 calls `function`, for however long, and all get its result."""
    with no_timeout():
        return cast(Item, broadcast(None if rank() else function()))


def all_reduce_max(flags: Sequence[int]) -> list[int]:
    """Of each number, over the ranks."""
    if not (group := init_group()):
        return list(flags)
    values = torch.tensor(flags, dtype=torch.int64)
    c10d.all_reduce(values, c10d.ReduceOp.MAX, group.control)
    return values.tolist()


@torch.no_grad()
def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    """Overwrite these tensors, of one device, with rank 0's: one broadcast for each dtype."""
    if world_size() == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.flatten() for tensor in alike])
        c10d.broadcast(flat, 0, _group_for(flat))
        if rank():
            for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(values.view_as(tensor))
