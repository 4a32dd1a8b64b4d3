"""Generated 3-D shapes: data for trying expt that needs no download."""

from collections.abc import Callable
from typing import Any

import numpy as np

from expt._base.validation import Size
from expt.data.folds import FoldCount, Folds
from expt.data.splits import Splits
from expt.datasets.arguments import PointCount, built_in
from expt.datasets.sample_readers import CloudReader
from expt.datasets.splitting import LabelledRows
from expt.formats.geometry import Coordinates, Indices, sample_surface, to_unit_sphere

Mesh = tuple[Coordinates, Indices]
Profile = list[tuple[float, float]]


def _revolve(profile: Profile, sides: int) -> Mesh:
    """Turn a line of (radius, height) points about the z axis."""
    radius, height = np.array(profile).T[:, :, None]
    angle = np.linspace(0, 2 * np.pi, sides + 1)
    vertices = np.stack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), height), axis=2)
    corner = (np.arange(len(profile) - 1)[:, None] * (sides + 1) + np.arange(sides)).reshape(-1, 1)
    triangles = np.concatenate([corner + np.array(c) for c in ([0, 1, sides + 1], [1, sides + 2, sides + 1])])
    return vertices.reshape(-1, 3), triangles


def _arc(centre: float, radius: float, turn: float) -> Profile:
    return [(centre + radius * np.sin(a), radius * np.cos(a)) for a in np.linspace(0, turn, 13)]


_PRISM: Profile = [(0, 0.8), (1, 0.8), (1, -0.8), (0, -0.8)]
_SPIKE: Profile = [(0, 1), (1, -0.8), (0, -0.8)]
_MESHES: dict[str, Callable[[], Mesh]] = {
    "box": lambda: _revolve(_PRISM, 4),
    "cone": lambda: _revolve(_SPIKE, 24),
    "cylinder": lambda: _revolve(_PRISM, 24),
    "hourglass": lambda: _revolve([(0, 1), (0.8, 1), (0.1, 0), (0.8, -1), (0, -1)], 24),
    "octahedron": lambda: _revolve([(0, 1), (1, 0), (0, -1)], 4),
    "sphere": lambda: _revolve(_arc(0, 1, np.pi), 24),
    "tetrahedron": lambda: _revolve(_SPIKE, 3),
    "torus": lambda: _revolve(_arc(0.75, 0.25, 2 * np.pi), 24),
}
_SURFACE_POINTS = 8192


def _generate(size: int, num_points: int, surfaces: list[Coordinates], seed: int) -> tuple[Any, Any]:
    random = np.random.RandomState(seed)
    labels = np.arange(size) % len(surfaces)
    clouds = np.empty((size, num_points, 3), np.float32)
    for row, label in enumerate(labels):
        points = surfaces[label][random.randint(_SURFACE_POINTS, size=num_points)]
        points = points * random.uniform(0.75, 1.25, 3) + random.normal(0, 0.01, points.shape)
        turned = (points[:, 0] + 1j * points[:, 1]) * np.exp(2j * np.pi * random.uniform())
        clouds[row] = to_unit_sphere(np.column_stack([turned.real, turned.imag, points[:, 2]]))
    return clouds, labels


@built_in
class GeneratedShapes(Splits):
    """Generated clouds of eight solids, for trying expt without a download. This is `data=shapes`.

    Each solid is stretched, turned and made noisy. The run's seed does not change them. A sample is a dict with `pos`
    (points, 3) and the class number `y`.

    Args:
        train_size: The number of training clouds.
        val_size: The number of validation clouds.
        test_size: The number of test clouds.
    """

    file_reader = CloudReader

    def __init__(
        self,
        train_size: Size = 2048,
        val_size: Size = 512,
        test_size: Size = 512,
        num_points: PointCount = 256,
        folds: FoldCount | None = None,
        fold: int | None = None,
    ) -> None:
        surfaces = [sample_surface(*mesh(), _SURFACE_POINTS) for mesh in _MESHES.values()]
        sizes = (train_size, val_size, test_size)
        parts = [_generate(size, num_points, surfaces, seed) for seed, size in enumerate(sizes)]
        clouds, labels = map(np.concatenate, zip(*parts, strict=True))
        rows = dict(zip(("train", "val", "test"), np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))
        super().__init__(
            *(LabelledRows(clouds, labels, each) for each in Folds(folds, fold).applied_to(rows, labels).values()),
            class_names=list(_MESHES),
            description="generated 3-D shapes (synthetic, not a benchmark)",
            fingerprint=f"generated shapes {sizes} {num_points}",
        )
