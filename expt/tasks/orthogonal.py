"""Classification for a PointNet with a feature T-Net, which trains badly unless its matrices stay near rotations."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from expt._base.validation import Fraction, Label, NonNegativeAmount, PositiveInt
from expt.errors import ConfigError
from expt.tasks.calling import ModelWrapper
from expt.tasks.class_weights import ClassWeights
from expt.tasks.classification import Classification
from expt.tasks.protocols import Output

_REMEDY = "task=orthogonal needs model=pointnet with model.feature_transform=true. Set those, or task=classification."


class _KeepingMatrices(ModelWrapper):
    """Looks to a classification like a model that gives only scores."""

    matrices: Tensor | None = None

    def forward(self, *inputs: Any, **named: Any) -> Any:
        try:
            inspect.signature(self.model.forward).bind_partial(with_matrices=True)
        except TypeError as error:
            raise ConfigError(_REMEDY) from error
        logits, self.matrices = self.model(*inputs, **named, with_matrices=True)
        return logits


class OrthogonalClassification(Classification):
    """Classification for a `PointNet` with `feature_transform`, which keeps the T-Net's matrices near rotations.

    Args:
        penalty: In training, each sample's loss gains this times the squared norm of `A @ A.T - I`, for its matrix A.
        label_smoothing: The share of each label's probability that is spread over all classes.
        class_weights: A weight for each class. Or `inverse`, `inverse_sqrt` or `inverse_log`, which derive them from
            the classes' frequencies in the train split.
        ignore_index: The label that does not count.
        topk: For each k in this list, the score `topK` is added, such as `top5`.
        report: The scores to give beside `acc`, of `mean_class_acc`, `miou`, `iou` (for each class) and `confusion`.
        extra_metrics: Further scores by name, as for `Classification`.
    """

    def __init__(
        self,
        *,
        penalty: NonNegativeAmount = 0.016,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        ignore_index: Label = -100,
        topk: Sequence[PositiveInt] = (),
        report: Sequence[Literal["mean_class_acc", "miou", "iou", "confusion"]] = ("mean_class_acc", "confusion"),
        extra_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            ignore_index=ignore_index,
            topk=topk,
            report=report,
            extra_metrics=extra_metrics,
        )
        self.penalty = penalty

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        if not model.training:
            return super().__call__(model, batch)
        keeping = _KeepingMatrices(model)
        output = super().__call__(keeping, batch)
        if (matrices := keeping.matrices) is None:
            raise ConfigError(_REMEDY)
        identity = torch.eye(matrices.shape[1], device=matrices.device)
        errors = (matrices @ matrices.mT - identity).square().sum(dim=(1, 2))
        output.loss = output.loss + self.penalty * errors.sum()
        output.values = {**output.values, "orthogonality_error": errors.mean()}
        return output
