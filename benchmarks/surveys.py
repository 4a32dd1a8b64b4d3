"""Whether a run's labels depend on where a tile lies, and how `expt predict` grows with a file.

python -m benchmarks.surveys RUN TILE... [--millions 5 50]

The large files are copies of the first tile side by side. They are made in the working folder, and removed again.
"""

import argparse
import copy
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

import expt


def _write(path: Path, like: laspy.LasData, parts: Iterator[np.ndarray], shift: tuple[float, ...] = (0, 0, 0)) -> Path:
    header = copy.deepcopy(like.header)
    header.offsets = header.offsets + shift
    with laspy.open(path, "w", header=header) as writer:
        for part in parts:
            writer.write_points(laspy.PackedPointRecord(part, header.point_format))
    return path


def _beside(las: laspy.LasData, column: int, row: int, mirrored: bool) -> np.ndarray:
    """A copy of the tile's points at that place of a grid. Mirrored copies meet without a cliff."""
    points = las.points.array.copy()
    for axis, place in {"X": column, "Y": row}.items():
        low, high = int(points[axis].min()), int(points[axis].max())
        points[axis] = (low + high - points[axis] if mirrored and place % 2 else points[axis]) + place * (
            high - low + 1
        )
    return points


def _strays(las: laspy.LasData, count: int, nearest: float, farthest: float) -> np.ndarray:
    random = np.random.RandomState(0)
    strays = las.points.array[random.randint(len(las.points), size=count)]
    distances = random.uniform(nearest, farthest, count) / las.header.scales[2]
    strays["Z"] = np.where(np.arange(count) % 2, las.Z.max() + distances, las.Z.min() - distances)
    return strays


def agreement(predictor: expt.Predictor, tile: Path, folder: Path) -> dict[str, float]:
    """The share of the tile's labels that each change leaves as they were."""
    las = laspy.read(tile)
    own, around = las.points.array, [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]
    changes = {
        "moved by 3,217.37 m and 5,409.61 m": ([own], (3217.37, -5409.61, 0)),
        "raised by 1,234.56 m": ([own], (0, 0, 1234.56)),
        "among eight mirrored copies": ([own, *(_beside(las, x, y, True) for x, y in around)], (0, 0, 0)),
        "among eight plain copies": ([own, *(_beside(las, x, y, False) for x, y in around)], (0, 0, 0)),
        "with 2 strays 300 m away": ([own, _strays(las, 2, 300, 300)], (0, 0, 0)),
        "with 200 strays 10 to 500 m away": ([own, _strays(las, 200, 10, 500)], (0, 0, 0)),
    }
    labels = predictor(tile).labels
    return {
        name: float(
            np.mean(predictor(_write(folder / "changed.las", las, iter(parts), shift)).labels[: len(own)] == labels)
        )
        for name, (parts, shift) in changes.items()
    }


def cost(run: str, tile: Path, points: float, folder: Path) -> tuple[dict[str, float], float]:
    """The command's row, and its peak resident size in bytes."""
    las = laspy.read(tile)
    across = math.ceil(math.sqrt(copies := math.ceil(points / len(las.points))))
    large = _write(folder / "large.laz", las, (_beside(las, *divmod(n, across), True) for n in range(copies)))
    command = [sys.executable, "-m", "expt", "predict", run, str(large), "--out", str(folder / "out"), "--format=json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(output)[0], usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.surveys", description=__doc__)
    parser.add_argument("run")
    parser.add_argument("tiles", nargs="+", type=Path)
    parser.add_argument("--millions", nargs="*", type=float, default=[5, 50])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        # First, as a child's peak counts from the size of its parent.
        for millions in arguments.millions:
            row, peak = cost(arguments.run, arguments.tiles[0], millions * 1e6, Path(name))
            print(f"{row['points']:,} points: {row['points_per_second']:,} a second, {peak / 1e9:.2f} GB", flush=True)
        predictor = expt.Predictor(arguments.run)
        for tile in arguments.tiles:
            for change, share in agreement(predictor, tile, Path(name)).items():
                print(f"{tile.name} {change}: {share:.2%} of labels stay", flush=True)


if __name__ == "__main__":
    main()
