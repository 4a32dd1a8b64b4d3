"""Metrics, and how each kind is added up over batches and ranks so that every sample counts once."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from expt._base.validation import Checked, PositiveInt
from expt.data.batches import join_batches, map_tensors, on_cpu, to_device
from expt.dist.collectives import all_gather_objects, gather_on_rank_zero
from expt.dist.environment import rank

Pair = tuple[Any, Any]  # a prediction and a target
_MOST_DENSE_CLASSES = 1024


def precise(values: Tensor) -> Tensor:
    return values.float() if values.device.type == "mps" else values.double()  # MPS has no float64


def _labels(target: Tensor) -> Tensor:
    """Turn targets into class numbers. A soft label counts as its most likely class."""
    return target.argmax(dim=1) if target.is_floating_point() else target.long()


@dataclass(frozen=True)
class Mean:
    """A metric made from a function: the mean of all the elements that it returns over a split.

    Args:
        function: Takes a batch's prediction and target, and returns a tensor.
        higher_is_better: Whether a higher score is a better one.

    Example:
        within_one = expt.tasks.Mean(lambda prediction, y: (prediction - y).abs() < 1, higher_is_better=True)
    """

    function: Callable[[Any, Any], Tensor]
    higher_is_better: bool

    def sums(self, prediction: Any, target: Any) -> Tensor:
        values = self.function(prediction, target).float()
        return torch.stack([values.sum(), values.new_full((), values.numel())])

    def score(self, sums: Tensor) -> Tensor:
        return sums[0] / sums[1]


@dataclass(frozen=True)
class Gathered:
    """A metric made from a function of the whole split, for a score that is no sum, such as an AUC.

    Args:
        function: Takes the predictions and the targets of all batches and ranks, in order, and returns the score.
        higher_is_better: Whether a higher score is a better one. None if the score cannot pick a checkpoint.
    """

    function: Callable[[Any, Any], Any]
    higher_is_better: bool | None


@dataclass(frozen=True)
class Accuracy(Checked):
    """A metric: how often the label is among the `k` highest scores.

    It takes scores (samples, classes, ...), and class numbers or soft labels. Of equal scores, the lower class ranks
    higher.

    Args:
        k: How many of the highest scores count as a hit.
        ignore_index: The label that does not count.
    """

    k: PositiveInt = 1
    ignore_index: int = -100
    higher_is_better: ClassVar[bool] = True

    def sums(self, prediction: Tensor, target: Tensor) -> Tensor:
        labels = _labels(target)
        if self.k == 1:
            hit = prediction.argmax(dim=1) == labels
        else:
            top = prediction.argsort(dim=1, descending=True, stable=True)[:, : self.k]
            hit = (top == labels.unsqueeze(1)).any(dim=1)
        counted = labels != self.ignore_index
        return torch.stack([(hit & counted).sum(), counted.sum()])

    def score(self, sums: Tensor) -> Tensor:
        return sums[0] / sums[1]


@dataclass(frozen=True)
class ConfusionMatrix:
    """A metric: counts (classes, classes), with a row for each true class and a column for each predicted one.

    It takes scores (samples, classes, ...), and class numbers or soft labels.

    Args:
        ignore_index: The label that does not count.
    """

    ignore_index: int = -100
    higher_is_better: ClassVar[bool | None] = None

    def sums(self, prediction: Tensor, target: Tensor) -> Tensor:
        classes, labels = prediction.shape[1], _labels(target).flatten()
        counted = labels != self.ignore_index
        cells = (labels * classes + prediction.argmax(dim=1).flatten()) * counted
        # Unlike bincount and boolean indexing, this never waits for the device.
        return cells.new_zeros(classes * classes).index_add_(0, cells, counted.long()).view(classes, classes)

    def score(self, sums: Tensor) -> Tensor:
        return sums


def confusion_cells(prediction: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Find the place in the flattened confusion matrix of each label that counts."""
    labels = _labels(target).flatten()
    return (labels * prediction.shape[1] + prediction.argmax(dim=1).flatten())[labels != ignore_index]


