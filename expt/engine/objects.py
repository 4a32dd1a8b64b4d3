"""Digests of objects in memory, by their code and structure: a notebook's classes, and what a script gives an Engine.

Code counts by its bytecode, since its file may have changed after the import, or never have existed.
"""

import contextlib
import dis
import enum
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from expt._base.constructors import is_expts, public_name
from expt._base.seeding import own_random_state
from expt._base.trees import members
from expt.data.fingerprint import fingerprint, sample_digest
from expt.data.splits import Splits
from expt.dist.collectives import local_shard
from expt.engine.experiment import Components
from expt.runs.code import hash_of
from expt.runs.sources import is_installed, is_watched

_NOT_OF_THE_CODE = "__firstlineno__", "__slotnames__", "__annotations__"  # Python adds the last two on first use
_PLAIN = int | float | str | bytes | None
_OF_THE_MOMENT = re.compile(r"(.*_)?(time|clock|pid|t0|started|training)|_constructor")
_OF_ANY_MODULE = set(vars(nn.Module()))
_MOST_MEMBERS = 4096  # of a container
_MOST_OF_DATA = 16  # whose content is the fingerprint's matter


def _is_users(module: Any) -> bool:
    if not isinstance(module, str):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or (is_watched(module) and not is_installed(file))


@functools.cache
def _defaults_of(constructor: Any) -> dict[str, Any] | None:
    """The arguments of a constructor with their defaults, or None if it takes any."""
    try:
        parameters = inspect.signature(constructor).parameters.values()
    except ValueError:  # compiled code
        return {}
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return None
    return {each.name: each.default if isinstance(each.default, _PLAIN) else each.empty for each in parameters}


def _attributes(value: Any) -> dict[str, Any]:
    """What makes an object what it is. Of a library's, that is its arguments, as the rest varies by release."""
    own = {name: item for name, item in getattr(value, "__dict__", {}).items() if not _OF_THE_MOMENT.fullmatch(name)}
    if isinstance(value, nn.Module):
        own = {name: item for name, item in own.items() if name not in _OF_ANY_MODULE}
    if _is_users(type(value).__module__):
        return own
    if (defaults := _defaults_of(type(value).__init__)) is None:
        return {name: item for name, item in own.items() if not name.startswith("_") and isinstance(item, _PLAIN)}
    given = {name: item for name, item in own.items() if name in defaults}
    return {name: item for name, item in given.items() if not (isinstance(item, _PLAIN) and item == defaults[name])}


