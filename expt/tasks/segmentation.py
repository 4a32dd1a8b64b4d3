"""A label for each point, or for each pixel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from expt._base.transfers import on_host
from expt._base.validation import Fraction, Label, NonNegativeAmount, check_value
from expt.data.samples import fields_of
from expt.errors import ConfigError, DataError
from expt.tasks.class_weights import ClassWeights
from expt.tasks.classification import Classification
from expt.tasks.lovasz import lovasz_softmax
from expt.tasks.protocols import Output


def each_sample(batch: Any, logits: Tensor, labels: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """The scores (points, classes) and the labels of each cloud or image."""
    if logits.ndim > 2:
        return zip(logits.flatten(2).mT, labels.flatten(1), strict=True)
    fields = fields_of(batch)
    if "pos" in fields and fields["pos"].ndim > 2:
        return zip(logits.chunk(len(fields["pos"])), labels.chunk(len(fields["pos"])), strict=True)
    name = "original_offsets" if "original_y" in fields else "offsets"
    if (ends := fields.get(name, fields["ptr"][1:] if "ptr" in fields else None)) is None:
        raise DataError(
            f"This task takes each cloud on its own, but the batch has no {name!r} to say where each ends. "
            "Give expt.Splits collate=expt.data.pack_clouds."
        )
    cuts = on_host(ends)[:-1].tolist()
    return zip(logits.tensor_split(cuts), labels.tensor_split(cuts), strict=True)


class Segmentation(Classification):
    """The task of choosing a class for each point or pixel, with the cross-entropy as its loss.

    For clouds the classes are the last axis of the model's output, and for images its second. Where a batch has
    `inverse`, the scores are carried back to the original points, and those are what counts.

    Args:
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
    """

    _adds_lovasz = False  # a subclass may have a `lovasz_weight` for a loss of its own

    def __init__(
        self,
        *,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        ignore_index: Label = -1,
        focal_gamma: NonNegativeAmount = 0.0,
        report: Sequence[Literal["mean_class_acc", "miou", "iou", "confusion"]] = ("miou", "iou", "confusion"),
        extra_metrics: Mapping[str, Any] | None = None,
        lovasz_weight: NonNegativeAmount = 0.0,
    ) -> None:
        super().__init__(
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            ignore_index=ignore_index,
            report=report,
            extra_metrics=extra_metrics,
        )
        self.focal_gamma = focal_gamma
        check_value("lovasz_weight", lovasz_weight, NonNegativeAmount)
        if lovasz_weight:  # an attribute would enter the id of a subclass's run from Python
            self.lovasz_weight, self._adds_lovasz = lovasz_weight, True

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        output = super().__call__(model, batch)
        if self._adds_lovasz:
            for logits, labels in each_sample(batch, output.prediction, output.target.long()):
                counted = labels != self.ignore_index
                loss = lovasz_softmax(logits[counted], labels[counted])
                output.loss = output.loss + self.lovasz_weight * loss * self._summed_weight_of(labels)
        return output

    def _scores_and_target(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        logits, labels = super()._scores_and_target(model, batch)
        if labels.is_floating_point():
            raise DataError("Segmentation takes a whole number as each point's label, not probabilities.")
        if "pos" not in (batch := fields_of(batch)):
            return logits, labels
        points = batch["pos"].shape[:-1]
        if logits.shape[:-1] != points:
            raise ConfigError(
                f"Segmentation needs scores of shape {(*points, 'classes')}, a row for each point, but the model "
                f"gives {tuple(logits.shape)}. Choose one that segments, such as model=pointnext_seg_s."
            )
        if "original_y" in batch:
            logits, labels = logits.take_along_dim(batch["inverse"][..., None], dim=-2), batch["original_y"]
        return logits.flatten(0, -2), labels.flatten()

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.focal_gamma:
            return super()._summed_loss(logits, labels)
        surprise = nn.functional.cross_entropy(logits, labels, ignore_index=self.ignore_index, reduction="none")
        doubt = (-(-surprise).expm1()).clamp(min=1e-12)  # at 0, a power below 1 has no finite slope
        return (doubt**self.focal_gamma * self._cross_entropy(logits, labels, "none")).sum()
