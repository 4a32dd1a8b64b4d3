"""One file into one sample, before any transform. Data sets and prediction both go through here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from expt._base.validation import Checked, Range
from expt.data import geometry
from expt.data.arrays import PointCount, from_bytes
from expt.data.geometry import Coordinates, Shape
from expt.data.io import READERS, read_shape
from expt.data.io.columns import COLUMN_NAMES
from expt.data.io.image import IMAGE_SUFFIXES, read_image
from expt.data.tree import read_file
from expt.errors import ConfigError, DataError

ImageSize = Annotated[int, Range(at_least=1, at_most=8192)]
Features = Literal["auto"] | Sequence[Literal["normal", "colour"]]
Normalisation = Literal["sphere", "centre"]
Axis = Literal["x", "y", "z"]
Fit = Literal["crop", "pad", "stretch"]

_TURN_UPRIGHT: dict[str, Callable[[Coordinates], Coordinates]] = {
    "x": geometry.x_up_to_z_up,
    "y": geometry.y_up_to_z_up,
    "z": lambda points: points,
}


@dataclass(frozen=True)
class Reading:
    sample: dict[str, Any]  # without a label
    points: Coordinates | None = None  # a cloud's, as the file has them
    remark: str | None = None  # something odd about the file that its user should hear


class SampleReader(Checked):
    suffixes: ClassVar[tuple[str, ...]]

    def parse(self, name: str, content: bytes) -> Reading:
        """`name` only tells the format."""
        raise NotImplementedError

    def read(self, path: str | Path) -> Reading:
        try:
            return self.parse(Path(path).name, read_file(Path(path)))
        except DataError as error:
            raise DataError(f"{path}: {error}.") from error


@dataclass(frozen=True)
class CloudReader(SampleReader):
    """`num_points=None` keeps every point, or every vertex. `features="auto"` takes those that the file stores."""

    num_points: PointCount | None = 1024
    features: Features = ()
    normalise: Normalisation = "sphere"
    up: Axis = "z"
    columns: Sequence[str] | None = None
    suffixes: ClassVar[tuple[str, ...]] = tuple(READERS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            named = [name for name in self.columns if name != "_"]
            if not {"x", "y", "z"} <= set(named) <= set(COLUMN_NAMES) or len(set(named)) < len(named):
                raise ConfigError(
                    f"data.columns must name x, y and z, and each column once, but it is {list(self.columns)}. "
                    f"Choose from {', '.join(COLUMN_NAMES)}, where _ skips a column."
                )

    def parse(self, name: str, content: bytes) -> Reading:
        shape = read_shape(name, content, self.columns)
        return Reading(self.sample(shape), shape.vertices, shape.remark)

    def sample(self, shape: Shape) -> dict[str, Any]:
        fields = {"pos": shape.vertices, **self._stored_features(shape)}
        from_faces = "normal" not in fields and self.features != "auto" and "normal" in self.features
        if shape.triangles is not None and self.num_points:
            places = geometry.spread_over_surface(shape.vertices, shape.triangles, self.num_points)
            fields = {name: places.blend(values) for name, values in fields.items()}
            if from_faces:
                fields["normal"] = geometry.face_normals(shape.vertices, places.triangles)
        elif self.num_points:
            fields = {name: geometry.resize(values, self.num_points) for name, values in fields.items()}
        elif from_faces and shape.triangles is not None:
            fields["normal"] = geometry.vertex_normals(shape.vertices, shape.triangles)
        upright = _TURN_UPRIGHT[self.up]
        normalised = geometry.to_unit_sphere if self.normalise == "sphere" else geometry.to_centre
        fields["pos"] = normalised(upright(fields["pos"])).astype(np.float64)
        if "normal" in fields:
            fields["normal"] = geometry.unit_vectors(upright(fields["normal"]))
        return {name: np.ascontiguousarray(values, np.float32) for name, values in fields.items()}

    def _stored_features(self, shape: Shape) -> dict[str, Coordinates]:
        found: dict[str, Coordinates] = {}
        for name in ("normal", "colour") if self.features == "auto" else self.features:
            values = shape.fields.get(name)
            if isinstance(values, np.ndarray):
                found[name] = values
            elif self.features != "auto" and not (name == "normal" and shape.triangles is not None):
                raise values or DataError(
                    f"it has no {name}s, which data.features asks for; if it has them in columns without a header, "
                    "name those with data.columns"
                )
        return found


@dataclass(frozen=True)
class PartsReader(CloudReader):
    """Keeps every point. Transforms keep `inverse` up to date: `scores[inverse]` has a row for each of `points`."""

    num_points: PointCount | None = None

    def parse(self, name: str, content: bytes) -> Reading:
        reading = super().parse(name, content)
        return dataclasses.replace(reading, sample=reading.sample | {"inverse": np.arange(len(reading.sample["pos"]))})


@dataclass(frozen=True)
class ImageReader(SampleReader):
    """`x` is (channels, size, size), from 0 to 1."""

    size: ImageSize = 224
    channels: Literal[1, 3] = 3
    fit: Fit = "crop"
    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES

    def parse(self, name: str, content: bytes) -> Reading:
        return Reading({"x": from_bytes(self.pixels(content))})

    def pixels(self, content: bytes) -> NDArray[np.uint8]:
        image, square = read_image(content, self.channels), (self.size, self.size)
        if self.fit == "crop":
            image = ImageOps.fit(image, square, Image.Resampling.BICUBIC)
        elif self.fit == "stretch":
            image = image.resize(square, Image.Resampling.BICUBIC)
        else:
            width, height = (max(1, round(side * self.size / max(image.size))) for side in image.size)
            inner, image = image.resize((width, height), Image.Resampling.BICUBIC), Image.new(image.mode, square)
            image.paste(inner, ((self.size - width) // 2, (self.size - height) // 2))
        return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


_READERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "expt.data.GeneratedShapes": (CloudReader, {}),
    "expt.data.ModelNet": (CloudReader, {}),
    "expt.data.CloudFolder": (CloudReader, {}),
    "expt.data.Parts": (PartsReader, {}),
    "expt.data.ImageFolder": (ImageReader, {}),
    "expt.data.FashionMNIST": (ImageReader, {"size": 28, "channels": 1}),
}


def sample_reader(data: Mapping[str, Any]) -> SampleReader:
    """The reader of the built-in data set that the `data` section of a config describes. It needs no training data.

    For a trained model, pass `config["data"] | checkpoint["data_settings"]`, in which `auto` has been settled.
    """
    if data.get("_target_") not in _READERS:
        raise ConfigError(
            f"expt does not know how {data.get('_target_')} turns a file into a sample. "
            f"It knows that only of {', '.join(_READERS)}."
        )
    kind, fixed = _READERS[data["_target_"]]
    reader: SampleReader = kind(**fixed, **{f.name: data[f.name] for f in dataclasses.fields(kind) if f.name in data})
    return reader
