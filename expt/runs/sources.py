"""The code that a run depends on: hashes of the user's files, and the versions of installed libraries.

Before a run, import statements lead from its targets to its files. While it runs, `sys.modules` shows the rest: what
`get_class` or `import_module` found, and what lies deep in a large library that is installed as editable. A class or
a function that has no file, as in a notebook, is hashed as it is in memory.
"""

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from expt.runs.code import find_below, hash_of, keep_copies, source_at
from expt.runs.identity import RunSpec
from expt.runs.records import RunRecord

_FRAMEWORK = ("expt", "torch", "hydra_plugins")  # versions are recorded instead
_hashed_sources: dict[tuple[Path, str], bytes] = {}
_PARSED_BYTES = 2**19  # about half a second's worth
_NOT_OF_THE_CODE = "__firstlineno__", "__slotnames__", "__annotations__"  # Python adds the last two on first use


def is_watched(module: str) -> bool:
    top = module.partition(".")[0]
    return not (top in _FRAMEWORK or top in sys.stdlib_module_names or top in ("__main__", "__mp_main__"))


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    """The source files of a module and of the packages above it, found without importing any."""
    name, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(name) if is_watched(module) else None
    except ValueError:  # a module that was made at run time
        return
    for part in [*rest, None]:
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield name, Path(spec.origin)
        if part is None or not spec.submodule_search_locations:
            return
        name = f"{name}.{part}"
        spec = find_below(name, list(spec.submodule_search_locations))


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # in a file that is imported later or never, which will say so itself
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            if base := ".".join(filter(None, [above, node.module])):
                yield from (f"{base}.{alias.name}" for alias in node.names)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(f"{Path(folder)}{os.sep}" for folder in folders)


def is_installed(path: Path | str) -> bool:
    """Whether a file is of an installed package, also in a folder that a cluster's modules add to the path."""
    return str(path).startswith(_installed_folders()) or f"{os.sep}site-packages{os.sep}" in str(path)


