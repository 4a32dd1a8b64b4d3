"""What the ranks do together. Every rank must make the same calls in the same order.

Under `dist.strategy=fsdp` each rank holds a shard of some tensors. The functions for shards let others pass unchanged.
"""

import contextlib
import io
import math
import pickle
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as c10d
from torch import Tensor

from expt._base.transfers import Value, bytes_of, read_back
from expt.dist.environment import current_pass, environment, is_standing_in, rank, world_size
from expt.dist.group import init_group, no_timeout
from expt.errors import ConfigError

Item = TypeVar("Item")
Number = TypeVar("Number", Tensor, float)
_LARGE = 1024  # elements
_in_turn = False  # within `rank_zero_first`


def _group_for(tensor: Tensor) -> Any:
    group = init_group()
    return group.control if group and tensor.device.type == "cpu" else None


def all_sum(value: Number) -> Number:
    """Add up a number or a tensor over the ranks. Every rank must call it.

    Args:
        value: This rank's number or tensor, which is left as it is.

    Returns:
        The sum, on every rank. It has no gradient.
    """
    if not isinstance(value, Tensor):
        return sum(all_gather_objects(value))
    total = value.detach().clone(memory_format=torch.contiguous_format)
    if environment().size > 1:
        c10d.all_reduce(total.zero_() if is_standing_in() else total, group=_group_for(total))
    return total


def all_mean(value: Number) -> Number:
    """Average a number or a tensor over the ranks. Every rank must call it.

    Args:
        value: This rank's number or tensor, which is left as it is.

    Returns:
        The mean, on every rank. Each rank weighs the same, and there is no gradient.
    """
    return all_sum(value) / world_size()


class SumOverRanks(torch.autograd.Function):
    """Sums as `all_sum` does, with a gradient: that of the sum of all ranks' losses."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.counts = not is_standing_in()
        return all_sum(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        total: Tensor = SumOverRanks.apply(gradients[0])  # type: ignore[no-untyped-call]
        return total * bool(context.counts)


def all_gather(tensor: Tensor, grad: bool = False) -> Tensor:
    """Join the ranks' tensors along their first axis. Every rank must call it.

    Args:
        tensor: This rank's rows, as (rows, ...). Their number may differ between ranks, and may be zero.
        grad: Keep the result in the graph, so that each rank's loss sends gradients to every rank's rows. Within a task
            this needs `whole_batch = True`.

    Returns:
        The rows of all ranks in the order of the ranks, on the device of `tensor`.

    Raises:
        ConfigError: With `grad`, the task lacks `whole_batch = True`, or the tensors differ in more than their first
            axis.
    """
    tensor = torch.atleast_1d(tensor)
    if not grad:
        parts = all_gather_objects(tensor.detach().to("cpu", copy=True))
        return torch.cat([part for part in parts if len(part)] or parts[:1]).to(tensor.device)
    if current_pass.is_running and current_pass.ranks is None:
        raise ConfigError(
            "The task calls all_gather(grad=True), but its loss is taken over each micro-batch apart. "
            "Give the task the attribute `whole_batch = True`."
        )
    if environment().size == 1:
        return tensor
    forms = all_gather_objects((tensor.shape, tensor.dtype, tensor.requires_grad))
    shape, dtype, _ = max(forms, key=lambda form: form[0][0])
    if any(size[0] and (size[1:], kind) != (shape[1:], dtype) for size, kind, _ in forms):
        found = ", ".join(f"{tuple(size)} of {kind}" for size, kind, _ in forms)
        raise ConfigError(f"all_gather needs tensors that differ only in their first axis, but the ranks have {found}.")
    own = tensor.to(dtype).reshape(len(tensor), *shape[1:])
    if any(needs for *_, needs in forms) and not own.requires_grad:  # all ranks must take part in the backward pass
        own = own.detach().requires_grad_()
    # Each rank fills in its own rows, so the sum is exact.
    lengths = [size[0] for size, *_ in forms]
    before, after = (own.new_zeros(sum(part), *shape[1:]) for part in (lengths[: rank()], lengths[rank() + 1 :]))
    whole: Tensor = SumOverRanks.apply(torch.cat([before, own, after]))  # type: ignore[no-untyped-call]
    return whole


def all_gather_objects(item: Item) -> list[Item]:
    """Collect one Python object from each rank. Every rank must call it.

    Args:
        item: This rank's object, which must pickle.

    Returns:
        The objects in the order of the ranks, on every rank.
    """
    items = [item] * environment().size
    if group := init_group():
        c10d.all_gather_object(items, item, group.control)
    return items if current_pass.ranks is None else [items[each] for each in current_pass.ranks]


def gather_on_rank_zero(item: Item) -> list[Item]:
    """Give rank 0 each rank's `item`. The other ranks get an empty list."""
    items = [] if rank() else [item] * world_size()
    if group := init_group():
        c10d.gather_object(item, items or None, 0, group.control)
    return items


