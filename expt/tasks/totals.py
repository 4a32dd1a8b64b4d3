"""Each kind of metric, added up over batches and ranks so that every sample counts once."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from expt.data.batches import join_batches, map_tensors, on_cpu, to_device
from expt.dist.collectives import all_gather_objects, gather_on_rank_zero
from expt.dist.environment import rank
from expt.tasks.metrics import Gathered, precise
from expt.tasks.protocols import is_updated

Pair = tuple[Any, Any]  # a prediction and a target


def _fresh(metric: Any, device: torch.device) -> Any:
    """A copy, so that the task may use its own in training. It is fed on one rank, and must not wait for the others."""
    metric = copy.deepcopy(metric)
    metric.reset()
    for part in metric.to(device).modules() if isinstance(metric, nn.Module) else ():
        if hasattr(part, "distributed_available_fn"):
            vars(part)["distributed_available_fn"] = lambda: False
    return metric


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class MetricTotals:
    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self._updated = {name: _fresh(metric, device) for name, metric in metrics.items() if is_updated(metric)}
        self._gathers = any(isinstance(metric, Gathered) for metric in metrics.values())
        self._sums: dict[str, Tensor] = {}
        self._kept: dict[int, Pair] = {}

    def add(self, number: int, pair: Pair | None) -> None:
        """All ranks call it equally often, with None where they have no batch. `number` is its place in the split."""
        if self._updated:
            for each in filter(None, gather_on_rank_zero(on_cpu(pair) if rank() else pair)):
                for metric in self._updated.values():
                    metric.update(*map_tensors(_widened, to_device(each, self._device)))
        if pair is None:
            return
        if self._gathers:
            self._kept[number] = on_cpu(pair)
        for name, metric in self._metrics.items():
            if name not in self._updated and not isinstance(metric, Gathered):
                part = metric.sums(*pair)
                part = precise(part) if part.is_floating_point() else part
                self._sums[name] = self._sums[name] + part if name in self._sums else part

    def scores(self) -> dict[str, Tensor]:
        """All ranks call it, and rank 0's are the ones that count. A score that is a dict gives one for each key."""
        sums = all_gather_objects({name: total.cpu().double() for name, total in self._sums.items()})
        kept = dict(item for each in all_gather_objects(self._kept) for item in each.items())
        columns = [join_batches(column) for column in zip(*(kept[number] for number in sorted(kept)), strict=True)]
        scores: dict[str, Tensor] = {}
        for name, metric in self._metrics.items():
            if name in self._updated:
                score = {} if rank() else self._updated[name].compute()
            elif isinstance(metric, Gathered):
                score = metric.function(*columns)
            else:
                score = metric.score(torch.stack([each[name] for each in sums if each]).sum(dim=0))
            named = {f"{name}/{key}": each for key, each in score.items()} if isinstance(score, dict) else {name: score}
            scores |= {key: torch.as_tensor(on_cpu(each), dtype=torch.float64) for key, each in named.items()}
        return scores
