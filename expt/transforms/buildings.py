"""Made-up buildings, for surveys whose own are few or all alike."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from expt._base.validation import Fraction, PositiveAmount, Size
from expt.data.samples import point_fields
from expt.datasets.label_map import Classes, LabelMap
from expt.transforms.airborne import log_uniform
from expt.transforms.points import Cloud, Points, PointTransform, check_order

_MOST_COVERED = 0.85  # of a window's points, by one building; a roof with nothing around it looks like the ground


def _roof(inward: Points, across: Points) -> Points:
    """Heights above the eaves. `inward` is (2, points), the distances from the short and from the long walls."""
    pitch = np.random.uniform(0.1, 1.0) * min(1.0, 8 / float(inward[1].max()))
    flat, lean_to, gabled = np.zeros_like(across), 0.3 * pitch * (across - across.min()), pitch * inward[1]
    shapes = [flat, flat, lean_to, gabled, gabled, pitch * inward.min(axis=0)]
    return shapes[np.random.randint(len(shapes))] + np.random.normal(0, np.random.uniform(0.01, 0.04), len(across))


def _superstructures(local: Points) -> Points:
    """Heights of the chimneys, dormers and plant rooms on a roof whose points are (2, points)."""
    heights = np.zeros(local.shape[1])
    for middle in np.random.randint(len(heights), size=np.random.randint(12) * np.random.randint(2)):
        reach = log_uniform(0.3, 3) * np.random.uniform(0.7, 1.4, (2, 1))
        nearness = (np.abs(local - local[:, [middle]]) / reach).max(axis=0)
        rows = np.flatnonzero(nearness < 1)
        share = np.where(nearness[rows] < 0.85, 1, np.random.random(len(rows)))  # some points hit the sides
        heights[rows] = log_uniform(0.3, 3) * share
    return heights


@dataclass(frozen=True)
class AddBuildings(PointTransform):
    """Turn the points of random rectangles into the roofs and walls of buildings, from sheds to halls, in metres.

    Args:
        label_map: The data's label map. Nothing is added unless it names the classes `ground` and `building`.
        p: The share of clouds that get any.
        most: The most that one gets. They may overlap.
        widths: The widths of the narrowest and of the widest building, in metres.
    """

    label_map: LabelMap | Literal["auto"] | None = "land_cover"
    p: Fraction = 0.5
    most: Size = 6
    widths: tuple[PositiveAmount, PositiveAmount] = (3.0, 50.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(*self.widths)

    def change(self, cloud: Cloud) -> Cloud:
        names = [] if self.label_map is None or self.label_map == "auto" else Classes(self.label_map).names
        if not {"ground", "building"} <= set(names) or "y" not in cloud or np.random.random() >= self.p:
            return {}
        is_ground, building = cloud["y"] == names.index("ground"), names.index("building")
        if not is_ground.any():
            return {}
        pos, y, rows = cloud["pos"].copy(), cloud["y"].copy(), np.arange(len(is_ground))
        xy, donors = np.ascontiguousarray(pos[:, :2].T), np.flatnonzero(is_ground | (y == building))
        for centre in np.random.choice(np.flatnonzero(is_ground), np.random.randint(self.most) + 1):
            angle, width = np.random.uniform(0, np.pi), log_uniform(*self.widths)
            turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]], pos.dtype)
            local = turn @ (xy - xy[:, [centre]])
            inward = np.array([[width * log_uniform(1, 2.5)], [width]], pos.dtype) / 2 - np.abs(local)
            from_wall = inward.min(axis=0)
            terrain = cloud["pos"][is_ground & (from_wall > 0), 2]
            eaves = np.quantile(terrain, 0.9) + log_uniform(1.8 + width / 20, 3 + width)
            overhangs = (from_wall < log_uniform(0.3, 8)) & (pos[:, 2] > eaves + 1) & (y != building)
            inside = np.flatnonzero((from_wall > 0) & ~overhangs)
            if not 0 < len(inside) <= _MOST_COVERED * len(y):
                continue
            z = eaves + _roof(inward[:, inside], local[1, inside]) + _superstructures(local[:, inside])
            on_wall = (from_wall[inside] < log_uniform(0.15, 1)) & (np.random.random(len(inside)) < np.random.random())
            z[on_wall] = np.random.uniform(terrain.min() + 0.3, eaves, on_wall.sum())
            # Features, such as returns, come from other points on hard surfaces.
            pos[inside, 2], y[inside], rows[inside] = z, building, np.random.choice(donors, len(inside))
        return {name: cloud[name][rows] for name in point_fields(cloud)} | {"pos": pos, "y": y}
