"""The classes that a file's head was trained for, and the way of its rows to the model's classes, by name."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from expt.ckpt.files import MODEL_CONFIG, MODEL_FILES
from expt.ckpt.pretrained.layouts import key_in, layer_of, output_axis
from expt.errors import DataError

_LISTS = ("class_names", "classes", "id2label", "label_names", "idx_to_class", "CLASSES", "class_to_idx", "label2id")
_HOLDERS = ("config", "meta", "hyper_parameters")


def _in_order(listed: Any) -> list[str]:
    """The names of a list, or of a mapping from the classes' numbers or to them."""
    if isinstance(listed, Mapping):
        for numbered in ({str(k): v for k, v in listed.items()}, {str(v): k for k, v in listed.items()}):
            if numbered.keys() == set(map(str, range(len(listed)))):
                return _in_order([numbered[str(number)] for number in range(len(listed))])
    is_list = isinstance(listed, list | tuple) and all(isinstance(name, str | int) for name in listed)
    return list(map(str, listed)) if is_list else []


def _listed_in(content: Any) -> list[str]:
    holders = [content, *(content.get(name) for name in _HOLDERS)] if isinstance(content, Mapping) else []
    lists = (_in_order(holder.get(name)) for holder in holders if isinstance(holder, Mapping) for name in _LISTS)
    return next(filter(None, lists), [])


def stored_classes(content: Any, file: Path | None) -> list[str]:
    """The names of a file's classes, from the file or from the config in its model's folder. Empty if unknown."""
    names = _listed_in(content)
    if names or file is None or file.name not in MODEL_FILES or not (config := file.with_name(MODEL_CONFIG)).is_file():
        return names
    try:
        return _listed_in(json.loads(config.read_bytes()))
    except (OSError, ValueError) as error:
        raise DataError(
            f"{config}, which may name the classes, cannot be read ({error}). Mend or remove it."
        ) from error


def configured_classes(model: nn.Module) -> list[str]:
    """The names that a transformers model has for its classes. Empty for any other."""
    return _in_order(getattr(getattr(model, "config", None), "id2label", None))


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name in (str(number), f"LABEL_{number}") for number, name in enumerate(names))


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def rows_by_name(stored: Sequence[str], own: Sequence[str]) -> list[int | None] | None:
    """The file's row for each of the model's classes, with None for a new one. None where names change nothing."""
    if list(stored) == list(own) or not (stored and own):
        return None
    if (_are_numbers(stored) or _are_numbers(own)) and set(stored) != set(own):  # as folders sort 0, 1, 10, 2
        return None
    rows: list[int | None] = [None] * len(own)
    for spell in (_plain, str):  # the exact name has the last word
        counts = Counter(map(spell, stored))
        places = {spell(name): row for row, name in enumerate(stored) if counts[spell(name)] == 1}
        rows = [places.get(spell(name), row) for name, row in zip(own, rows, strict=True)]
    if len(stored) == len(own):  # a name that occurs twice keeps its place, if it has kept it
        is_kept = [_plain(theirs) == _plain(ours) for theirs, ours in zip(stored, own, strict=True)]
        rows = [at if row is None and is_kept[at] else row for at, row in enumerate(rows)]
    return None if rows == list(range(len(stored))) else rows


@dataclass(frozen=True)
class ClassRows:
    """Where a tensor of the head has its classes, and the file's row for each."""

    axis: int
    rows: Sequence[int | None]

    @property
    def known(self) -> int:
        return sum(row is not None for row in self.rows)

    def fit(self, value: Any, stored: Tensor) -> bool:
        """Whether a value has its rows where the file's tensor does, as the optimizer's state of that may."""
        is_alike = isinstance(value, Tensor) and value.ndim == stored.ndim
        return is_alike and value.shape[self.axis] == stored.shape[self.axis]

    def taken(self, stored: Tensor, fresh: Tensor | None = None) -> Tensor:
        """The rows in the model's order. Those of new classes are from `fresh`."""
        moved = stored.index_select(self.axis, torch.tensor([row or 0 for row in self.rows], device=stored.device))
        if fresh is None:
            return moved
        is_new = torch.tensor([row is None for row in self.rows], device=fresh.device)
        return torch.where(is_new.view(-1, *[1] * (moved.ndim - self.axis - 1)), fresh.detach(), moved.to(fresh))


def _scoring_layers(model: nn.Module, classes: int) -> tuple[list[str], bool]:
    """The layers with an output for each class, and whether any layer takes as many inputs, as after a hidden one."""
    scoring, may_be_hidden = [], False
    for name, layer in model.named_modules():
        weight, axis = dict(layer.named_parameters(recurse=False)).get("weight"), output_axis(layer)
        if weight is not None and weight.ndim >= 2 and not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            if weight.shape[axis] == classes:
                scoring.append(name)
            inputs = weight.shape[getattr(layer, "input_axis", None) or 1 - axis]
            may_be_hidden = may_be_hidden or (inputs == classes and bool(scoring) and scoring != [name])
    return scoring, may_be_hidden


def class_tensors(
    model: nn.Module, values: Mapping[str, Any], heads: Sequence[str], counts: tuple[int, int], search: bool
) -> dict[str, int]:
    """The keys of the `values` that have a row for each class, each with its axis.

    `counts` are the file's classes and the model's. With `search`, layers other than `heads` count where they can only
    be heads too, such as an auxiliary one.
    """
    state, layers = model.state_dict(keep_vars=True), dict(model.named_modules(remove_duplicate=False))
    scoring, may_be_hidden = _scoring_layers(model, counts[1])
    also = scoring if search and (counts[0] != counts[1] or not may_be_hidden) else []
    axes = {}
    for key in (key for key in values if key in heads or layer_of(key) in also):
        stored, wanted, layer = values[key], state[key], layer_of(key)
        axis = output_axis(layers[layer]) if key == key_in(layer, "weight") else 0
        if isinstance(stored, Tensor) and isinstance(wanted, Tensor) and stored.ndim == wanted.ndim > axis:
            theirs, ours = (each.movedim(axis, 0).shape for each in (stored, wanted))
            if (theirs[0], ours[0]) == counts and theirs[1:] == ours[1:]:
                axes[key] = axis
    tied = {id(state[key]): axis for key, axis in axes.items()}
    return {key: tied[id(state[key])] for key in values if id(state[key]) in tied}
