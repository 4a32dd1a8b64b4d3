"""The hash of a class or a function that has no file, as in a notebook: of its code, and of all that it uses."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from expt.runs.code import hash_of
from expt.runs.sources import is_installed, is_watched

_NOT_OF_THE_CODE = "__firstlineno__", "__slotnames__", "__annotations__"  # Python adds the last two on first use


def _is_users(module: Any) -> bool:
    if not isinstance(module, str):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or (is_watched(module) and not is_installed(file))


def definition_hash(target: Any) -> str:
    """What it has imported from the user's files counts as it is in memory, which may be older than the files."""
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
