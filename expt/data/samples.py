"""The fields of dict samples and batches, and how they become a model's arguments.

- `pos`: coordinates.
- `normal`, `colour`, `x`: features, which a model gets side by side in this order. Without `pos`, `x` is the input.
- `y`: the label of the sample, or of each point.
- `offsets`: in a batch of concatenated clouds, where each one ends.
- `inverse`, `original_y`: for each point of the file, the row of `pos` that stands for it, and its label.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from expt.errors import DataError

FEATURES = ("normal", "colour", "x")
OF_ORIGINAL_POINTS = ("inverse", "original_y")


def point_fields(sample: Mapping[str, Any]) -> list[str]:
    """The fields that have a row for each row of `pos`."""
    rows = (len(sample["pos"]),)
    return [
        name
        for name, field in sample.items()
        if name not in OF_ORIGINAL_POINTS and tuple(getattr(field, "shape", ())[:1]) == rows
    ]


def model_arguments(batch: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """For `model(x)`, `model(pos)` or `model(pos, features)`, with `offsets=` if the clouds are concatenated."""
    if "pos" not in batch:
        return [batch["x"]] if "x" in batch else [], {}
    features = [batch[name] for name in FEATURES if name in batch]
    joined = [torch.cat(features, dim=-1)] if len(features) > 1 else features
    return [batch["pos"], *joined], {"offsets": batch["offsets"]} if "offsets" in batch else {}


def fields_of(sample: Any) -> Mapping[str, Any]:
    return sample if isinstance(sample, Mapping) else {"x": sample[0]} if isinstance(sample, tuple | list) else {}


def as_tensors(sample: Any) -> dict[str, torch.Tensor]:
    """The arrays of a dict sample, or the `x` of a pair."""
    return {
        name: value if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        for name, value in fields_of(sample).items()
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    }


def describe_arguments(fields: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    """The shape and dtype of the model's arguments for one sample, by name."""
    try:
        arguments, _ = model_arguments(fields)
    except RuntimeError:  # features that do not lie side by side: the task calls the model in a way of its own
        return {}
    return {
        name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in zip(("pos", "x") if "pos" in fields else ("x",), arguments, strict=False)
    }


def _ends(parts: Sequence[Any]) -> torch.Tensor:
    return torch.tensor(list(itertools.accumulate(map(len, parts))))


def _stacked_or_listed(values: list[Any]) -> Any:
    try:
        return default_collate(values)
    except (RuntimeError, TypeError):  # of varying shapes, or not numbers
        return values


def pack_clouds(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenate the fields that have a row for each point, and stack the others, or else list them.

    `offsets` says where each cloud ends. `inverse` is renumbered through the batch, and ends at `original_offsets`.
    """
    if not all(isinstance(s, Mapping) and "pos" in s and s.keys() == samples[0].keys() for s in samples):
        raise DataError("Clouds can be concatenated only if each is a dict with 'pos', and all have the same fields.")
    joined = set.intersection(*(set(point_fields(sample)) for sample in samples)) | set(OF_ORIGINAL_POINTS)
    batch = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        batch[name] = torch.cat(list(map(torch.as_tensor, values))) if name in joined else _stacked_or_listed(values)
    batch["offsets"] = _ends([sample["pos"] for sample in samples])
    if "inverse" in batch:
        starts = [0, *batch["offsets"][:-1].tolist()]
        parts = [torch.as_tensor(sample["inverse"]) + start for sample, start in zip(samples, starts, strict=True)]
        batch["inverse"], batch["original_offsets"] = torch.cat(parts), _ends(parts)
    return batch
