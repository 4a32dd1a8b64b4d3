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


class MeanClassAccuracy(ConfusionMatrix):
    """The mean recall of the classes that have samples."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return (sums.diagonal() / sums.sum(dim=1)).nanmean()


class IoU(ConfusionMatrix):
    """Each class's intersection over union; NaN for a class that is ignored, or neither present nor predicted."""

    def score(self, sums: Tensor) -> Tensor:
        ratios = sums.diagonal() / (sums.sum(dim=0) + sums.sum(dim=1) - sums.diagonal())
        return ratios.masked_fill(torch.arange(len(ratios)) == self.ignore_index, torch.nan)


class MeanIoU(IoU):
    """The mean IoU of the classes that are present or predicted."""

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return super().score(sums).nanmean()
