"""The nominal FLOPs of training on one sample."""

import copy
import itertools
import logging

import torch
from torch import nn

from expt.data.splits import Splits, is_stream
from expt.engine.batches import to_device
from expt.engine.parts import Parts
from expt.engine.reader import Reader
from expt.ops.dispatch import reference_kernels

log = logging.getLogger(__name__)
_SAMPLES = 2  # the fewest that BatchNorm can train on


def flops_per_sample(model: nn.Module, data: Splits, parts: Parts) -> float | None:
    """The matrix products and convolutions of a forward and a backward pass, as plain PyTorch does them.

    The counter cannot see into expt's kernels, so copies of the model and the task run without those.
    """
    try:
        return _count(model, data, parts)
    except Exception as error:  # noqa: BLE001 (the user's objects may not copy, or may need a whole batch)
        log.warning("The profile will have no FLOPs: a copy of the model failed on %d samples (%r).", _SAMPLES, error)
        return None


def _count(model: nn.Module, data: Splits, parts: Parts) -> float:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    train = data.datasets["train"]
    if is_stream(train):
        train = list(itertools.islice(copy.deepcopy(train), _SAMPLES))
    numbers = range(min(_SAMPLES, len(train)))
    [batch] = Reader("train", train, parts.transforms, data.collate, 0, data.num_classes)[0, [numbers]]
    model, task = copy.deepcopy((model, parts.task))
    model.to(parts.device).train()
    if isinstance(task, nn.Module):
        task.to(parts.device)
    with (
        reference_kernels(),
        sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad(),
        FlopCounterMode(display=False) as count,
    ):
        task(model, to_device(batch, parts.device)).loss.backward()
    return float(count.get_total_flops()) / len(numbers)
