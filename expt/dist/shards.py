"""Tensors of which each rank holds a part, under `dist.strategy=fsdp`. Other tensors pass through unchanged."""

import copy
from typing import Any

from torch import Tensor

from expt.dist.environment import rank


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")  # without importing DTensor, which is slow


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, as a view through which it can be changed."""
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


def gather_shards(state: Any) -> Any:
    """Gather a state on rank 0's CPU, one tensor at a time, so that no device holds all. Every rank must call it."""
    if is_sharded(state):
        whole = state.full_tensor()
        return None if rank() else whole.cpu()
    if not isinstance(state, dict):
        return state
    state = copy.copy(state)  # keeps the layers' versions on a model's state dict
    state.update({name: gather_shards(item) for name, item in state.items()})
    return state