def sparse_confusion(cells: Tensor, counts: Tensor, classes: int) -> Tensor:
    """Build a sparse confusion matrix. The counts of a cell that is named several times add up."""
    places = torch.stack([cells // classes, cells % classes])
    return torch.sparse_coo_tensor(places, counts.double(), (classes, classes), check_invariants=True).coalesce()


def class_counts(confusion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Count how often each class was predicted rightly, was true, and was predicted. The matrix may be sparse."""
    if not confusion.is_sparse:
        return confusion.diagonal(), confusion.sum(dim=1), confusion.sum(dim=0)
    confusion = confusion.coalesce()
    (true, predicted), counts = confusion.indices(), confusion.values()
    zeros = counts.new_zeros(len(confusion))
    right = zeros.index_add(0, true, counts * (true == predicted))
    return right, zeros.index_add(0, true, counts), zeros.index_add(0, predicted, counts)


class MeanClassAccuracy(ConfusionMatrix):
    """A metric: the mean recall of the classes that have samples."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        right, true, _ = class_counts(sums)
        return (right / true).nanmean()


class IoU(ConfusionMatrix):
    """A metric: each class's intersection over union, as (classes,).

    It is NaN for a class that is ignored, or neither present nor predicted.
    """

    def score(self, sums: Tensor) -> Tensor:
        right, true, predicted = class_counts(sums)
        ratios = right / (predicted + true - right)
        return ratios.masked_fill(torch.arange(len(ratios)) == self.ignore_index, torch.nan)


class MeanIoU(IoU):
    """A metric: the mean intersection over union of the classes that are present or predicted."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return super().score(sums).nanmean()


def is_updated(metric: Any) -> bool:
    """Tell whether a metric keeps its own state, as torchmetrics' objects do."""
    return not hasattr(metric, "sums") and all(hasattr(metric, name) for name in ("update", "compute", "reset"))


def _fresh(metric: Any, device: torch.device) -> Any:
    """Copy and reset a metric, so that the task may use its own in training."""
    metric = copy.deepcopy(metric)
    metric.reset()
    if isinstance(metric, nn.Module):
        for part in metric.to(device).modules():
            if hasattr(part, "distributed_available_fn"):  # it is fed on one rank, and must not wait for the others
                vars(part)["distributed_available_fn"] = lambda: False
    return metric


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _counts_sparsely(metric: Any, prediction: Any) -> bool:
    """Tell whether to keep a confusion matrix as cells. A user's subclass gets the dense one that it expects."""
    is_built_in = type(metric) in (ConfusionMatrix, MeanClassAccuracy, IoU, MeanIoU)
    return is_built_in and prediction.shape[1] > _MOST_DENSE_CLASSES


@dataclass
class _Cells:
    """A confusion matrix as the cells that are not 0, so that its memory is not quadratic in the classes."""

    classes: int
    counts: Counter[int] = field(default_factory=Counter)

    def add(self, prediction: Tensor, target: Tensor, ignore_index: int) -> None:
        cells, counts = confusion_cells(prediction, target, ignore_index).unique(return_counts=True)
        self.counts.update(dict(zip(cells.tolist(), counts.tolist(), strict=True)))


def _added(parts: list[Any]) -> Tensor:
    if not isinstance(parts[0], _Cells):
        return torch.stack(parts).sum(dim=0)
    pairs = torch.tensor([pair for part in parts for pair in part.counts.items()], dtype=torch.int64).view(-1, 2)
    return sparse_confusion(pairs[:, 0], pairs[:, 1], parts[0].classes)


class MetricTotals:
    """The running totals of a task's metrics over one split."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self._updated = {name: _fresh(metric, device) for name, metric in metrics.items() if is_updated(metric)}
        self._gathers = any(isinstance(metric, Gathered) for metric in metrics.values())
        self._sums: dict[str, Tensor] = {}
        self._cells: dict[str, _Cells] = {}
        self._kept: dict[int, Pair] = {}

    def add(self, number: int, pair: Pair | None) -> None:
        """Add the batch at place `number` of the split. All ranks call it equally often, with None for no batch."""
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
                self._cells.setdefault(name, _Cells(pair[0].shape[1])).add(*pair, metric.ignore_index)
            elif name not in self._updated and not isinstance(metric, Gathered):
                part = metric.sums(*pair)
                part = precise(part) if part.is_floating_point() else part
                self._sums[name] = self._sums[name] + part if name in self._sums else part

    def scores(self) -> dict[str, Tensor]:
        """Compute the scores, one for each key where a metric gives a dict. All ranks call it, and rank 0's count."""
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
