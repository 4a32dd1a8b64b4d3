"""Transforms that hold other transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from expt._base.seeding import seed_globals
from expt._base.validation import Checked, Fraction
from expt.data.samples import FEATURES, point_fields
from expt.errors import ConfigError, DataError
from expt.transforms.points import Cloud, PointTransform
from expt.transforms.selection import Rows, taken

Step = Callable[..., Any]


def _check_callable(name: str, step: Any) -> None:
    if not callable(step):
        raise ConfigError(f"{name} is not a transform. Give it a _target_, with _partial_: true for a function.")


@dataclass(frozen=True)
class Sometimes(Checked):
    """Apply a step only some of the time. It works on batches too.

    Args:
        step: The step.
        p: The probability of applying it.
        otherwise: A step for the rest of the time. None leaves the sample as it is.

    Raises:
        ConfigError: A step is not callable.
    """

    step: Step
    p: Fraction = 0.5
    otherwise: Step | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_callable("step", self.step)
        if self.otherwise is not None:
            _check_callable("otherwise", self.otherwise)

    def __call__(self, sample: Any, *arguments: Any) -> Any:
        step = self.step if np.random.random() < self.p else self.otherwise
        return sample if step is None else step(sample, *arguments)


@dataclass(frozen=True)
class CoordFeatLabel(PointTransform):
    """Adapts a transform of the form `coord, feat, label = step(coord, feat, label)` to expt's clouds.

    If the cloud has further per-point fields, `step` is called again with the same draws and the rows' numbers as
    labels, to learn which points it keeps.

    Args:
        step: The transform, which may write to its arguments. `feat` is `normal`, `colour` and `x` side by side, or
            None.
        colour_scale: What the colours are multiplied by for the step, such as 255. They are divided by it afterwards.

    Raises:
        ConfigError: `step` is not callable.
    """

    step: Step
    colour_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_callable("step", self.step)

    def _call(self, cloud: Cloud, label: Any, seed: int) -> tuple[Any, Any, Any]:
        parts = [np.asarray(cloud[name]) * self._scale(name) for name in FEATURES if name in cloud]
        seed_globals(seed)
        result = self.step(cloud["pos"].copy(), np.hstack(parts) if parts else None, label)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise DataError("The step of CoordFeatLabel must return (coord, feat, label).")
        coord, feat, label = (each.numpy() if isinstance(each, torch.Tensor) else each for each in result)
        return np.asarray(coord, cloud["pos"].dtype), feat, label

    def _scale(self, name: str) -> float:
        return self.colour_scale if name == "colour" else 1.0

    def _features(self, cloud: Cloud, feat: Any) -> Cloud:
        """Split `feat` into the cloud's fields. Columns that the step added go to `x`."""
        rest = np.asarray(feat, cloud["pos"].dtype)
        changes: Cloud = {}
        for name in ("normal", "colour"):
            if name in cloud:
                if rest.ndim != 2 or rest.shape[1] < 3:
                    raise DataError(f"The step of CoordFeatLabel must keep the columns of {name!r} in feat.")
                changes[name], rest = rest[:, :3] / self._scale(name), rest[:, 3:]
        if "x" in cloud or rest.size:
            changes["x"] = rest
        return changes

    def _kept_rows(self, cloud: Cloud, coord: Any, seed: int) -> Rows:
        again, _, rows = self._call(cloud, np.arange(len(cloud["pos"])), seed)
        if not np.array_equal(again, coord) or np.shape(rows) != (len(coord),):
            raise DataError(
                "The step of CoordFeatLabel chooses points by their labels, or by a generator of its own, so the "
                "cloud's other fields cannot follow. Use it only in training, on clouds without further fields."
            )
        return np.asarray(rows, np.intp)

    def change(self, cloud: Cloud) -> Cloud:
        seed, per_point = int(np.random.randint(2**63, dtype=np.int64)), set(point_fields(cloud))
        label: Any = cloud.get("y")
        coord, feat, label = self._call(cloud, np.array(label) if np.ndim(label) else label, seed)
        changes = {"pos": coord}
        if "y" in cloud:
            changes["y"] = label
        if feat is not None or cloud.keys() & set(FEATURES):
            changes |= self._features(cloud, feat)
        if "inverse" in cloud or per_point - changes.keys():
            changes = taken(cloud, self._kept_rows(cloud, coord, seed)) | changes
        if ragged := [name for name in per_point if len(changes[name]) != len(coord)]:
            raise DataError(
                f"The step of CoordFeatLabel returned {len(coord)} points, but not as many of {ragged[0]!r}."
            )
        return changes