def barrier() -> None:
    """Wait until every rank has reached this call."""
    if group := init_group():
        c10d.barrier(group.control)


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Let rank 0 run a `with` block before the other ranks do, as for a download or a cache.

    The others wait for however long that takes. The block may hold no collective, such as `all_sum` or `barrier`.

    Returns:
        A context manager.
    """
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
    """Pickles without the large tensors. In a pickle, a checkpoint would take three times its size on every rank."""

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
        c10d.broadcast(bytes_of(tensor), source, group.control)
    return item


def from_rank_zero(function: Callable[[], Item]) -> Item:
    """Call `function` on rank 0 alone, for however long, and give all ranks its result."""
    with no_timeout():
        return cast(Item, broadcast(None if rank() else function()))


def all_reduce_max(flags: Sequence[int]) -> list[int]:
    """The maximum of each number over the ranks."""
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


def refuse_shared_gpu(device: torch.device) -> None:
    """Refuse two ranks on one GPU, told by its UUID, as each task's own may be number 0. All ranks must call it."""
    if environment().size == 1:
        return
    own = (socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)) if device.type == "cuda" else None
    first_on: dict[tuple[str, str], int] = {}
    for second, gpu in enumerate(all_gather_objects(own)):
        if gpu is not None and (first := first_on.setdefault(gpu, second)) != second:
            raise ConfigError(
                f"Ranks {first} and {second} are on the same GPU of {gpu[0]}. Each needs its own: ask for as many "
                "GPUs as tasks, for example with srun --gpus-per-task=1, or start fewer ranks."
            )


class Averages:
    """Weighted means over all ranks, of values that stay on their device until they are wanted."""

    def __init__(self) -> None:
        self._terms: defaultdict[str, list[tuple[Value, Value]]] = defaultdict(list)

    def add(self, name: str, total: Value, weight: Value = 1.0) -> None:
        self._terms[name].append((total, weight))

    def add_mean(self, name: str, mean: Value, count: Value) -> None:
        """Add a mean over `count` things. That of none, which is often NaN, adds nothing."""
        if isinstance(count, Tensor):
            self.add(name, torch.where(count != 0, mean * count, 0.0), count)
        else:
            self.add(name, mean * count if count else 0.0, count)

    def state_dict(self) -> dict[str, Any]:
        """The terms of all ranks, which must all call it. They are sorted: a sum must not depend on who held which."""
        own = {name: read_back(*zip(*terms, strict=True)) for name, terms in self._terms.items()}
        of_all: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for each in all_gather_objects(own):
            for name, sides in each.items():
                of_all[name] += zip(*sides, strict=True)
        return {name: list(map(list, zip(*sorted(terms), strict=True))) for name, terms in of_all.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._terms.clear()
        if rank() == 0:
            self._terms |= {name: list(zip(*sides, strict=True)) for name, sides in state.items()}

    def take(self) -> dict[str, float]:
        """Return the means so far, over all ranks, and start anew."""
        sums = {name: (sum(totals), sum(weights)) for name, (totals, weights) in self.state_dict().items()}
        self._terms.clear()
        return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")  # without importing DTensor, which is slow


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a tensor, as a view through which it can be changed."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def unsharded(tensor: Any) -> Tensor:
    """The whole tensor, on every rank. All must call it."""
    whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole


def shard_like(whole: Any, like: Any) -> Any:
    if is_sharded(whole) or not (is_sharded(like) and isinstance(whole, Tensor) and whole.shape == like.shape):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def gathered(tensor: Tensor) -> Tensor | None:
    """A sharded tensor whole on rank 0's CPU, so that no device has to hold a whole state. Every rank must call it."""
    if not is_sharded(tensor):
        return tensor
    whole = unsharded(tensor)
    return None if rank() else whole.cpu()
