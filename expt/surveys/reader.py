"""A survey's file as points in metres, where they lie in the world. LAS and LAZ are read a chunk at a time."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import NonNegativeAmount, PositiveAmount, Size
from expt.datasets.sample_readers import PartsReader, Reading
from expt.datasets.store import suffix_of
from expt.formats import LAS_SUFFIXES, read_shape
from expt.formats.fields import field_name, to_shape
from expt.formats.geometry import Coordinates, Shape
from expt.formats.tree import FileTree
from expt.surveys.windows import Windows

Units = Literal["m", "cm", "mm", "ft", "us_ft"]
_FAR_OFF = 6  # standard deviations
_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us_ft": 1200 / 3937}


@dataclass(frozen=True)
class SurveyReader(PartsReader):
    """Reads a survey, whose `pos` stays float64 until a window makes it local. `units` are for a file without any."""

    units: Units | None = None
    window: PositiveAmount = 64.0
    margin: NonNegativeAmount = 16.0
    window_points: Size = 200_000

    @property
    def windows(self) -> Windows:
        return Windows(self.window, self.margin, self.window_points)

    def _in_metres(self, shape: Shape) -> Shape:
        return dataclasses.replace(shape, vertices=shape.vertices * _METRES[self.units]) if self.units else shape

    def parse(self, name: str, content: bytes) -> Reading:
        shape = read_shape(name, content, self.columns, self.named)
        return self.reading(shape if suffix_of(name) in LAS_SUFFIXES else self._in_metres(shape))

    def shapes(self, tree: FileTree, name: str) -> Iterator[Shape]:
        if suffix_of(name) not in LAS_SUFFIXES:
            yield self._in_metres(self.shape(tree, name))
            return
        from expt.formats.las import LasFile

        with tree.open(name) as file:
            las = LasFile(file, self.units and _METRES[self.units])
            if not (las.states_units or self.units):
                las.remarks.append(
                    "it states no units, so metres are taken; if that is wrong, set data.units or --units"
                )
            for chunk in las.chunks(with_colours="colour" in map(field_name, self.features)):
                yield to_shape(chunk, self.columns, self.named)

    def reading(self, shape: Shape) -> Reading:
        reading = super().reading(shape)
        if self.feature_scales == "auto" or "x" not in reading.sample:
            return reading
        far = np.flatnonzero(np.abs(np.median(reading.sample["x"], axis=0)) > _FAR_OFF)
        if not len(far):
            return reading
        names = ", ".join(self.named[at] for at in far) if len(self.named) == len(self.feature_scales) else "features"
        remark = f"its {names} lie(s) far outside the training data's, so the classes may be wrong"
        return dataclasses.replace(reading, remark=f"{reading.remark}; {remark}" if reading.remark else remark)

    def _placed(self, upright: Coordinates) -> NDArray[Any]:
        return np.ascontiguousarray(upright, np.float64)
