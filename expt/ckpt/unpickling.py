"""Reads a torch file that holds more than tensors, without importing or calling anything that it names.

Every class and function in the pickle becomes a `_Record`, which only notes what it was given. A second pass
turns the records of known kinds into tensors and plain data.
"""

import pickle
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expt.errors import DataError

# Lower-case names that pickle calls to make ordinary values. A call of any other function is no way to store data.
_MAKERS_OF_VALUES = {
    *("_reconstructor", "__newobj__", "__newobj_ex__", "getattr", "getitem", "encode", "partial", "_get_layout"),
    *("set", "frozenset", "list", "tuple", "dict", "bytes", "bytearray", "complex", "range", "xrange", "slice"),
    *("defaultdict", "deque", "date", "datetime", "time", "timedelta", "timezone", "device", "object"),
    *("dtype", "scalar", "_reconstruct", "_frombuffer", "__pyx_unpickle_SeedSequence"),
    *("__randomstate_ctor", "__generator_ctor", "__bit_generator_ctor"),
}


class _Record:
    name = ""
    dtype = torch.uint8  # torch asks this of a storage's class, which for the newer dtypes is the untyped one
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    elements: list[Any]
    state: Any

    def __new__(cls, *arguments: Any, **named: Any) -> "_Record":
        record = super().__new__(cls)
        record.arguments, record.items, record.elements, record.state = arguments, {}, [], None
        return record

    def __init__(self, *arguments: Any, **named: Any) -> None:
        """Pickle runs this only for a call. A plain object comes from `__new__` alone."""
        last = self.name.rpartition(".")[2]
        if not (last.lstrip("_")[:1].isupper() or last.startswith("_rebuild") or last in _MAKERS_OF_VALUES):
            raise _refusal(self.name)

    def __call__(self, *arguments: Any) -> None:
        raise _refusal(f"the result of {self.name}")

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)


def _refusal(name: str) -> DataError:
    return DataError(
        f"opening it would call {name!r}, and expt runs no code from a file. Nothing was run. Ask its author for "
        "the tensors alone, as safetensors"
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Record", (_Record,), {"name": f"{module}.{name}"})


_INERT_PICKLE = types.SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


class _Interpreter:
    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id from being used again
        self._makers: dict[str, Callable[[_Record], Any]] = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor,
            "torch._utils._rebuild_parameter": lambda record: self.plain(record.arguments[0]),
            "torch._utils._rebuild_parameter_with_state": lambda record: self.plain(record.arguments[0]),
            "torch._tensor._rebuild_from_type_v2": self._tensor_subclass,
            "_codecs.encode": lambda record: record.arguments[0].encode("latin1"),
        }

    def plain(self, value: Any) -> Any:
        if not isinstance(value, _Record | dict | list | tuple):
            return value if isinstance(value, bool | int | float | str | bytes) else None
        if id(value) not in self._done:
            self._done[id(value)] = value, None  # what a reference back to an enclosing object becomes
            self._done[id(value)] = value, self._convert(value)
        return self._done[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.plain(item) for key, item in value.items() if isinstance(key, str | int)}
        if not isinstance(value, _Record):
            return [self.plain(item) for item in value]
        if value.name in self._makers:
            return self._makers[value.name](value)
        if value.name.startswith("numpy."):
            return self._numpy(value)
        if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
            return self.plain(dict(value.arguments[0]))
        if value.items or not isinstance(value.state, dict):
            return self.plain(value.items or value.elements or None)
        if "_parameters" in value.state:
            return dict(self._module_tensors(value.state))
        if value.name.startswith("omegaconf."):  # an interpolation stays the text that it is
            return self.plain(value.state.get("_content", value.state.get("_val")))
        return self.plain(value.state)

    def _tensor(self, record: _Record) -> Tensor:
        storage, offset, shape, stride = record.arguments[:4]
        dtype = storage.dtype
        if record.name.endswith("v3"):
            dtype = vars(torch)[record.arguments[6].name.removeprefix("torch.")]
        whole = torch.empty(0, dtype=dtype).set_(storage.untyped())
        return whole.as_strided(shape, stride, offset)  # which, unlike set_, checks the bounds

    def _tensor_subclass(self, record: _Record) -> Any:
        maker, _, arguments, _ = record.arguments
        return self.plain(maker(*arguments))

    def _numpy(self, record: _Record) -> Any:
        """Rebuild NumPy's numbers, and arrays of them as tensors. Arrays of objects or text are left out."""
        if record.name.endswith(".scalar"):
            (kind, content), shape, by_columns = record.arguments, (), False
        elif record.name.endswith("._reconstruct") and record.state:
            _, shape, kind, by_columns, content = record.state[-5:]
        elif record.name.endswith("._frombuffer"):
            content, kind, shape, order = record.arguments[:4]
            content, by_columns = bytes(content) if isinstance(content, bytearray) else content, order == "F"
        else:
            return None
        dtype, content = np.dtype(str(kind.arguments[0])), self.plain(content)
        if dtype.kind not in "biuf" or not isinstance(content, bytes):
            return None
        array = np.frombuffer(content, dtype.newbyteorder(kind.state[1])).astype(dtype)
        return torch.from_numpy(array.reshape(shape, order="F" if by_columns else "C")) if shape else array.item()

    def _module_tensors(self, state: dict[str, Any]) -> Iterable[tuple[str, Tensor]]:
        """The state dict of a pickled nn.Module."""
        unsaved = state.get("_non_persistent_buffers_set", ())
        unsaved = unsaved.arguments[0] if isinstance(unsaved, _Record) else unsaved
        for kind in ("_parameters", "_buffers", "_modules"):
            for name, value in (self.plain(state.get(kind)) or {}).items():
                if isinstance(value, dict):
                    yield from ((f"{name}.{key}", tensor) for key, tensor in value.items())
                elif value is not None and name not in unsaved:
                    yield name, value


def load_as_data(path: Path) -> Any:
    """Read a pickled file as plain data and tensors. An object becomes a dict of its attributes, or None."""
    with path.open("rb") as file:
        records = torch.load(file, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    return _Interpreter().plain(records)
