"""What a checkpoint notes of the data: a summary that changes when the data does, and the model's inputs."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import Dataset

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt._base.transfers import bytes_of
from expt._base.trees import members
from expt.data.batches import named_fields
from expt.data.protocol import has_own_reader
from expt.data.samples import describe_sample, is_packing
from expt.data.splits import Splits, Transforms, is_stream, length_of, naming_sample, role_of
from expt.errors import ConfigError
from expt.upgrades import UNKNOWN

_ROWS = 4096  # of each array or list, evenly spaced, so that the cost does not grow with the data
_BYTES = 2**26  # of each array
_HUGE = 2**28  # bytes of an array that is read in a few places only, as spaced rows would touch each page of its file
_PLACES, _IN_PLACE = 256, 2**16  # and the bytes that are read in each
_OF_PLACES = b"in places: "  # begins such a digest
_PROBES = 4  # held-out samples
_TABLE_ROWS, _TABLE_CELLS, _TABLE_BYTES = 2**16, 2**18, 2**22  # of each table or list
_MEMBERS = 256  # of a container in which tables are looked for


def _spaced(items: Any, most: int) -> Any:
    return items[:: max(1, -(-len(items) // max(1, most)))]


def _places(array: Any) -> Iterator[Any]:
    for start in _spaced(range(len(array)), _PLACES):
        part = array[start:]
        while part.ndim > 1 and part[0].nbytes > _IN_PLACE:
            part = part[0]
        yield part[: max(1, _IN_PLACE * len(part) // part.nbytes)]


def _content(value: Any, depth: int = 0) -> Iterator[bytes]:
    """The arrays within `value`. Other attributes are passed over: they may be paths, clocks or counters."""
    is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if (is_tensor or is_array) and value.nbytes > _HUGE and math.prod(value.shape) > 1:
        yield _OF_PLACES
        for part in _places(value):
            yield from _content(part)
    elif is_tensor:
        rows = torch.atleast_1d(value.detach())
        rows = _spaced(rows, _BYTES * len(rows) // max(1, rows.nbytes)).cpu().flatten().clone()
        yield bytes_of(rows).numpy().tobytes()
    elif is_array:
        array = np.atleast_1d(value)
        yield _spaced(array, _BYTES * len(array) // max(1, array.nbytes)).tobytes()
    elif depth < 6 and isinstance(value, Mapping | list | tuple):
        for item in _spaced(list(value.values()) if isinstance(value, Mapping) else value, _ROWS):
            yield from _content(item, depth + 1)
    elif depth < 6 and (depth == 0 or isinstance(value, Dataset)):
        yield from _content(getattr(value, "__dict__", {}), depth + 1)


def _digest(parts: Iterable[bytes]) -> str:
    digest, mark = hashlib.sha256(), b""
    for part in parts:
        digest.update(part)
        if part == _OF_PLACES:
            mark = part
    return mark.decode() + digest.hexdigest()[:16]


def sample_digest(sample: Any) -> str:
    """A digest of a sample's arrays, numbers and text, which is the same in any process."""

    def parts(value: Any) -> Iterator[bytes]:
        if (fields := named_fields(value)) is not None or isinstance(value, list | tuple):
            for item in value if fields is None else fields.values():
                yield from parts(item)
        elif isinstance(value, str | bytes | int | float | np.generic):
            yield ascii(value).encode()
        elif hasattr(value, "__array_interface__"):  # a PIL image too
            yield from _content(np.asarray(value))
        else:
            yield from _content(value)

    return _digest(parts(sample))


