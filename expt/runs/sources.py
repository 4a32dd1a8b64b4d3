"""The code that a run depends on: hashes of the user's files, and the versions of installed libraries.

Before a run, import statements lead from its targets to its files. While it runs, `sys.modules` shows the rest: what
`get_class` or `import_module` found, and what lies deep in a large library that is installed as editable.
"""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from expt.runs.identity import RunSpec

_FRAMEWORK = ("expt", "torch", "hydra_plugins")  # versions are recorded instead
_PARSED_BYTES = 2**19  # about half a second's worth


def _is_watched(module: str) -> bool:
    top = module.partition(".")[0]
    return not (top in _FRAMEWORK or top in sys.stdlib_module_names or top in ("__main__", "__mp_main__"))


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    """The source files of a module and of the packages above it, found without importing any."""
    name, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(name) if _is_watched(module) else None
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
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))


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


def _is_installed(path: Path | str) -> bool:
    """A cluster's modules add package folders of their own to the path."""
    return str(path).startswith(_installed_folders()) or f"{os.sep}site-packages{os.sep}" in str(path)


def _name_of(module: str, path: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _hash(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def source_hashes(modules: Iterable[str]) -> dict[str, str]:
    """Of `modules` and what they import, by each file's path below its import root, so that a project can move."""
    hashes: dict[str, str] = {}
    waiting, parsed = deque(found for module in sorted(modules) for found in _files_of(module)), 0
    while waiting:
        module, path = waiting.popleft()
        if (name := _name_of(module, path)) in hashes or not path.is_file():
            continue
        hashes[name] = _hash(source := path.read_bytes())
        if not _is_installed(path) and (parsed := parsed + len(source)) <= _PARSED_BYTES:
            imported = dict.fromkeys(
                _imports(source, module if path.name == "__init__.py" else module.rpartition(".")[0])
            )
            waiting += [found for each in imported for found in _files_of(each) if not _is_installed(found[1])]
    return dict(sorted(hashes.items()))


def _loaded_modules() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """With their files and their globals. Asking a lazy module for an attribute could import more."""
    for name, module in list(sys.modules.items()):
        if isinstance(file := (members := getattr(module, "__dict__", {})).get("__file__"), str):
            yield name, file, members


def imported_hashes(spec: RunSpec, known: Mapping[str, str]) -> dict[str, str]:
    """`known`, and the user's other files that this process has imported."""
    hashes = dict(known)
    for module, file, _ in _loaded_modules() if spec.project else ():
        if file.endswith(".py") and not _is_installed(file) and _is_watched(module):
            path = Path(file).absolute()
            is_in_project = spec.project is not None and path.is_relative_to(spec.project)
            name = str(path.relative_to(str(spec.project))) if is_in_project else _name_of(module, path)
            if name not in hashes and _name_of(module, path) not in spec.sources and path.is_file():
                hashes[name] = _hash(path.read_bytes())
    return hashes


def current_hashes(names: Iterable[str], spec: RunSpec) -> dict[str, str]:
    """Of those files that are still there."""

    def find(name: str) -> Iterator[Path]:
        yield (spec.project or Path.cwd()) / name
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if all(map(str.isidentifier, module.split("."))):
            yield from (path for found, path in _files_of(module) if found == module)

    paths = {name: next(filter(Path.is_file, find(name)), None) for name in names if name.endswith(".py")}
    return {name: _hash(path.read_bytes()) for name, path in paths.items() if path}


def edited_code(record: Mapping[str, Any], spec: RunSpec) -> str:
    """The names of the files that are not as they were for the run of `record`, as text.

    A file that was only seen in `sys.modules` may be missing without harm, as a debugger's is.
    """
    sources, imported = record["sources"], record.get("imported", {})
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
    """Of the packages that this process has imported, by the names that they are imported under."""
    versions = {name: _distribution_version(name) for name in ("expt", "torch", "numpy", "numba", "hydra-core")}
    for name, _, members in sorted(_loaded_modules(), key=lambda module: module[0]):
        if name.isidentifier() and name[0] != "_" and name not in versions and name not in sys.stdlib_module_names:
            own = members.get("__version__")
            if version := str(own) if isinstance(own, str) else _distribution_version(name):
                versions[name] = version
    return versions