def _name_of(module: str, path: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _hash(path: Path, source: bytes) -> str:
    if not is_installed(path):
        _hashed_sources[path, hash_of(source)] = source
    return hash_of(source)


def keep_sources(hashes: Iterable[str], store: Path) -> None:
    """Keep copies of the user's own files, as they were when this process hashed them."""
    wanted = set(hashes)
    keep_copies(store, {path: source for (path, digest), source in _hashed_sources.items() if digest in wanted})


def source_hashes(modules: Iterable[str]) -> dict[str, str]:
    """Hash `modules` and what they import. A file is named by its path below its import root, so a project can move."""
    hashes: dict[str, str] = {}
    waiting, parsed = deque(found for module in sorted(modules) for found in _files_of(module)), 0
    while waiting:
        module, path = waiting.popleft()
        if (name := _name_of(module, path)) in hashes or (source := source_at(path)) is None:
            continue
        hashes[name] = _hash(path, source)
        if not is_installed(path) and (parsed := parsed + len(source)) <= _PARSED_BYTES:
            imported = dict.fromkeys(
                _imports(source, module if path.name == "__init__.py" else module.rpartition(".")[0])
            )
            waiting += [found for each in imported for found in _files_of(each) if not is_installed(found[1])]
    return dict(sorted(hashes.items()))


def _loaded_modules() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The imported modules, with their files and globals. Asking a lazy one for an attribute could import more."""
    for name, module in list(sys.modules.items()):
        if isinstance(file := (members := getattr(module, "__dict__", {})).get("__file__"), str):
            yield name, file, members


def imported_hashes(spec: RunSpec, known: Mapping[str, str]) -> dict[str, str]:
    """Add to `known` the hashes of the user's other files that this process has imported."""
    hashes = dict(known)
    if spec.project is None:
        return hashes
    for module, file, _ in _loaded_modules():
        if file.endswith(".py") and not is_installed(file) and is_watched(module):
            path = Path(file).absolute()
            name = str(path.relative_to(spec.project)) if path.is_relative_to(spec.project) else _name_of(module, path)
            is_known = name in hashes or _name_of(module, path) in spec.sources
            if not is_known and (source := source_at(path)) is not None:
                hashes[name] = _hash(path, source)
    return hashes


def paths_of(name: str, project: Path) -> Iterator[Path]:
    """Where the file may be that a record calls `name`."""
    yield project / name
    module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    if all(map(str.isidentifier, module.split("."))):
        yield from (path for found, path in _files_of(module) if found == module)


def current_hashes(names: Iterable[str], spec: RunSpec) -> dict[str, str]:
    """Today's hashes of those of the named files that are still there."""
    hashes = {}
    for name in (name for name in names if name.endswith(".py")):
        for path in paths_of(name, spec.project or Path.cwd()):
            if (source := source_at(path)) is not None:
                hashes[name] = _hash(path, source)
                break
    return hashes


def forget_edited_modules(project: Path, since: float) -> None:
    """Drop edited modules from a process that lives on, as a notebook's does, so that a run uses the code it records.

    If a module was written after the time `since`, all of the project's are imported anew, and if it lies outside the
    project, all of the user's.
    """
    own = {name: Path(file) for name, file, _ in _loaded_modules() if is_watched(name) and not is_installed(file)}
    own = {name: path for name, path in own.items() if path.suffix == ".py"}
    edited = [
        path for path in own.values() if (path.stat().st_ctime > since if path.exists() else project in path.parents)
    ]
    if all(project in path.parents for path in edited):
        own = {name: path for name, path in own.items() if project in path.parents}
    if edited:
        for name, path in own.items():
            del sys.modules[name]
            with contextlib.suppress(OSError):  # Python would trust it after an edit within the same second
                Path(importlib.util.cache_from_source(str(path))).unlink()
    importlib.invalidate_caches()


def edited_code(record: RunRecord, spec: RunSpec) -> str:
    """The names of the files that are not as they were for the run of `record`, as text.

    A file that was only seen in `sys.modules` may be missing without harm, as a debugger's is.
    """
    sources, imported = record.sources, record.imported
    now = current_hashes((sources | imported).keys() - spec.sources.keys(), spec) | spec.sources
    then = imported | sources
    return ", ".join(sorted(name for name in {*sources, *now} if then.get(name) != now.get(name)))


@functools.cache
def _distribution_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def library_versions() -> dict[str, str | None]:
    """The versions of the packages that this process has imported, by the names that they are imported under."""
    versions = {name: _distribution_version(name) for name in ("expt", "torch", "numpy", "numba", "hydra-core")}
    for name, _, members in sorted(_loaded_modules(), key=lambda module: module[0]):
        if name.isidentifier() and name[0] != "_" and name not in versions and name not in sys.stdlib_module_names:
            own = members.get("__version__")
            if version := str(own) if isinstance(own, str) else _distribution_version(name):
                versions[name] = version
    return versions


def _is_users(module: Any) -> bool:
    if not isinstance(module, str):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or (is_watched(module) and not is_installed(file))


def definition_hash(target: Any) -> str:
    """Hash a class or a function as it is in memory, with what it uses of the user's files, which may have changed."""
    seen: dict[int, Any] = {}

    def of_all(values: Iterable[Any]) -> Iterator[Any]:
        return (part for each in values for part in parts(each))

    def of_code(code: CodeType, names: Mapping[str, Any]) -> Iterator[Any]:
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            yield from of_code(constant, names) if isinstance(constant, CodeType) else parts(constant)
        loads = (each for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for value in (names.get(each.argval) for each in loads):
            yield from parts(value)
            if isinstance(value, ModuleType) and _is_users(value.__name__):
                yield from of_all(vars(value)[name] for name in code.co_names if name in vars(value))

    def parts(value: Any) -> Iterator[Any]:
        if isinstance(value, int | float | str | bytes | None):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield sorted(repr(list(parts(each))) for each in value)
        elif isinstance(value, tuple):
            yield list(of_all(value))
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif id(value) not in seen:
            seen[id(value)] = value
            yield from of_object(value)

    def of_object(value: Any) -> Iterator[Any]:
        if isinstance(value, list | dict):
            yield list(of_all(value.items() if isinstance(value, dict) else value))
        elif isinstance(value, staticmethod | classmethod | property):
            yield from parts(value.fget if isinstance(value, property) else value.__func__)
        elif not _is_users(module := getattr(value, "__module__", None)):
            yield (module, value.__name__) if isinstance(value, type) or inspect.isroutine(value) else None
        elif isinstance(value, type):
            yield from of_all([*value.__bases__, *(v for k, v in vars(value).items() if k not in _NOT_OF_THE_CODE)])
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            yield from of_code(function.__code__, function.__globals__)
            yield from of_all([function.__defaults__, function.__kwdefaults__])
        else:
            yield from of_all([type(value), getattr(value, "__dict__", None)])

    return hash_of(repr(list(parts(target))).encode())
