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
    """Scale by a uniform factor between `low` and `high`, and mirror each axis in `mirror` half of the time."""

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
    """Mirror each of `axes` with probability `p`."""

    axes: Sequence[Axis] = ("x", "y")
    p: Fraction = 0.5

    def change(self, cloud: Cloud) -> Cloud:
        return stretched(cloud, _signs(self.axes, self.p))


@dataclass(frozen=True)
class SwapAxes(PointTransform):
    """Exchange two coordinates, as for a model that was trained with y up."""

    axes: tuple[Axis, Axis] = ("y", "z")

    def change(self, cloud: Cloud) -> Cloud:
        order, pair = np.arange(3), axis_numbers(self.axes)
        order[pair] = pair[::-1]
        return _turned(cloud, np.eye(3)[order])


@dataclass(frozen=True)
class Translate(PointTransform):
    """Shift each axis by up to `distance`."""

    distance: NonNegativeAmount = 0.2

    def change(self, cloud: Cloud) -> Cloud:
        return moved(cloud, cloud["pos"][:, :3] + np.random.uniform(-self.distance, self.distance, 3))


def _rotation(axis: Points, angle: float) -> Points:
    cross = np.cross(np.eye(3), axis)
    along = np.outer(axis, axis)
    return np.asarray(along + np.cos(angle) * (np.eye(3) - along) + np.sin(angle) * cross)


@dataclass(frozen=True)
class Rotate(PointTransform):
    """Turn by up to `degrees` either way. For `axis="any"`, 180 degrees make all orientations equally likely."""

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
    """Add Gaussian noise, cut off at `clip`, to every coordinate."""

    sigma: NonNegativeAmount = 0.01
    clip: NonNegativeAmount = 0.05

    def change(self, cloud: Cloud) -> Cloud:
        if not self.sigma:
            return {}
        pos = cloud["pos"][:, :3]
        return moved(cloud, pos + np.random.normal(0, self.sigma, pos.shape).clip(-self.clip, self.clip))


@dataclass(frozen=True)
class Centre(PointTransform):
    """Move the mean to zero along `axes`."""

    axes: Sequence[Axis] = ("x", "y", "z")

    def change(self, cloud: Cloud) -> Cloud:
        pos = cloud["pos"][:, :3]
        return moved(cloud, pos - pos.mean(axis=0, dtype=np.float64) * np.isin(range(3), axis_numbers(self.axes)))


@dataclass(frozen=True)
class UnitSphere(PointTransform):
    """Centre on the mean, and scale the farthest point to distance 1."""

    def change(self, cloud: Cloud) -> Cloud:
        centred = cloud["pos"][:, :3] - cloud["pos"][:, :3].mean(axis=0, dtype=np.float64)
        return moved(cloud, centred / (np.linalg.norm(centred, axis=1).max() or 1))


@dataclass(frozen=True)
class AlignFloor(PointTransform):
    """Move the lowest point to z = 0."""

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
