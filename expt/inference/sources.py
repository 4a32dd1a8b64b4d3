"""From what a user hands in, a file, an array or a dict, to a sample like those that the run was trained on."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from expt.data.io.npy import read_array
from expt.data.sample_readers import ImageReader, Reading, sample_reader
from expt.data.samples import describe_arguments
from expt.data.tree import read_file
from expt.errors import ConfigError, DataError

Source = str | Path | NDArray[Any] | torch.Tensor | Mapping[str, Any]


def _as_array(source: Any) -> NDArray[Any]:
    array = source.detach().cpu().numpy() if isinstance(source, torch.Tensor) else np.asarray(source)
    if array.dtype.hasobject:
        raise DataError(f"it is a {type(source).__name__}; give a path, an array of numbers or a dict")
    return array


def read_with(reader: Callable[[Path], Any], path: Path) -> Source:
    """A reader may give a pair, whose label is passed over, or what only the run's transforms turn into an array."""
    if not path.is_file():
        raise DataError("there is no such file")
    try:
        read = reader(path)
    except Exception as error:
        error.add_note(f"This happened while reading {path}.")
        raise
    read = read[0] if isinstance(read, tuple) else read
    return read if isinstance(read, np.ndarray | torch.Tensor | Mapping) else {"x": read}


class BuiltInSource:
    """Reads as the built-in data set of the config `data` does. An array is treated as the file of it would be."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._reader = sample_reader(data)
        self.suffixes = self._reader.suffixes

    def read(self, source: Source) -> Reading:
        if isinstance(source, Mapping):
            return Reading(dict(source))
        if isinstance(source, str | Path):
            return self._reader.parse(Path(source).name, read_file(Path(source)))
        array, content = _as_array(source), io.BytesIO()
        if not isinstance(self._reader, ImageReader):
            np.save(content, array)
            return self._reader.parse("points.npy", content.getvalue())
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
            raise DataError(f"expected uint8 pixels (height, width[, 3]), found {array.dtype} of shape {array.shape}")
        Image.fromarray(array).save(content, "PNG", compress_level=0)
        return self._reader.parse("pixels.png", content.getvalue())

    def check(self, fields: Mapping[str, torch.Tensor]) -> None:
        """The built-in models check their own inputs."""


class OwnSource:
    """For a data set of the user's, whose files expt does not know: an array is a sample's input as that gave it."""

    suffixes = (".npy",)

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._inputs, self._arguments = inputs, inputs["arguments"]
        if not self._arguments:
            raise ConfigError(
                "This run's samples came from a stream, or have no array under x or pos, so expt cannot make one. "
                "Call the model that expt.load_model(RUN) gives."
            )

    def read(self, source: Source) -> Reading:
        if isinstance(source, Mapping):
            return Reading(dict(source))
        if isinstance(source, str | Path):
            if Path(source).suffix.lower() not in self.suffixes:
                raise DataError(
                    "the run's data set is your own, and expt does not know how it reads a file; name a function "
                    "that does with --reader MODULE.NAME, or save a sample's input as .npy"
                )
            content = read_file(Path(source))
            source = read_array(io.BytesIO(content), len(content))
        name, first = next(iter(self._arguments.items()))
        array = _as_array(source)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise DataError("it holds a value that is not a finite number")
        if name == "pos" and (array.ndim != 2 or array.shape[1] < 3):
            raise DataError(f"expected numbers of shape (points, 3 or more), found {array.shape}")
        is_float = first["dtype"] in ("float16", "float32", "float64")
        array = array.astype(first["dtype"] if is_float and array.dtype != np.uint8 else array.dtype.newbyteorder("="))
        return Reading({name: torch.from_numpy(array) if self._inputs["tensors"] else array})

    def check(self, fields: Mapping[str, torch.Tensor]) -> None:
        """After the transforms. Only the number of a cloud's points may differ from the training data's."""

        def describe(arguments: Mapping[str, Any]) -> str:
            def axes(shape: list[int]) -> str:
                return ", ".join(["points", *map(str, shape[1:])] if "pos" in arguments else map(str, shape))

            return " and ".join(f"{name} ({axes(a['shape'])}) of {a['dtype']}" for name, a in arguments.items())

        if (found := describe(describe_arguments(fields))) != (expected := describe(self._arguments)):
            raise DataError(f"the model takes {expected}, but this is {found or 'neither pos nor x'}")