class _Walk:
    """Yields the parts of a digest. The weights of the modules that it meets are left to `modules`."""

    def __init__(self, with_values: bool = True, with_arrays: bool = True) -> None:
        self._with_values, self._with_arrays = with_values, with_arrays
        self._seen: dict[int, Any] = {}
        self.modules: list[nn.Module] = []

    def digest(self, value: Any) -> str:
        return hash_of(repr(list(self._parts(value))).encode(errors="backslashreplace"))

    def _of_all(self, values: Iterable[Any]) -> Iterator[Any]:
        return (part for each in values for part in self._parts(each))

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, _PLAIN | enum.Enum | torch.dtype | range):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield sorted(repr(list(self._parts(each))) for each in value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, tuple):
            yield list(self._of_all(value[:_MOST_MEMBERS]))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._of_object(value)

    def _of_value(self, value: Any) -> Iterator[Any]:
        """The parts of a variable or an attribute. A path may change, as its files count in the run's manifest."""
        is_code = isinstance(value, type | ModuleType) or inspect.isroutine(value)
        is_path = isinstance(value, str) and "/" in value and os.path.lexists(value)
        if (self._with_values or is_code) and not is_path:
            yield from self._parts(value)

    def _of_object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | dict):
            items = members(value, _MOST_MEMBERS if self._with_arrays else _MOST_OF_DATA)
            yield [part for item in items for part in self._of_value(item if isinstance(value, dict) else item[1])]
        elif isinstance(value, staticmethod | classmethod | property):
            yield from self._parts(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, functools.partial):
            yield from self._of_all([value.func, value.args, value.keywords])
        elif inspect.ismethod(value):
            yield from self._of_all([value.__func__, value.__self__])
        elif isinstance(value, type) or inspect.isroutine(value):
            yield from self._of_definition(value)
        elif isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
            yield self._with_arrays and not getattr(value, "requires_grad", False) and sample_digest(value)
        else:
            yield from self._of_instance(value)

    def _of_definition(self, value: Any) -> Iterator[Any]:
        if not _is_users(module := getattr(value, "__module__", None)):
            name = getattr(value, "__name__", None)
            yield (public_name(value) or name) if is_expts(value) else (module, name)
        elif isinstance(value, type):
            yield from self._of_all(value.__bases__)
            for name, member in vars(value).items():
                if name not in _NOT_OF_THE_CODE:
                    yield from self._of_value(None if name == "__doc__" else member)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            yield from self._of_code(function.__code__, function.__globals__, function.__doc__)
            yield from self._of_all([function.__defaults__, function.__kwdefaults__])
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable is not set yet
                    if name != "__class__":
                        yield from self._of_variable(cell.cell_contents, function.__code__)

    def _of_code(self, code: CodeType, names: Mapping[str, Any], docstring: str | None = None) -> Iterator[Any]:
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._of_code(constant, names)
            else:
                yield from self._parts(None if constant is docstring else constant)
        for each in dis.get_instructions(code):
            if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield from self._of_variable(names.get(each.argval), code)

    def _of_variable(self, value: Any, code: CodeType) -> Iterator[Any]:
        """The parts of what `code` uses from outside. Of a module or a set of options, that is only what it names."""
        is_options = type(value).__name__.endswith("Namespace")
        if not is_options:
            yield from self._of_value(value)
        if is_options or (isinstance(value, ModuleType) and _is_users(value.__name__)):
            yield from (
                part for name in code.co_names if name in vars(value) for part in self._of_value(vars(value)[name])
            )

    def _of_instance(self, value: Any) -> Iterator[Any]:
        if isinstance(value, os.PathLike):
            return
        yield from self._parts(type(value))
        if isinstance(getattr(value, "__dict__", {}).get("__wrapped__"), FunctionType):  # as by functools.cache
            yield from self._parts(value.__wrapped__)
            return
        for name, item in _attributes(value).items():
            yield name, list(self._of_value(item))
        if isinstance(value, nn.Module):
            self.modules.append(value)
            yield [
                (name, nn.parameter.is_lazy(each) or tuple(each.shape), each.requires_grad)
                for name, each in _own(value)
            ]
            hooks = [
                each
                for name, held in vars(value).items()
                if "forward" in name and "hooks" in name
                for each in held.values()
            ]
            yield from self._of_all([*value.named_children(), *hooks])


