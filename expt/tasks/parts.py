"""Part segmentation as ShapeNetPart scores it: each shape on its own, among the parts of its category."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from expt._base.validation import Fraction, Label, NonNegativeAmount, Size, check_value
from expt.datasets.benchmarks.shapenet_part import CATEGORIES
from expt.errors import ConfigError, DataError
from expt.tasks.class_weights import ClassWeights
from expt.tasks.metrics import ConfusionMatrix, class_counts
from expt.tasks.protocols import Output
from expt.tasks.segmentation import Segmentation, each_sample

Categories = Sequence[tuple[str, Size]] | None


@dataclass(frozen=True)
class _Shape:
    rows: slice  # among the points of its batch
    category: int
    parts: slice  # among the classes


@dataclass(frozen=True)
class _CategoryIoU:
    """For each category, the mean over its shapes of the mean IoU of the category's parts."""

    names: Sequence[str]
    ignore_index: int
    higher_is_better: ClassVar[bool | None] = None

    def sums(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The shapes' summed scores and their number, for each category."""
        sums = torch.zeros(2, len(self.names), dtype=torch.float64)
        for shape in vars(target)["shapes"]:
            confusion = ConfusionMatrix(self.ignore_index).sums(prediction[shape.rows], target[shape.rows])
            right, true, predicted = class_counts(confusion.cpu().double())
            ratios = (right / (true + predicted - right)).nan_to_num(1.0)  # a part that is in neither counts 1
            parts = [part for part in range(len(ratios))[shape.parts] if part != self.ignore_index]
            sums[0, shape.category] += ratios[parts].mean()
            sums[1, shape.category] += 1
        return sums

    def score(self, sums: Tensor) -> Any:
        return {name: total / count for name, total, count in zip(self.names, *sums, strict=True) if count}


class _InstanceMeanIoU(_CategoryIoU):
    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return sums[0].sum() / sums[1].sum()


class _CategoryMeanIoU(_CategoryIoU):
    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        return (sums[0] / sums[1]).nanmean()


class PartSegmentation(Segmentation):
    """Segmentation of shapes into the parts of their category, scored as in the ShapeNetPart benchmark.

    It adds the scores `instance_miou`, `category_miou` and `category_iou`. The loss is over all parts, so a model that
    is not told the category learns it. In evaluation, a point gets the best part of the category that the shape's
    labels belong to.

    Args:
        categories: The name of each category and its number of parts, in the order of the classes, such as `[["chair",
            4], ["table", 3]]`. None takes those of ShapeNetPart.
        label_smoothing: The share of each label's probability that is spread over all classes.
        class_weights: A weight for each class. Or `inverse`, `inverse_sqrt` or `inverse_log`, which derive them from
            the classes' frequencies in the train split.
        ignore_index: The label that does not count.
        focal_gamma: Multiplies each point's loss by `(1 - p) ** focal_gamma`, where p is the probability of its label.
            0 is plain cross-entropy, and 2 the usual focal loss.
        report: The scores to give beside `acc`, of `mean_class_acc`, `miou`, `iou` (for each class) and `confusion`.
        extra_metrics: Further metrics by name, expt's or torchmetrics'.
        lovasz_weight: Adds this much of the Lovász-softmax loss. It is taken over each cloud or image, which weighs as
            much as in the cross-entropy, so it does not depend on how a batch is split.

    Raises:
        ConfigError: `categories` is empty, or has a name twice.
    """

    def __init__(
        self,
        *,
        categories: Categories = None,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        ignore_index: Label = -1,
        focal_gamma: NonNegativeAmount = 0.0,
        report: Sequence[Literal["mean_class_acc", "miou", "iou", "confusion"]] = ("confusion",),
        extra_metrics: Mapping[str, Any] | None = None,
        lovasz_weight: NonNegativeAmount = 0.0,
    ) -> None:
        check_value("categories", categories, Categories)
        self.categories = [(name, parts) for *_, name, parts in (CATEGORIES if categories is None else categories)]
        names = [name for name, _ in self.categories]
        if not names or len(set(names)) < len(names):
            raise ConfigError("task.categories must name each category once, as in [[chair, 4], [table, 3]].")
        own = {"instance_miou": _InstanceMeanIoU, "category_miou": _CategoryMeanIoU, "category_iou": _CategoryIoU}
        super().__init__(
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            ignore_index=ignore_index,
            focal_gamma=focal_gamma,
            report=report,
            extra_metrics=extra_metrics,
            lovasz_weight=lovasz_weight,
        )
        self.metrics |= {name: metric(names, ignore_index) for name, metric in own.items()}

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        output = super().__call__(model, batch)
        logits, parts = output.prediction, sum(count for _, count in self.categories)
        if logits.shape[1:] != (parts,):
            raise ConfigError(
                f"task.categories has {parts} parts in all, but the model's scores have the shape "
                f"{tuple(logits.shape)}. List the data's categories there, or use task=segmentation."
            )
        if not model.training:
            shapes = list(self._shapes(batch, logits, output.target))
            output.prediction = logits.clone()
            for shape in shapes:
                output.prediction[shape.rows] = -torch.inf
                output.prediction[shape.rows, shape.parts] = logits[shape.rows, shape.parts]
            # A metric is given only these two tensors, also after votes have been added up.
            output.target = output.target.view(-1)
            vars(output.target)["shapes"] = shapes
        return output

    def _shapes(self, batch: Any, logits: Tensor, target: Tensor) -> Iterator[_Shape]:
        """Those that have a label."""
        ends, stop = list(itertools.accumulate(count for _, count in self.categories)), 0
        for _, labels in each_sample(batch, logits, target):
            rows = slice(stop, stop := stop + len(labels))
            if not (found := labels[labels != self.ignore_index].unique().tolist()):
                continue
            category = next(number for number, end in enumerate(ends) if found[0] < end)
            name, count = self.categories[category]
            if found[-1] >= ends[category]:
                raise DataError(
                    f"One shape has the labels {found[0]}, a part of {name}, and {found[-1]}, which is not. "
                    "Check task.categories, or use task=segmentation."
                )
            yield _Shape(rows, category, slice(ends[category] - count, ends[category]))
