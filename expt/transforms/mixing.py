"""Transforms of training batches, which mix each sample with another and make the labels soft."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expt._base.validation import Checked, PositiveAmount
from expt.data.samples import FEATURES
from expt.errors import ConfigError, DataError

Batch = dict[str, Tensor]


def _soft(labels: Tensor, num_classes: int | None) -> Tensor:
    if labels.is_floating_point():
        return labels
    if num_classes is None:
        raise ConfigError("Mixing makes soft labels, so it needs the number of classes. Set +data.num_classes.")
    if labels.ndim != 1 or labels.min() < 0 or labels.max() >= num_classes:
        raise DataError(f"Mixing needs one label from 0 to {num_classes - 1} for each sample. Remove the batch step.")
    return torch.nn.functional.one_hot(labels.long(), num_classes).float()


def _partners(values: Tensor) -> Tensor:
    """The batch's order is random already, and so no sample is its own partner."""
    return values.roll(1, dims=0)


@dataclass(frozen=True)
class _Mixing(Checked):
    alpha: PositiveAmount = 1.0

    def mix(self, batch: Batch, share: float) -> tuple[Batch, float]:
        """The mixed fields, and the share of them that really comes from the partner."""
        raise NotImplementedError

    def __call__(self, batch: Any, num_classes: int | None) -> Any:
        fields = dict(batch) if isinstance(batch, Mapping) else dict(zip(("x", "y"), batch, strict=False))
        if "offsets" in fields or not isinstance(fields.get("y"), Tensor) or not fields.keys() & {"x", "pos"}:
            raise DataError("Mixing needs samples of one size with a label each. Remove the batch step.")
        labels = _soft(fields["y"], num_classes)
        mixed, share = self.mix(fields, float(np.random.beta(self.alpha, self.alpha)))
        fields |= mixed | {"y": labels.lerp(_partners(labels), share)}
        return fields if isinstance(batch, Mapping) else [fields["x"], fields["y"], *batch[2:]]


@dataclass(frozen=True)
class Mixup(_Mixing):
    """A batch step that blends each input with another of the batch, and their labels too (Zhang et al., 2018).

    It takes floating-point inputs of one size, such as images, but no clouds.

    Args:
        alpha: The other sample's share is drawn from Beta(alpha, alpha).
    """

    alpha: PositiveAmount = 0.2

    def mix(self, batch: Batch, share: float) -> tuple[Batch, float]:
        if "pos" in batch or not batch["x"].is_floating_point():
            raise DataError("Mixup blends floating-point inputs that line up, which clouds do not. Use CutMix.")
        return {"x": batch["x"].lerp(_partners(batch["x"]), share)}, share


@dataclass(frozen=True)
class CutMix(_Mixing):
    """A batch step that swaps in a part of another sample, and blends their labels (Yun et al., 2019).

    The part is a box of the other image, or one side of the other cloud. Clouds must be of one size.

    Args:
        alpha: The other sample's share is drawn from Beta(alpha, alpha).
    """

    def mix(self, batch: Batch, share: float) -> tuple[Batch, float]:
        if "pos" in batch:
            return _cut_clouds(batch, share)
        if batch["x"].ndim != 4:
            raise DataError(f"CutMix takes images or clouds, not inputs of shape {tuple(batch['x'].shape[1:])}.")
        images, box = batch["x"].clone(), []
        for side in images.shape[2:]:
            length = round(side * math.sqrt(share))
            start = np.random.randint(side - length + 1)
            box.append(slice(start, start + length))
        patch = images[:, :, box[0], box[1]]
        patch.copy_(_partners(patch))
        return {"x": images}, patch.numel() / images.numel()


def _cut_clouds(batch: Batch, share: float) -> tuple[Batch, float]:
    pos = batch["pos"]
    count = round(share * pos.shape[1])
    along = (pos[..., :3] * torch.from_numpy(np.random.normal(size=3))).sum(dim=2)
    side = along.argsort(dim=1, stable=True)[:, :count].sort(dim=1).values
    clouds, mixed = torch.arange(len(pos))[:, None], {}
    for name in batch.keys() & {"pos", *FEATURES}:
        mixed[name] = batch[name].index_put((clouds, side), _partners(batch[name][clouds, side]))
    return mixed, count / pos.shape[1]
