"""Each kind of metric, added up over batches and ranks so that every sample counts once."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from expt.data.batches import join_batches, map_tensors, on_cpu, to_device
from expt.dist.collectives import all_gather_objects, gather_on_rank_zero
from expt.dist.environment import rank
from expt.tasks.metrics import (
    ConfusionMatrix,
    Gathered,
    IoU,
    MeanClassAccuracy,
    MeanIoU,
    confusion_cells,
    precise,
    sparse_confusion,
)
from expt.tasks.protocols import is_updated

Pair = tuple[Any, Any]  # a prediction and a target
_MOST_DENSE_CLASSES = 1024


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


def _counts_sparsely(metric: Any, prediction: Any) -> bool:
    """A user's subclass gets the dense matrix that it was written for."""
    is_built_in = type(metric) in (ConfusionMatrix, MeanClassAccuracy, IoU, MeanIoU)
    return is_built_in and prediction.shape[1] > _MOST_DENSE_CLASSES


class _Cells:
    """A confusion matrix as the cells that are not 0, so that its memory is not quadratic in the classes."""

    def __init__(self) -> None:
        self.classes = 0
        self.counts: Counter[int] = Counter()

    def add(self, prediction: Tensor, target: Tensor, ignore_index: int) -> None:
        cells, counts = confusion_cells(prediction, target, ignore_index).unique(return_counts=True)
        self.classes = prediction.shape[1]
        self.counts.update(dict(zip(cells.tolist(), counts.tolist(), strict=True)))

    def matrix(self) -> Tensor:
        cells, counts = (torch.tensor(list(each), dtype=torch.int64) for each in (self.counts, self.counts.values()))
        return sparse_confusion(cells, counts, self.classes)


def _added(parts: list[Any]) -> Tensor:
    if isinstance(first := parts[0], _Cells):
        for part in parts[1:]:
            first.counts.update(part.counts)
        return first.matrix()
    return torch.stack(parts).sum(dim=0)


class MetricTotals:
    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self._updated = {name: _fresh(metric, device) for name, metric in metrics.items() if is_updated(metric)}
        self._gathers = any(isinstance(metric, Gathered) for metric in metrics.values())
        self._sums: dict[str, Tensor] = {}
        self._cells: dict[str, _Cells] = {}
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
            if _counts_sparsely(metric, pair[0]):
                self._cells.setdefault(name, _Cells()).add(*pair, metric.ignore_index)
            elif name not in self._updated and not isinstance(metric, Gathered):
                part = metric.sums(*pair)
                part = precise(part) if part.is_floating_point() else part
                self._sums[name] = self._sums[name] + part if name in self._sums else part

    def scores(self) -> dict[str, Tensor]:
        """All ranks call it, and rank 0's are the ones that count. A score that is a dict gives one for each key."""
        sums = all_gather_objects({name: total.cpu().double() for name, total in self._sums.items()} | self._cells)
        kept = dict(item for each in all_gather_objects(self._kept) for item in each.items())
        columns = [join_batches(column) for column in zip(*(kept[number] for number in sorted(kept)), strict=True)]
        scores: dict[str, Tensor] = {}
        for name, metric in self._metrics.items():
            if name in self._updated:
                score = {} if rank() else self._updated[name].compute()
            elif isinstance(metric, Gathered):
                score = metric.function(*columns)
            else:
                score = metric.score(_added([each[name] for each in sums if each]))
            named = {f"{name}/{key}": each for key, each in score.items()} if isinstance(score, dict) else {name: score}
            scores |= {key: torch.as_tensor(on_cpu(each), dtype=torch.float64) for key, each in named.items()}
        return scores
