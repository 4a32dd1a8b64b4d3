"""Transforms that add or remove a cloud's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from expt._base.validation import Fraction
from expt.data.samples import FEATURES
from expt.errors import DataError
from expt.transforms.points import Cloud, PointTransform


@dataclass(frozen=True)
class AddHeight(PointTransform):
    """Append each point's height above the cloud's lowest point to the features `x`."""

    def change(self, cloud: Cloud) -> Cloud:
        height = cloud["pos"][:, 2:3] - cloud["pos"][:, 2].min()
        return {"x": np.hstack([cloud["x"], height]) if "x" in cloud else height}


@dataclass(frozen=True)
class DropFeatures(PointTransform):
    """Set whole features of a cloud to zero, at random.

    Args:
        p: The probability of that, for each field.
        fields: The fields, such as `["colour"]`. None takes those of `normal`, `colour` and `x` that the cloud has.
    """

    p: Fraction = 0.2
    fields: Sequence[str] | None = None

    def change(self, cloud: Cloud) -> Cloud:
        names = [name for name in FEATURES if name in cloud] if self.fields is None else self.fields
        if missing := [name for name in names if name not in cloud]:
            raise DataError(f"DropFeatures is to drop {missing[0]!r}, but the cloud has only {', '.join(cloud)}.")
        return {name: np.zeros_like(np.asarray(cloud[name])) for name in names if np.random.random() < self.p}
