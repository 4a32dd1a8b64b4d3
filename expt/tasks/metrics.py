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
    """A metric: the mean recall of the classes that have samples.

    Args:
        ignore_index: The label that does not count.
    """

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        right, true, _ = class_counts(sums)
        return (right / true).nanmean()


class IoU(ConfusionMatrix):
    """A metric: each class's intersection over union, as (classes,).

    It is NaN for a class that is ignored, or neither present nor predicted.

    Args:
        ignore_index: The label that does not count.
    """

    def score(self, sums: Tensor) -> Tensor:
        right, true, predicted = class_counts(sums)
        ratios = right / (predicted + true - right)
        return ratios.masked_fill(torch.arange(len(ratios)) == self.ignore_index, torch.nan)


class MeanIoU(IoU):
    """A metric: the mean intersection over union of the classes that are present or predicted.

    Args:
        ignore_index: The label that does not count.
    """

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return super().score(sums).nanmean()
