"""A label for each point, or for each pixel."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from expt._base.validation import Fraction, Label, NonNegativeAmount
from expt.data.samples import fields_of
from expt.errors import ConfigError, DataError
from expt.tasks.classification import Classification


class Segmentation(Classification):
    """Cross-entropy of each point, times (1 - p) ** `focal_gamma`, where p is the probability of its label.

    For clouds the classes are the model's last axis, and for images its second. Where a batch has `inverse`, the
    scores are carried to the original points, and those are what counts.
    """

    def __init__(
        self,
        *,
        label_smoothing: Fraction = 0.0,
        class_weights: Sequence[NonNegativeAmount] | None = None,
        ignore_index: Label = -1,
        focal_gamma: NonNegativeAmount = 0.0,
        report: Sequence[Literal["mean_class_acc", "miou", "iou", "confusion"]] = ("miou", "iou", "confusion"),
        extra_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            ignore_index=ignore_index,
            report=report,
            extra_metrics=extra_metrics,
        )
        self.focal_gamma = focal_gamma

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
