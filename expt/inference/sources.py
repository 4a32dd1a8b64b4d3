"""From what a user hands in, a file, an array or a dict, to a sample like those that the run was trained on."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from expt.data.batches import named_fields
from expt.data.samples import describe_arguments, is_pair
from expt.datasets.features import may_be_named
from expt.datasets.folders.point_labels import label_file, point_labels
from expt.datasets.sample_readers import CloudReader, ImageReader, Reading, sample_reader
from expt.errors import DataError
from expt.formats.arrays import array_of, open_npz
from expt.formats.geometry import Coordinates, Shape
from expt.formats.limits import within_memory
from expt.formats.tree import FileTree, open_file, read_file
from expt.tasks.calling import parameters_of

Source = str | Path | NDArray[Any] | torch.Tensor | Mapping[str, Any]


@contextlib.contextmanager
def naming_input(source: Source) -> Iterator[str]:
    """Makes a sentence of what a reader finds wrong."""
    name = str(source) if isinstance(source, str | Path) else "The input"
    try:
        yield name
    except DataError as error:
        raise DataError(f"{name}: {str(error).removeprefix(f'{name}: ').rstrip('.')}.") from error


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
    read = read[0] if isinstance(read, tuple) and is_pair(read) else read
    return read if isinstance(read, np.ndarray | torch.Tensor) or named_fields(read) is not None else {"x": read}


def shapes_of(reader: CloudReader, path: Path) -> Generator[Shape, None, None]:
    open_file(path).close()  # which says why it cannot be read
    with within_memory():
        yield from reader.shapes(FileTree(path.parent), path.name)


def fields_of_points(reader: CloudReader, path: Path) -> Iterator[tuple[Coordinates, dict[str, Any], Any]]:
    """Chunks of a file's upright points, with every field that has one number for each, and with their labels."""
    with contextlib.closing(shapes_of(reader, path)) as shapes:
        names = [*reader.named, *filter(may_be_named, next(shapes).unused)]
    tree = FileTree(path.parent)
    for shape in shapes_of(dataclasses.replace(reader, features=["colour", *names]), path):
        found = {name: values for name, values in shape.fields.items() if isinstance(values, np.ndarray)}
        fields = {name: found[name][:, 0] for name in names if name in found and found[name].shape[1] == 1}
        has_labels = "label" in found or label_file(tree, path.name)
        labels = point_labels(tree, path.name, shape) if has_labels else None
        yield reader.upright(shape.vertices), fields | {n: found[n] for n in ["colour"] if n in found}, labels


class BuiltInSource:
    """Reads as the built-in data set of the config `data` does. An array is treated as the file of it would be."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.reader = sample_reader(data)
        self.suffixes = self.reader.suffixes

    def chunks(self, source: Source) -> Iterator[Reading]:
        """One after another, they are the whole of a cloud."""
        if not (isinstance(source, str | Path) and isinstance(self.reader, CloudReader)):
            return iter([self.read(source)])
        return map(self.reader.reading, shapes_of(self.reader, Path(source)))

    def read(self, source: Source) -> Reading:
        if isinstance(source, Mapping):
            return Reading(dict(source))
        if isinstance(source, str | Path):
            return self.reader.load(Path(source))
        array, content = _as_array(source), io.BytesIO()
        if not isinstance(self.reader, ImageReader):
            np.save(content, array)
            return self.reader.parse("points.npy", content.getvalue())
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
            raise DataError(f"expected uint8 pixels (height, width[, 3]), found {array.dtype} of shape {array.shape}")
        Image.fromarray(array).save(content, "PNG", compress_level=0)
        return self.reader.parse("pixels.png", content.getvalue())

    def check(self, fields: Mapping[str, torch.Tensor]) -> None:
        """The built-in models check their own inputs."""


def fields_taken(model: nn.Module, inputs: Mapping[str, Any], by_name: bool) -> dict[str, dict[str, Any]]:
    """The shape and dtype of the fields of the run's samples that its model is given beside `x` or `pos`."""
    fields = dict(inputs.get("fields", {}))
    taken = {name: each for name, each in fields.items() if by_name or name in parameters_of(model)}
    return fields if not (taken or inputs["arguments"]) and len(fields) == 1 else taken


class OwnSource:
    """For a data set of the user's, whose files expt does not know: an array is a sample's input as that gave it.

    `further` are the other fields that the model takes, which a dict or an .npz file can give. With `by_windows`,
    coordinates keep their precision until a window makes them local.
    """

    reader = None

    def __init__(self, inputs: Mapping[str, Any], further: Mapping[str, Any], by_windows: bool) -> None:
        self._inputs, self._arguments, self._further = inputs, inputs["arguments"], further
        self._precise = {"pos": "float64"} if by_windows else {}
        self.suffixes = (".npy", ".npz") if further or by_windows else (".npy",)

    def chunks(self, source: Source) -> Iterator[Reading]:
        return iter([self.read(source)])

    def read(self, source: Source) -> Reading:
        if isinstance(source, Mapping):
            return Reading(dict(source))
        if isinstance(source, str | Path):
            if (suffix := Path(source).suffix.lower()) not in self.suffixes:
                raise DataError(
                    "the run's data set is your own, and expt does not know how it reads a file; name a function "
                    "that does with --reader MODULE.NAME, or save a sample's input as .npy"
                )
            content = read_file(Path(source))
            if suffix == ".npz":
                arrays, known = (
                    {name: load() for name, load in open_npz(content).items()},
                    {**self._arguments, **self._further},
                )
                floats = {name: each["dtype"] for name, each in known.items() if each["dtype"].startswith("float")}
                floats |= self._precise
                return Reading({name: each.astype(floats.get(name, each.dtype)) for name, each in arrays.items()})
            source = array_of(content)
        if not (self._arguments or self._further):
            raise DataError(
                "the run's samples came from a stream, or hold no array, so expt cannot make one; give a dict with the "
                "model's inputs, or a --reader that returns one"
            )
        name, first = next(iter((self._arguments or self._further).items()))
        array = _as_array(source)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise DataError("it holds a value that is not a finite number")
        if name == "pos" and (array.ndim != 2 or array.shape[1] < 3):
            raise DataError(f"expected numbers of shape (points, 3 or more), found {array.shape}")
        is_float = (dtype := self._precise.get(name, first["dtype"])) in ("float16", "float32", "float64")
        array = array.astype(dtype if is_float and array.dtype != np.uint8 else array.dtype.newbyteorder("="))
        return Reading({name: torch.from_numpy(array) if self._inputs["tensors"] else array})

    def check(self, fields: Mapping[str, torch.Tensor]) -> None:
        """After the transforms. Only the number of a cloud's points may differ from the training data's."""

        def describe(arguments: Mapping[str, Any]) -> str:
            def axes(shape: list[int]) -> str:
                return ", ".join(["points", *map(str, shape[1:])] if "pos" in arguments else map(str, shape))

            return " and ".join(f"{name} ({axes(a['shape'])}) of {a['dtype']}" for name, a in arguments.items())

        if missing := [name for name in self._further if name not in fields]:
            raise DataError(
                f"the model was trained with {' and '.join(missing)} too; give a dict or an .npz file with all"
            )
        found, expected = describe_arguments(fields), self._arguments
        if self._inputs.get("own_collate") or self._inputs.get("graphs"):  # then any size may vary
            found, expected = (
                {k: a | {"shape": ["n"] * len(a["shape"])} for k, a in x.items()} for x in (found, expected)
            )
        if expected and describe(found) != describe(expected):
            raise DataError(
                f"the model takes {describe(expected)}, but this is {describe(found) or 'neither pos nor x'}"
            )
