"""A label for each point, as a coloured PLY file and as text, under a name that no other input's labels have."""

import colorsys
import hashlib
import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from expt._base.files import expanded
from expt.errors import ConfigError
from expt.inference.prediction_files import folded
from expt.runs.outputs import OutputGuard, output_writer

log = logging.getLogger(__name__)

MARK = ".labels"  # before the suffix, so that these files are not taken for inputs
_VERTEX = [("x", "<f8"), ("y", "<f8"), ("z", "<f8"), ("red", "u1"), ("green", "u1"), ("blue", "u1"), ("label", "<i4")]
_PLY_TYPES = {"<f8": "double", "u1": "uchar", "<i4": "int"}


def palette(count: int) -> NDArray[np.uint8]:
    """A colour for each class: hues a golden angle apart, in three shades, so that no two nearby ones look alike."""
    shades = ((0.85, 0.95), (0.55, 1.0), (0.95, 0.65))
    colours = [colorsys.hsv_to_rgb(number * 0.381966 % 1, *shades[number % 3]) for number in range(count)]
    return np.asarray(np.round(255 * np.array(colours)), np.uint8)


def _ply(points: NDArray[np.float64], labels: NDArray[np.int64], class_names: Sequence[str], digest: str) -> bytes:
    vertices = np.empty(len(points), _VERTEX)
    columns = (*points.T, *palette(int(labels.max()) + 1)[labels].T, labels)
    for (name, _), column in zip(_VERTEX, columns, strict=True):
        vertices[name] = column
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment input {digest}",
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


def _input_of(ply: Path) -> str | None:
    """The digest of the input's path that a label file notes, or None for a file that is not expt's."""
    if not ply.is_file():
        return None
    with ply.open("rb") as file:
        found = re.search(rb"^comment input (\w+)$", file.read(128), re.MULTILINE)
    return found[1].decode() if found else None


class LabelFiles:
    """Writes label files. It replaces only the unchanged labels of the same input, and never one of the `inputs`."""

    def __init__(self, folder: Path, inputs: Iterable[Path], class_names: Sequence[str]) -> None:
        self._folder, self._class_names, self._guard = expanded(folder), class_names, OutputGuard()
        self._inputs = {folded(os.path.realpath(path)) for path in inputs}
        self._taken: set[str] | None = None  # names, before MARK
        self._earlier = defaultdict[str, list[str]](list)  # those that were there already, by their input's digest
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def _paths(self, name: str) -> list[Path]:
        return [self._folder / f"{name}{MARK}{end}" for end in (".ply", ".txt")]

    def _holds_input(self, name: str) -> bool:
        return any(folded(os.path.realpath(path)) in self._inputs for path in self._paths(name))

    def _look(self) -> set[str]:
        self._folder.mkdir(parents=True, exist_ok=True)
        found = (re.fullmatch(rf"(?is)(.*){re.escape(MARK)}\.(ply|txt)", path.name) for path in self._folder.iterdir())
        names = sorted({each[1] for each in found if each})
        for name in names:
            if not self._holds_input(name) and (digest := _input_of(self._paths(name)[0])):
                self._earlier[digest].append(name)
        return set(map(folded, names))

    def _name(self, source: Path, digest: str) -> str:
        if self._taken is None:
            self._taken = self._look()
        for name in self._earlier.pop(digest, ()):
            if not any(self._guard.objection(path, looks_own=True) for path in self._paths(name)):
                return name
        stem = source.stem.encode(errors="replace")[:200].decode(errors="ignore")
        names = (f"{stem}-{number}" if number > 1 else stem for number in self._numbers[folded(stem)])
        name = next(name for name in names if self._claim(name, self._taken))
        if name != stem:
            log.warning("%s: the name %s is taken, so its labels are in %s.", source, stem, self._paths(name)[0])
        return name

    def _claim(self, name: str, taken: set[str]) -> bool:
        if folded(name) in taken or self._holds_input(name):
            return False
        taken.add(folded(name))
        try:
            self._paths(name)[0].touch(exist_ok=False)  # another command may be writing into the same folder
        except FileExistsError:
            return False
        return True

    def write(self, source: Path, points: NDArray[np.float64], labels: NDArray[np.int64]) -> dict[str, str]:
        """Write both files of one input, and give their paths as `ply` and `labels`."""
        digest = hashlib.sha256(os.fsencode(source.parent.resolve() / source.name)).hexdigest()[:16]
        try:
            ply, text = self._paths(self._name(source, digest))
            try:
                with output_writer(ply) as file:
                    file.write(_ply(points, labels, self._class_names, digest))
            finally:
                if not ply.stat().st_size:  # only claimed
                    ply.unlink()
            with output_writer(text) as file:
                file.write("".join(f"{label}\n" for label in labels.tolist()).encode())
        except OSError as error:
            raise ConfigError(f"Cannot write into {self._folder}: {error.strerror}. Choose another --out.") from error
        return {"ply": str(ply), "labels": str(text)}
