"""A label for each point, as a coloured PLY file and as text."""

import colorsys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from expt._base.files import atomic_writer, write_atomically
from expt.errors import ConfigError

MARK = ".labels"  # before the suffix, so that these files are not taken for inputs
_VERTEX = [("x", "<f8"), ("y", "<f8"), ("z", "<f8"), ("red", "u1"), ("green", "u1"), ("blue", "u1"), ("label", "<i4")]
_PLY_TYPES = {"<f8": "double", "u1": "uchar", "<i4": "int"}


def palette(count: int) -> NDArray[np.uint8]:
    """Hues a golden angle apart, in three shades, so that no two nearby classes look alike."""
    shades = ((0.85, 0.95), (0.55, 1.0), (0.95, 0.65))
    colours = [colorsys.hsv_to_rgb(number * 0.381966 % 1, *shades[number % 3]) for number in range(count)]
    return np.asarray(np.round(255 * np.array(colours)), np.uint8)


def _ply(points: NDArray[np.float64], labels: NDArray[np.int64], class_names: Sequence[str]) -> bytes:
    vertices = np.empty(len(points), _VERTEX)
    columns = (*points.T, *palette(int(labels.max()) + 1)[labels].T, labels)
    for (name, _), column in zip(_VERTEX, columns, strict=True):
        vertices[name] = column
    header = [
        "ply",
        "format binary_little_endian 1.0",
        # Some readers end the header at its keyword wherever that stands.
        *(
            f"comment label {n}: {ascii(name)[1:-1].replace('end_header', 'end header')}"
            for n, name in enumerate(class_names)
        ),
        f"element vertex {len(points)}",
        *(f"property {_PLY_TYPES[kind]} {name}" for name, kind in _VERTEX),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()


class LabelFiles:
    """Writes into `folder`, and never over one of the `inputs` or a file that it has written."""

    def __init__(self, folder: Path, inputs: Iterable[Path], class_names: Sequence[str]) -> None:
        self._folder, self._class_names = folder, class_names
        self._taken = {str(path.resolve()).casefold() for path in inputs}  # some file systems ignore case

    def _free_paths(self, stem: str) -> list[Path]:
        stem, number = stem.encode(errors="replace")[:200].decode(errors="ignore"), 1
        while True:
            paths = [self._folder / f"{stem}{f'-{number}' * (number > 1)}{MARK}{end}" for end in (".ply", ".txt")]
            if not (names := {str(path.resolve()).casefold() for path in paths}) & self._taken:
                self._taken |= names
                return paths
            number += 1

    def write(self, source: Path, points: NDArray[np.float64], labels: NDArray[np.int64]) -> dict[str, str]:
        """Returns the paths of `ply` and `labels`."""
        ply, text = self._free_paths(source.stem)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_writer(ply) as file:
                file.write(_ply(points, labels, self._class_names))
            write_atomically(text, "".join(f"{label}\n" for label in labels.tolist()))
        except OSError as error:
            raise ConfigError(f"Cannot write into {self._folder}: {error.strerror}. Choose another --out.") from error
        return {"ply": str(ply), "labels": str(text)}
