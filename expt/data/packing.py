"""Batches of clouds of varying size."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from expt.data.samples import OF_ORIGINAL_POINTS, point_fields
from expt.errors import DataError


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
