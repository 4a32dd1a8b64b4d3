"""What a checkpoint notes of the data: a summary that changes when the data does, and the model's inputs."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.data.batches import is_graph, named_fields, stack_samples
from expt.data.samples import (
    as_tensors,
    describe_arguments,
    describe_tensors,
    fields_of,
    further_fields,
    is_pair,
    pack_clouds,
)
from expt.data.splits import Splits, Transforms, is_stream, length_of, naming_sample, role_of
from expt.data.tree import FileTree
from expt.errors import ConfigError

_ROWS = 4096  # of each array or list, evenly spaced, so that the cost does not grow with the data
_BYTES = 2**26  # of each array
_PROBES = 4  # held-out samples


def _spaced(items: Any, most: int) -> Any:
    return items[:: max(1, -(-len(items) // max(1, most)))]


def _content(value: Any, depth: int = 0) -> Iterator[bytes]:
    """The arrays within `value`. Other attributes are passed over: they may be paths, clocks or counters."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        rows = torch.atleast_1d(value.detach())
        rows = _spaced(rows, _BYTES * len(rows) // max(1, rows.nbytes)).cpu().flatten().clone()
        yield rows.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        array = np.atleast_1d(value)
        yield _spaced(array, _BYTES * len(array) // max(1, array.nbytes)).tobytes()
    elif depth < 6 and isinstance(value, Mapping | list | tuple):
        for item in _spaced(list(value.values()) if isinstance(value, Mapping) else value, _ROWS):
            yield from _content(item, depth + 1)
    elif depth < 6 and (depth == 0 or isinstance(value, Dataset)):
        yield from _content(getattr(value, "__dict__", {}), depth + 1)


def _digest(parts: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def sample_digest(sample: Any) -> str:
    """Equal in two processes for equal arrays, numbers and text."""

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


def _probe(split: str, dataset: Any) -> str:
    """Some held-out samples, for data sets that read files on demand; nothing if two readings differ."""

    def read() -> Iterator[bytes]:
        for index in _spaced(range(len(dataset)), _PROBES):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, minor=index))
            with naming_sample(split, index):
                yield from _content([dataset[index]], 1)

    first = _digest(read())
    return first if first == _digest(read()) else ""


def _files(path: Path) -> Iterator[bytes]:
    if not path.is_dir():
        yield str(path.stat().st_size).encode()
        return
    for name, (size, *_) in FileTree(path).stamps().items():
        yield f"{name} {size}".encode(errors="backslashreplace")


def fingerprint(data: Splits, path: Any = None) -> dict[str, Any]:
    """`path` is the config's data.path, if it has one. No training sample is read."""
    summary: dict[str, Any] = {"classes": data.class_names}
    for split, dataset in data.datasets.items():
        summary[f"{split} size"] = length_of(dataset)
        if data.fingerprint is None:
            summary[f"{split} content"] = _digest(_content(dataset))
    if data.fingerprint is not None:
        return summary | {"content": data.fingerprint}
    for split in data.named("val"):
        if not is_stream(data.datasets[split]):
            summary[f"{split} samples"] = _probe(split, data.datasets[split])
    if isinstance(path, str) and Path(path).exists():
        summary["files in data.path"] = _digest(_files(Path(path)))
    return summary


def describe_inputs(data: Splits, transforms: Transforms) -> dict[str, Any]:
    """What the model is called with, from one sample as evaluation sees it. A stream gives no `arguments`."""
    inputs: dict[str, Any] = {"arguments": {}, "packed": getattr(data.collate, "__name__", "") == "pack_clouds"}
    seed_globals(derive_seed(0, Draw.EVAL_SAMPLE))
    for split in (*data.named("val"), *data.named("test"), "train"):
        if not is_stream(data.datasets[split]):
            with naming_sample(split, 0):
                raw = data.datasets[split][0]
                fields = as_tensors(sample := transforms.apply("val" if role_of(split) == "val" else "test", raw))
            inputs["arguments"], inputs["pairs"] = describe_arguments(fields), is_pair(raw) or named_fields(raw) is None
            inputs["tensors"] = any(isinstance(value, torch.Tensor) for value in fields_of(raw).values())
            notes = {
                "fields": describe_tensors(further_fields(fields)),
                "graphs": is_graph(sample) or is_graph(fields_of(sample).get("x")),
                "x_is_mapping": inputs["pairs"] and isinstance(fields_of(raw).get("x"), Mapping),
                "own_collate": data.collate not in (stack_samples, pack_clouds),
            }
            inputs |= {name: note for name, note in notes.items() if note}
            break
    with contextlib.suppress(ConfigError):  # then the model did not get it from the data either
        inputs["in_channels"] = data.find_in_channels(transforms)
    return inputs
