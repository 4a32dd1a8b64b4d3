"""What the transforms of clouds share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import Checked
from expt.errors import ConfigError, DataError

Points = NDArray[np.floating[Any]]
Cloud = dict[str, Any]


class PointTransform(Checked):
    """A transform of a dict with `pos`, or of an array whose first three columns are coordinates."""

    def change(self, cloud: Cloud) -> Cloud:
        """Return the fields that change. Nothing in `cloud` may be written to."""
        raise NotImplementedError

    def __call__(self, sample: Any) -> Any:
        cloud = dict(sample) if isinstance(sample, Mapping) else {"pos": sample}
        pos = cloud["pos"] = np.asarray(cloud.get("pos", ()))
        if pos.ndim != 2 or pos.shape[1] < 3 or pos.dtype.kind != "f" or not len(pos):
            raise DataError(
                "Point transforms take floating-point arrays of shape (points, 3 or more), alone or as a dict's "
                f"'pos', but got {pos.dtype} of shape {pos.shape}. Use data/transforms=none for other data."
            )
        changes = self.change(cloud)
        if isinstance(sample, Mapping):
            return cloud | changes
        pos = changes.get("pos", pos)
        return np.hstack([pos, changes["x"]]) if "x" in changes else pos


def moved(cloud: Cloud, coordinates: Points) -> Cloud:
    """Return the change that gives a cloud other coordinates, and keeps any further columns of `pos`."""
    pos = cloud["pos"].copy()
    pos[:, :3] = coordinates
    return {"pos": pos}


def check_order(low: float, high: float) -> None:
    if low > high:
        raise ConfigError(f"low ({low}) must not be above high ({high}).")


class LowToHigh(Checked):
    """A transform that draws between its fields `low` and `high`.

    Raises:
        ConfigError: `low` is above `high`.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(self.low, self.high)
