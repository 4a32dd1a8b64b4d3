"""Transforms that move a cloud's points. z is up. A `normal` field follows the surface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from expt._base.validation import Fraction, NonNegativeAmount, PositiveAmount
from expt.transforms.points import Axis, Cloud, Points, PointTransform, axis_numbers, check_order, moved


def stretched(cloud: Cloud, factors: Points) -> Cloud:
    changes = moved(cloud, cloud["pos"][:, :3] * factors)
    if "normal" in cloud:
        normals = np.asarray(cloud["normal"])
        tilted = normals / factors
        lengths = np.linalg.norm(tilted, axis=1, keepdims=True)
        changes["normal"] = (tilted / np.where(lengths > 0, lengths, 1)).astype(normals.dtype)
    return changes


def _turned(cloud: Cloud, turn: Points) -> Cloud:
    changes = moved(cloud, cloud["pos"][:, :3] @ turn)
    if "normal" in cloud:
        normals = np.asarray(cloud["normal"])
        changes["normal"] = (normals @ turn).astype(normals.dtype)
    return changes


def _signs(axes: Sequence[Axis], p: float) -> Points:
    signs = np.ones(3)
    for axis in axis_numbers(axes):
        signs[axis] = -1 if np.random.random() < p else 1
    return signs


@dataclass(frozen=True)
class Scale(PointTransform):
    """Scale a cloud by a random factor, and perhaps mirror it.

    Args:
        low: The lowest factor.
        high: The highest factor. Factors are drawn uniformly.
        per_axis: Whether each axis gets a factor of its own.
        mirror: The axes, of `x`, `y` and `z`, that are each mirrored half of the time.

    Raises:
        ConfigError: `low` is above `high`.
    """

    low: PositiveAmount = 2 / 3
    high: PositiveAmount = 3 / 2
    per_axis: bool = True
    mirror: Sequence[Axis] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(self.low, self.high)

    def change(self, cloud: Cloud) -> Cloud:
        factors = np.random.uniform(self.low, self.high, 3 if self.per_axis else 1)
        return stretched(cloud, factors * _signs(self.mirror, 0.5))


@dataclass(frozen=True)
class Flip(PointTransform):
    """Mirror a cloud along some axes, at random.

    Args:
        axes: The axes, of `x`, `y` and `z`.
        p: The probability of mirroring, for each axis.
    """

    axes: Sequence[Axis] = ("x", "y")
    p: Fraction = 0.5

    def change(self, cloud: Cloud) -> Cloud:
        return stretched(cloud, _signs(self.axes, self.p))


@dataclass(frozen=True)
class SwapAxes(PointTransform):
    """Exchange two coordinates, as for a model that was trained with y up.

    Args:
        axes: The two axes, of `x`, `y` and `z`.
    """

    axes: tuple[Axis, Axis] = ("y", "z")

    def change(self, cloud: Cloud) -> Cloud:
        order, pair = np.arange(3), axis_numbers(self.axes)
        order[pair] = pair[::-1]
        return _turned(cloud, np.eye(3)[order])


@dataclass(frozen=True)
class Translate(PointTransform):
    """Shift a whole cloud at random.

    Args:
        distance: The largest shift along each axis, in the cloud's units.
    """

    distance: NonNegativeAmount = 0.2

    def change(self, cloud: Cloud) -> Cloud:
        return moved(cloud, cloud["pos"][:, :3] + np.random.uniform(-self.distance, self.distance, 3))


def _rotation(axis: Points, angle: float) -> Points:
    cross = np.cross(np.eye(3), axis)
    along = np.outer(axis, axis)
    return np.asarray(along + np.cos(angle) * (np.eye(3) - along) + np.sin(angle) * cross)


@dataclass(frozen=True)
class Rotate(PointTransform):
    """Turn a cloud about the origin by a random angle.

    Args:
        degrees: The largest angle, in either direction.
        axis: `x`, `y`, `z`, or `any` for a random axis. With `any`, 180 degrees make all orientations equally likely.

    Example:
        turned = expt.transforms.Rotate(degrees=30)({"pos": np.random.rand(100, 3)})["pos"]
    """

    degrees: NonNegativeAmount = 180.0
    axis: Literal["x", "y", "z", "any"] = "z"

    def _draw(self) -> Points:
        if self.axis != "any":
            angle = np.deg2rad(np.random.uniform(-self.degrees, self.degrees))
            return _rotation(np.eye(3)["xyz".index(self.axis)], angle)
        real, *direction = np.random.normal(size=4)  # a quaternion
        length = np.linalg.norm(direction)
        return _rotation(np.array(direction) / length, 2 * np.arctan2(length, abs(real)) * min(self.degrees / 180, 1))

    def change(self, cloud: Cloud) -> Cloud:
        return _turned(cloud, self._draw().T)


@dataclass(frozen=True)
class Jitter(PointTransform):
    """Add Gaussian noise to every coordinate of every point.

    Args:
        sigma: The noise's standard deviation, in the cloud's units. 0 switches the step off.
        clip: The noise is cut off at this size.
    """

    sigma: NonNegativeAmount = 0.01
    clip: NonNegativeAmount = 0.05

    def change(self, cloud: Cloud) -> Cloud:
        if not self.sigma:
            return {}
        pos = cloud["pos"][:, :3]
        return moved(cloud, pos + np.random.normal(0, self.sigma, pos.shape).clip(-self.clip, self.clip))


@dataclass(frozen=True)
class Centre(PointTransform):
    """Move a cloud so that the mean of its points is zero.

    Args:
        axes: The axes to move along, of `x`, `y` and `z`.
    """

    axes: Sequence[Axis] = ("x", "y", "z")

    def change(self, cloud: Cloud) -> Cloud:
        pos = cloud["pos"][:, :3]
        return moved(cloud, pos - pos.mean(axis=0, dtype=np.float64) * np.isin(range(3), axis_numbers(self.axes)))


@dataclass(frozen=True)
class UnitSphere(PointTransform):
    """Centre a cloud on its mean, and scale it so that its farthest point is at distance 1."""

    def change(self, cloud: Cloud) -> Cloud:
        centred = cloud["pos"][:, :3] - cloud["pos"][:, :3].mean(axis=0, dtype=np.float64)
        return moved(cloud, centred / (np.linalg.norm(centred, axis=1).max() or 1))


@dataclass(frozen=True)
class AlignFloor(PointTransform):
    """Move a cloud up or down so that its lowest point is at z = 0."""

    def change(self, cloud: Cloud) -> Cloud:
        pos = cloud["pos"][:, :3]
        return moved(cloud, pos - np.array([0, 0, pos[:, 2].min()]))


@dataclass(frozen=True)
class AlignAxes(PointTransform):
    """Turn the principal axes to x, y and z, the longest first, for objects that come in any orientation.

    Each points to the side with the longer tail, but for the most symmetric one, which keeps this a rotation.
    """

    def change(self, cloud: Cloud) -> Cloud:
        centred = cloud["pos"][:, :3] - cloud["pos"][:, :3].mean(axis=0, dtype=np.float64)
        axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1]
        along = centred @ axes
        skews = (along * along * along).mean(axis=0) / np.maximum(along.std(axis=0) ** 3, 1e-300)
        axes = axes * np.where(skews < 0, -1, 1)
        axes[:, np.abs(skews).argmin()] *= np.sign(np.linalg.det(axes))
        return _turned(cloud, axes)