def _own(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _weights_digest(tensors: Iterable[torch.Tensor]) -> str:
    """A digest of evenly spaced values of each tensor, so that a large model costs no more than a small one."""
    dense = (each for each in tensors if not (nn.parameter.is_lazy(each) or each.is_meta or each.is_sparse))
    values = (local_shard(each).detach().flatten() for each in dense)
    return sample_digest([each[:: len(each) // _MOST_MEMBERS + 1] for each in values])


def definition_hash(target: Any) -> str:
    """Hash a class or a function as it is in memory, with what it uses of the user's code and variables."""
    walk = _Walk()
    digest = walk.digest(target)
    return (
        digest + _weights_digest(t for module in walk.modules for _, t in _own(module))[:8] if walk.modules else digest
    )


def layers_of(model: nn.Module) -> dict[str, Any]:
    """What tells a model from another that takes the same weights. Training it changes none of this."""

    @functools.cache
    def code_of(kind: type) -> str:
        own = next((each for each in kind.__mro__ if _is_users(each.__module__)), None)
        return "" if own is None else _Walk(with_values=False).digest(own)

    def described(module: nn.Module) -> list[str]:
        """Its kind, unless its weights tell that, and what varies from one version of Python or torch to another."""
        if code_of(type(module)) or _own(module) or list(module.children()):
            return ["", code_of(type(module))]
        is_dropout = "Dropout" in type(module).__name__  # which evaluation switches off
        return ["Identity", ""] if is_dropout else [type(module).__name__, module.extra_repr()]

    layers = {name: described(module) for name, module in model.named_modules()}
    return {"versions": f"{sys.version_info[:2]} {torch.__version__}", "layers": layers}


def differing_layer(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The name of the first layer in which two results of `layers_of` differ. That of the whole model is empty."""
    parts = 2 if then["versions"] == now["versions"] else 1
    old, new = ({name: each[:parts] for name, each in layers["layers"].items()} for layers in (then, now))
    return next((name for name in old | new if old.get(name) != new.get(name)), None)


def _classes_of(datasets: Iterable[Any]) -> Iterator[type]:
    """The classes of data sets and of those within them. Unlike their attributes, these are the same for every seed."""
    for each in datasets:
        yield type(each)
        if isinstance(each, Subset | ConcatDataset):
            yield from _classes_of([each.dataset] if isinstance(each, Subset) else each.datasets)


def _digests_of(model: nn.Module, data: Splits, components: Components) -> dict[str, str]:
    """The digests of an Engine's objects, by the names under which a change is reported.

    Two runs are compared on the names that both have. Weights that train may have been drawn without a seed, so their
    name holds the state of torch's generator: they count only after the same draws.
    """
    of_model, of_task = _Walk(), _Walk()
    optimizers = [components.optim, *components.extra_optim.values()]
    digests = {
        "the model": of_model.digest(model),
        "the task": of_task.digest(components.task),
        "the transforms": _Walk().digest(components.transforms.pipelines),
        "the optimizer": _Walk().digest(optimizers),
        "the schedule": _Walk().digest(components.sched),
        "the callbacks": _Walk(with_values=False).digest(tuple(map(type, components.callbacks.values()))),
        "the class of a data set": _Walk(with_values=False).digest(
            tuple(dict.fromkeys(_classes_of(data.datasets.values())))
        ),
        "the data's code": _Walk(with_arrays=False).digest([*data.datasets.values(), data.collate]),
    }
    draws = sample_digest(torch.get_rng_state())[:8]
    with own_random_state():
        digests["the data"] = hash_of(ascii(fingerprint(data)).encode())
    modules = dict.fromkeys([*of_model.modules, *of_task.modules])
    teachers = {module for module in of_task.modules if not module.training} - set(of_model.modules)
    fixed = teachers | {module for module in modules if type(module).__module__ == nn.MSELoss.__module__}
    weights = [(each, module in fixed or _is_frozen(each)) for module in modules for _, each in _own(module)]
    digests["the frozen weights"] = _weights_digest(each for each, is_fixed in weights if is_fixed)
    digests[f"the first weights (after the draws {draws})"] = _weights_digest(each for each, _ in weights)
    if torch.initial_seed() < 2**32:  # torch draws a longer one for itself
        digests["the seed of torch"] = str(torch.initial_seed())
    return digests


_before_training: dict[tuple[Path, str, str], str] = {}  # by folder, name and the digest that `fit` has left


@contextlib.contextmanager
def known_objects(model: nn.Module, data: Splits, components: Components, folder: Path) -> Iterator[dict[str, str]]:
    """The digests of an Engine's objects. Those that the block trains or loads pass for the same in a later `fit`."""

    def by_kind(digests: dict[str, str]) -> dict[str, str]:
        return {name.partition(" (")[0]: digest for name, digest in digests.items()}

    digests = {
        name: _before_training.get((folder, name.partition(" (")[0], digest), digest)
        for name, digest in _digests_of(model, data, components).items()
    }
    try:
        yield digests
    finally:
        with contextlib.suppress(Exception):  # what has ended the run may have broken them, and matters more
            before, after = by_kind(digests), by_kind(_digests_of(model, data, components))
            _before_training.update(
                {(folder, kind, after[kind]): before[kind] for kind in before.keys() & after.keys()}
            )
