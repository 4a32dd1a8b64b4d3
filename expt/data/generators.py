"""Finds random generators of a data set's or a transform's own, which the loader's seeding does not reach."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from expt._base.seeding import Draw, derive_seed, own_random_state, seed_globals
from expt._base.trees import members
from expt.data.fingerprint import sample_digest
from expt.data.splits import Splits, Transforms, is_stream, naming_sample, role_of

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_SEEDED = [torch.default_generator, *(getattr(draw, "__self__", None) for draw in (random.random, np.random.random))]
_MOST_MEMBERS = 64  # that are looked at in a container, which may hold the whole data
_SAMPLES = 4


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, with the generators of its classes and the variables that a function closes over."""
    found = {k: v for kind in type(value).__mro__[::-1] for k, v in vars(kind).items() if issubclass(type(v), _KINDS)}
    if isinstance(value, FunctionType):
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[key] = cell.cell_contents
    return {**found, **vars(value)}


def _search(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, type | ModuleType | torch.Tensor | random.SystemRandom):
        return
    seen.add(id(value))
    if isinstance(value, _KINDS):
        yield name, value
    elif depth and isinstance(value, Mapping | list | tuple):
        is_lazy = isinstance(value, Mapping) and not isinstance(value, dict)  # it may read a file for each member
        for key, member in members(value, 0 if is_lazy else _MOST_MEMBERS):
            yield from _search(member, f"{name}[{key!r}]", depth - 1, seen)
    elif depth and isinstance(value, functools.partial):
        for member in (value.func, *value.args, *value.keywords.values()):
            yield from _search(member, name, depth - 1, seen)
    elif depth and isinstance(value, MethodType | BuiltinMethodType):
        yield from _search(value.__self__, name, depth - 1, seen)
    elif depth and hasattr(value, "__dict__"):
        for key, member in _attributes(value).items():
            yield from _search(member, f"{name}.{key}", depth - 1, seen)
        module = str(getattr(value, "__module__", None))
        for key, member in getattr(sys.modules.get(module), "__dict__", {}).items():
            yield from _search(member, f"{module}.{key}", 0, seen)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def unseeded_generators(data: Splits, transforms: Transforms) -> list[str]:
    """Name the generators whose draws depend on what was read before. Samples are read only if there is a suspect."""
    found: dict[str, None] = {}
    for split, dataset in data.datasets.items():
        if is_stream(dataset):  # it is read in order, by one process
            continue
        owners = {type(dataset).__name__: dataset}
        owners |= {f"data.transforms.{role_of(split)}.{k}": v for k, v in transforms.pipelines[role_of(split)].items()}
        seen = set(map(id, _SEEDED))
        if suspects := dict(each for name, owner in owners.items() for each in _search(owner, name, 5, seen)):
            found |= dict.fromkeys(_carrying_state(suspects, split, dataset, transforms))
    return list(found)


def _carrying_state(suspects: dict[str, Any], split: str, dataset: Any, transforms: Transforms) -> list[str]:
    """The suspects that end in another state when the same samples are read again, so are not seeded for each."""

    def read() -> dict[str, str]:
        for index in range(min(_SAMPLES, len(dataset))):
            seed_globals(derive_seed(0, Draw.TRAIN_SAMPLE, minor=index))
            with naming_sample(split, index):
                transforms.apply(role_of(split), dataset[index])
        return {name: sample_digest(_state(generator)) for name, generator in suspects.items()}

    before = {name: _state(generator) for name, generator in suspects.items()}
    with own_random_state():
        once, twice = read(), read()
    for name, generator in suspects.items():
        _restore(generator, before[name])
    return [name for name in suspects if once[name] != twice[name]]
