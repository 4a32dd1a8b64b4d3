"""A stored run's modules, imported beside today's of the same names.

They live below a package whose name is that of their version, as `_expt_stored_1f2e.mine`. So several versions can be
in one process, and what finds a class by its module's name, such as pickle, finds the right one. Their own imports
lead to each other, whenever they are run.
"""

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from expt.errors import ConfigError
from expt.runs.code import STORED_PREFIX, FrozenCode, FrozenFinder, hash_of, source_at


@dataclass(frozen=True)
class Source:
    """What is imported for a file, and where that can be read."""

    text: bytes
    shown_as: str


class StoredModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports one version of some files. A module keeps its own `__file__`, so that it still finds the data beside it.

    Args:
        files: By its absolute path, each file's source, or why it cannot be had.
        roots: Folders to import from, after those of `sys.path`.
    """

    def __init__(self, package: str, files: Mapping[str, Source | str], roots: Sequence[str]) -> None:
        self._package, self._files, self._roots = package, files, roots
        self._finder = FrozenFinder(FrozenCode(Path(), dict.fromkeys(files, "")))
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(import_module=self._import_module, __getattr__=lambda n: getattr(importlib, n))
        self._displaced: dict[str, ModuleType] | None = None  # today's modules, while these have their names
        self._found: set[str] = set()  # the plain names of those that may have been imported

    def __reduce__(self) -> tuple[Any, ...]:
        return _importer, (self._package, self._files, self._roots)

    def _spec_of(self, name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
        last, folders = name.rpartition(".")[2], [*sys.path, *self._roots] if folders is None else folders
        return self._finder.find_spec(last, folders) or PathFinder.find_spec(last, folders)

    def _has(self, name: str) -> bool:
        """Whether a module is one of these, or lies in a package that holds some."""
        if f"{self._package}.{(top := name.partition('.')[0])}" in sys.modules:
            return True
        if top not in self._finder.names or (spec := self._spec_of(top, None)) is None:
            return False
        if spec.origin is not None:
            return spec.origin in self._files
        return any(str(Path(each).absolute()) in self._finder.folders for each in spec.submodule_search_locations or ())

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == self._package:
            return ModuleSpec(name, None, is_package=True)
        plain = name.removeprefix(f"{self._package}.")
        if plain == name and (self._displaced is None or not self._has(name)):
            return None
        if (found := self._spec_of(plain, path if "." in plain else None)) is None:
            return None
        self._found.add(plain)
        if plain != name and found.origin and not found.origin.endswith(".py"):  # a compiled one, which is not stored
            return PathFinder.find_spec(name, path)
        spec = ModuleSpec(name, self, origin=found.origin)
        spec.has_location = found.origin is not None
        if found.submodule_search_locations is not None:
            spec.submodule_search_locations = list(found.submodule_search_locations)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if (plain := module.__name__.removeprefix(f"{self._package}.")) == module.__name__:
            sys.modules[plain] = importlib.import_module(f"{self._package}.{plain}")  # which the import then returns
            return
        if self._displaced is not None:
            sys.modules[plain] = module
        if (file := vars(module).get("__file__")) is None:  # a folder without __init__.py
            return
        source = self._files.get(file) or Source(source_at(Path(file)) or b"", file)
        try:
            if isinstance(source, str):
                raise ConfigError(source)
            vars(module)["__builtins__"] = self._builtins
            exec(compile(source.text, source.shown_as, "exec", dont_inherit=True), vars(module))
        except BaseException:
            if self._displaced is not None:
                sys.modules.pop(plain, None)
            raise

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """What an import statement calls in these modules."""
        if level or not self._has(name):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{name.partition('.')[0]}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        return importlib.import_module(f"{self._package}.{name}" if self._has(name) else name)

    def _plain_names(self) -> list[str]:
        tops = {top for top in self._finder.names & sys.modules.keys() if self._has(top)}
        if not any("__path__" in getattr(sys.modules[top], "__dict__", ()) for top in tops):
            return list(tops)
        below = tuple(f"{top}." for top in tops)  # this search costs more than a small model's prediction
        return [*tops, *(name for name in list(sys.modules) if name.startswith(below))]

    def _imported(self) -> dict[str, ModuleType]:
        modules = ((name, sys.modules.get(f"{self._package}.{name}")) for name in list(self._found))
        return {name: module for name, module in modules if module is not None}

    def take_names(self) -> None:
        """Have any import of the plain names give these modules."""
        self._displaced = {name: sys.modules.pop(name) for name in self._plain_names()}
        sys.modules.update(self._imported())
        sys.meta_path.remove(self)
        sys.meta_path.insert(0, self)

    def return_names(self) -> None:
        for name, module in self._imported().items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        sys.modules.update(self._displaced or {})
        self._displaced = None


_versions: dict[str, StoredModules] = {}


def stored_modules(
    files: Mapping[str, Source | str], roots: Sequence[str], variables: Mapping[str, str]
) -> StoredModules:
    """The importer of these files, which may read `variables`. A process has one for each version."""
    content = [(path, each.text if isinstance(each, Source) else each) for path, each in sorted(files.items())]
    return _importer(STORED_PREFIX + hash_of(repr([content, variables]).encode())[:8], files, roots)


def _importer(package: str, files: Mapping[str, Source | str], roots: Sequence[str]) -> StoredModules:
    if package not in _versions:
        _versions[package] = StoredModules(package, files, roots)
        sys.meta_path.insert(0, _versions[package])
    return _versions[package]


def versions_in_use() -> list[StoredModules]:
    """What a spawned process must unpickle before any object of a stored module."""
    return list(_versions.values())


_in_force: list[tuple[StoredModules | None, Collection[str]]] = [(None, ())]
_switching = threading.RLock()


def _hand_over(first: StoredModules | None, second: StoredModules | None) -> None:
    if first is not second:
        if first is not None:
            first.return_names()
        if second is not None:
            second.take_names()


@contextlib.contextmanager
def in_force(modules: StoredModules | None, targets: Collection[str] = ()) -> Iterator[None]:
    """Give the plain names to stored modules for a block, or with None to today's.

    That is for whoever else imports by name: expt for the run's `targets`, Hydra's `get_class`, or pickle.
    """
    if modules is None and _in_force[-1][0] is None:
        yield
        return
    with _switching:
        _hand_over(before := _in_force[-1][0], modules)
        _in_force.append((modules, targets))
        try:
            yield
        finally:
            _in_force.pop()
            _hand_over(modules, before)


def modules_for(target: str) -> contextlib.AbstractContextManager[None]:
    """The modules in which to find a target. One that the stored run did not have comes from today's."""
    modules, targets = _in_force[-1]
    return in_force(modules if target in targets else None, targets)
