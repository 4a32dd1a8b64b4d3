"""Metrics. Predictions are class scores (samples, classes, ...); targets are labels or soft labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from expt._base.validation import Checked, PositiveInt


def precise(values: Tensor) -> Tensor:
    return values.float() if values.device.type == "mps" else values.double()  # which has no float64


def _labels(target: Tensor) -> Tensor:
    """A soft label counts as its most likely class."""
    return target.argmax(dim=1) if target.is_floating_point() else target.long()


@dataclass(frozen=True)
class Mean:
    """The mean of all the elements that `function(prediction, target)` returns."""

    function: Callable[[Any, Any], Tensor]
    higher_is_better: bool

    def sums(self, prediction: Any, target: Any) -> Tensor:
        values = self.function(prediction, target).float()
        return torch.stack([values.sum(), values.new_full((), values.numel())])

    def score(self, sums: Tensor) -> Tensor:
        return sums[0] / sums[1]


@dataclass(frozen=True)
class Gathered:
    """For a score that is no sum, such as an AUC: `function` gets all ranks' predictions and targets, in order."""

    function: Callable[[Any, Any], Any]
    higher_is_better: bool | None


@dataclass(frozen=True)
class Accuracy(Checked):
    """How often the label is among the `k` highest scores. Of equal scores, the lower class ranks higher."""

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
    """Counts, with a row for each true class and a column for each predicted one."""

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
    """For each label that counts, its place in the flattened confusion matrix."""
    labels = _labels(target).flatten()
    return (labels * prediction.shape[1] + prediction.argmax(dim=1).flatten())[labels != ignore_index]


def sparse_confusion(cells: Tensor, counts: Tensor, classes: int) -> Tensor:
    """The counts of a cell that is named several times add up."""
    places = torch.stack([cells // classes, cells % classes])
    return torch.sparse_coo_tensor(places, counts.double(), (classes, classes), check_invariants=True).coalesce()


def class_counts(confusion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How often each class was predicted rightly, was true, and was predicted. The matrix may be sparse."""
    if not confusion.is_sparse:
        return confusion.diagonal(), confusion.sum(dim=1), confusion.sum(dim=0)
    confusion = confusion.coalesce()
    (true, predicted), counts = confusion.indices(), confusion.values()
    zeros = counts.new_zeros(len(confusion))
    right = zeros.index_add(0, true, counts * (true == predicted))
    return right, zeros.index_add(0, true, counts), zeros.index_add(0, predicted, counts)


class MeanClassAccuracy(ConfusionMatrix):
    """The mean recall of the classes that have samples."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        right, true, _ = class_counts(sums)
        return (right / true).nanmean()


class IoU(ConfusionMatrix):
    """Each class's intersection over union; NaN for a class that is ignored, or neither present nor predicted."""

    def score(self, sums: Tensor) -> Tensor:
        right, true, predicted = class_counts(sums)
        ratios = right / (predicted + true - right)
        return ratios.masked_fill(torch.arange(len(ratios)) == self.ignore_index, torch.nan)


class MeanIoU(IoU):
    """The mean IoU of the classes that are present or predicted."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return super().score(sums).nanmean()