def _plain(value: Any, depth: int = 4) -> Any:
    """The numbers and the text within `value`, and digests of its images."""
    if isinstance(value, str | bytes | int | float | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if depth and isinstance(value, Mapping | list | tuple):
        return [_plain(item, depth - 1) for _, item in members(value)]
    return sample_digest(value) if isinstance(value, Image) else None


def _without_folders(rows: Any) -> bytes:
    """Rows as text, with only the name of each file's path, since the data may move."""
    return re.sub(r"'[^']*/(?=[^'/]*\.\w{1,5}')", "'", ascii(rows)).encode()


def _values(value: Any, length: int | None, depth: int = 0) -> Iterator[bytes]:
    """What `_content` passes over: tables, and lists with a member for each of a data set's `length` samples."""
    library = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if "datasets" in library and hasattr(value, "num_rows") and not isinstance(value, Mapping):  # Hugging Face's
        rows = _spaced(range(len(value)), min(_TABLE_ROWS, _TABLE_BYTES * len(value.data) // max(1, value.data.nbytes)))
        yield _without_folders(value.with_format("arrow")[rows].to_pydict() if rows else {})
    elif "pandas" in library and hasattr(value, "iloc"):
        table = _spaced(value, _TABLE_CELLS * len(value) // max(1, value.size))
        yield _without_folders(_plain(table.to_numpy().tolist()))
    elif isinstance(value, list | tuple) and len(value) == length and not isinstance(next(iter(value), 0), Dataset):
        cells = len(ascii(_plain(value[:1]))) // 8 + 1
        yield _without_folders(_plain(_spaced(value, _TABLE_CELLS // cells)))
    elif depth < 6 and isinstance(value, Mapping | list | tuple):
        for _, item in members(value, _MEMBERS):
            yield from _values(item, length, depth + 1)
    elif depth < 6 and (depth == 0 or isinstance(value, Dataset)):
        yield from _values(getattr(value, "__dict__", {}), None if is_stream(value) else length_of(value), depth + 1)


def _probe(split: str, dataset: Any) -> tuple[str, str]:
    """The arrays of some held-out samples, and their text and images; nothing where two readings differ."""

    def read() -> tuple[str, str]:
        samples = []
        for index in _spaced(range(len(dataset)), _PROBES):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, minor=index))
            with naming_sample(split, index):
                samples.append((list(_content([sample := dataset[index]], 1)), _plain(sample)))
        # A single number may be a clock or a process id.
        lists = [plain for _, plain in samples if type(plain) is list]
        others = [[each for each in plain if not isinstance(each, int | float)] for plain in lists]
        return _digest(part for parts, _ in samples for part in parts), _digest([_without_folders(others)])

    first, second = read(), read()
    return first[0] if first[0] == second[0] else "", first[1] if first[1] == second[1] else ""


def fingerprint(data: Splits) -> dict[str, Any]:
    """Summarise the data that is in memory, without reading a training sample. Files count in the run's manifest."""
    summary: dict[str, Any] = {"classes": data.class_names}
    for split, dataset in data.datasets.items():
        summary[f"{split} size"] = length_of(dataset)
        if data.fingerprint is None:
            summary[f"{split} content"] = _digest(_content(dataset))
            summary[f"{split} values"] = _digest(_values(dataset, None))
    if data.fingerprint is not None:
        return summary | {"content": data.fingerprint}
    for split in data.named("val"):
        if not is_stream(data.datasets[split]):
            summary[f"{split} samples"], summary[f"{split} samples' values"] = _probe(split, data.datasets[split])
    return summary


def _differ(old: Any, new: Any) -> bool:
    """Whether two entries differ. A digest of a few places cannot be set against one of spaced rows."""
    are_of_places = {each.startswith(_OF_PLACES.decode()) for each in (old, new) if isinstance(each, str)}
    return old not in (new, UNKNOWN) and len(are_of_places) < 2


def data_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """Where two fingerprints differ, as text."""
    return {
        key: f"{key} {old.get(key)} -> {new.get(key)}" if key.endswith("size") else key
        for key in old | new
        if _differ(old.get(key), new.get(key))
    }


def comparable(summary: dict[str, Any], is_drawn: bool | None) -> dict[str, Any]:
    """Digest a fingerprint for the run's record.

    Data that the seed draws is another for each seed, but its `outline` stays the same.
    """
    total = sum(value or 0 for key, value in summary.items() if key.endswith("size"))
    outline = summary["classes"], total, None
    digests = {"whole": _digest([ascii(summary).encode()]), "outline": _digest([ascii(outline).encode()])}
    return digests | {"is_drawn": is_drawn}


def describe_inputs(data: Splits, transforms: Transforms) -> dict[str, Any]:
    """What the model is called with, from one sample as evaluation sees it. A stream gives no `arguments`."""
    inputs: dict[str, Any] = {"arguments": {}, "packed": is_packing(data.collate)}
    if has_own_reader(data):
        inputs["has_reader"] = True  # so that prediction imports a user's data set only if it has a reader to give
    seed_globals(derive_seed(0, Draw.EVAL_SAMPLE))
    for split in (*data.named("val"), *data.named("test"), "train"):
        if not is_stream(data.datasets[split]):
            with naming_sample(split, 0):
                raw = data.datasets[split][0]
                transformed = transforms.apply("val" if role_of(split) == "val" else "test", raw)
                inputs |= describe_sample(raw, transformed, data.collate)
            break
    with contextlib.suppress(ConfigError):  # then the model did not get it from the data either
        inputs["in_channels"] = data.find_in_channels(transforms)
    return inputs
