"""The sets of weights within a file, and what the file says about them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from expt._base.timeline import count_chunks
from expt._base.trees import members
from expt.errors import ConfigError, DataError, suggest

# In order of preference. A mapping of tensors under any other name is an entry too, and comes after these.
_USUAL = ("model", "state_dict", "model_state_dict", "net", "network", "base_model", "module")
_NETWORKS = ("model", "net", "network", "base_model")
_EMA = re.compile(r"(^|[._])(ema|averaged?|swa)($|[._])", re.IGNORECASE)
_SCORE = re.compile(r"acc(?!um)|loss|metric|score(?!d)|iou(?!s)|prec\d|top\d|best|f1|error", re.IGNORECASE)
TOP = "."  # the name of the tensors at the file's top level


@dataclass(frozen=True)
class Entry:
    name: str
    tensors: dict[str, Any]

    @property
    def is_ema(self) -> bool:
        return bool(_EMA.search(self.name))


def is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("state"), Mapping) and "param_groups" in node


def _mappings_of_tensors(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    if not isinstance(node, Mapping) or is_optimizer(node) or len(path) > 4:
        return
    named = {key: value for key, value in node.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor) or key.endswith("_extra_state")}
    if tensors:
        yield path, tensors
    for key, value in named.items():
        if key not in tensors:
            yield from _mappings_of_tensors(value, (*path, key))


def _networks_side_by_side(tensors: dict[str, Any], own: Collection[str]) -> dict[str, dict[str, Any]]:
    """Part the networks of one mapping, such as Lightning's `model.*` and `model_ema.*`."""
    firsts = [first for first in dict.fromkeys(key.partition(".")[0] for key in tensors) if first not in own]
    networks = [first for first in firsts if first in _NETWORKS]
    apart = [first for first in firsts if _EMA.search(first)] + (networks if len(networks) > 1 else [])
    parts: dict[str, dict[str, Any]] = {}
    for key, value in tensors.items():
        first, dot, rest = key.partition(".")
        name, key = (first, rest) if dot and first in apart else ("", key)
        parts.setdefault(name, {})[key] = value
    return parts


def find_entries(content: Any, own: Collection[str], source: str) -> list[Entry]:
    """A file's entries, the preferred first. `own` are names that belong to the weights, as the model's children."""
    entries = [
        Entry(".".join(filter(None, (*path, name))) or TOP, part)
        for path, tensors in _mappings_of_tensors(content, ())
        for name, part in _networks_side_by_side(tensors, own).items()
    ]
    if not entries:
        raise DataError(f"{source} holds no named tensors. Give a file with a state dict in it.")
    wants_ema = monitors_ema(content)

    def rank(entry: Entry) -> tuple[bool, list[int]]:
        names = entry.name.split(".") if entry.name != TOP else []
        return entry.is_ema != wants_ema, [_USUAL.index(name) if name in _USUAL else len(_USUAL) for name in names]

    return sorted(entries, key=rank)


def named_entries(entries: list[Entry], name: str, source: str) -> list[Entry]:
    """The entry `name`, or those within it. `ema` also stands for averaged weights under any other name."""
    found = (
        [entry for entry in entries if entry.name == name]
        or [entry for entry in entries if entry.name.startswith(f"{name}.")]
        or [entry for entry in entries if name == "ema" and entry.is_ema]
    )
    if not found:
        raise ConfigError(f"ckpt.init.entry={name} is not in {source}. {suggest(name, (e.name for e in entries))}")
    return found


def _at(node: Any, *path: str) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def _is_of_lightning(content: Any) -> bool:
    return _at(content, "pytorch-lightning_version") is not None


def monitors_ema(content: Any) -> bool:
    """Whether this is a checkpoint of an expt run that chose its best step by the averaged weights."""
    return str(_at(content, "config", "ckpt", "monitor")).startswith("val_ema/")


def stored_model(content: Any) -> Mapping[str, Any]:
    """The config of the model whose checkpoint or export this is. Empty unless expt wrote it."""
    found = _at(content, "constructors", "model") or _at(content, "config", "model") or _at(content, "expt_model")
    return found if isinstance(found, Mapping) else {}


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def stored_epoch(content: Any) -> int | None:
    places = [("epoch",), ("last_epoch",), ("meta", "epoch")]
    numbers = (_number(_at(content, *place)) for place in places)
    return next((int(number) for number in numbers if number is not None and 0 <= number < 2**31), None)


def finished_epochs(content: Any) -> int | None:
    """How many epochs a file has behind it. Lightning counts from 0, and expt may save within an epoch."""
    step, samples = _at(content, "step"), _at(content, "data", "train size")
    batch_size = _at(content, "config", "engine", "batch_size")
    if all(isinstance(number, int) and number > 0 for number in (step, samples, batch_size)):
        return int(step // count_chunks(samples, batch_size))
    epoch = stored_epoch(content)
    return epoch + 1 if epoch is not None and _is_of_lightning(content) else epoch


def stored_metrics(content: Any, weights: Collection[str]) -> dict[str, float]:
    """Numbers whose names are those of scores. `weights` are keys that are not."""
    found: dict[str, Any] = {}
    for name, value in content.items():
        if isinstance(name, str) and _SCORE.search(name) and name not in weights and "scaler" not in name:
            if isinstance(value, Mapping):
                found |= {f"{key}" if name == "metrics" else f"{name}.{key}": each for key, each in value.items()}
            else:
                found[name] = value
    for _, callback in members(_at(content, "callbacks")):
        if _is_of_lightning(content) and _at(callback, "monitor") is not None:
            found.setdefault(str(callback["monitor"]), _at(callback, "current_score"))
    return {name: number for name, value in found.items() if (number := _number(value)) is not None}
