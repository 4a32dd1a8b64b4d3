"""What a file holds: its sets of weights, what it says about them, and their way to the model's names."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from expt._base.timeline import count_chunks
from expt._base.trees import members, prefixes
from expt.ckpt.settings import Rule
from expt.errors import ConfigError, DataError, suggest

# In order of preference. A mapping of tensors under any other name is an entry too, and comes after these.
_USUAL = ("model", "state_dict", "model_state_dict", "net", "network", "base_model", "module")
_NETWORKS = ("model", "net", "network", "base_model")
_EMA = re.compile(r"(^|[._])(ema|averaged?|swa)($|[._])", re.IGNORECASE)
_SCORE = re.compile(r"acc(?!um)|loss|metric|score(?!d)|iou(?!s)|prec\d|top\d|best|f1|error", re.IGNORECASE)
_WRAPPERS = (
    *("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),  # torch's
    *("model", "net", "network", "base_model", "_forward_module"),  # as Lightning modules name their network
    *("ema_model", "ema"),
)
_PROJECTIONS = ("query", "key", "value")
# Each is a regular expression and its replacement, or None to drop the key.
_RULE_SETS: dict[str, dict[str, str | None]] = {
    "bert_to_vit": {
        r"^bert\.": "",
        r"^(embeddings|pooler|cls|classifier|qa_outputs)\.": None,
        r"^encoder\.layer\.(\d+)\.": r"blocks.\1.",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"\.attention\.output\.dense\.": ".attn.proj.",
        r"\.attention\.output\.LayerNorm\.": ".norm1.",
        r"\.intermediate\.dense\.": ".mlp.fc1.",
        r"\.output\.dense\.": ".mlp.fc2.",
        r"\.output\.LayerNorm\.": ".norm2.",
    },
    "vit_to_reversible": {
        r"^encoder\.": "",
        r"(^|\.)(blocks\.\d+)\.(norm1|attn)\.": r"\1\2.inv_block.Fm.\3.",
        r"(^|\.)(blocks\.\d+)\.(norm2|mlp)\.": r"\1\2.inv_block.Gm.\3.",
    },
}
_OF_BERT = (
    "BERT normalises after attention and the MLP, and a ViT before them. The blocks hold BERT's weights but do not "
    "compute BERT's function: fine-tune them."
)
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
    """The numbers in a file whose names are those of scores. `weights` are keys that are not."""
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


@dataclass(frozen=True)
class Item:
    value: Any
    sources: tuple[str, ...]  # its key in the file; several, for a fused tensor
    is_renamed: bool = False  # by more than the removal of wrappers
    action: str | None = None  # `transpose` or `as_is`, if a rule has said how it is laid out


class Keys:
    """An entry's tensors on their way to the model's names: wrappers off, one submodule taken, rules applied."""

    def __init__(self, entry: Entry, submodule: str | None, wanted: Iterable[str]) -> None:
        """Take the wrappers off the keys within `submodule`. `wanted` are the model's keys and the rules' patterns."""
        self.entry, self.items = entry, dict[str, Item]()
        self.wrappers, self.dropped, self._clashes = set[str](), list[str](), list[str]()
        self.idle_rules, self.warnings = list[str](), list[str]()
        known, items = {prefix for name in wanted for prefix in prefixes(name)}, []
        within = "" if submodule is None else f"{submodule}."
        for key, value in entry.tensors.items():
            if (form := next((form for form in unwrapped_forms(key) if form.startswith(within)), None)) is not None:
                name = _unwrapped(inner := form.removeprefix(within), known)
                self.wrappers |= {key.removesuffix(form), inner.removesuffix(name)} - {""}
                items.append((name, Item(value, (key,))))
        self.replace(items)

    def replace(self, items: Iterable[tuple[str | None, Item]]) -> None:
        """Take these items in place of the present ones. One under the name None is dropped."""
        new: dict[str, Item] = {}
        for name, item in items:
            if name is None:
                self.dropped += item.sources
            elif name in new:
                self._clashes.append(f"{new[name].sources[0]} and {item.sources[0]} both become {name}")
            else:
                new[name] = item
        self.items = new

    def _apply(self, rule: Rule) -> None:
        if rule.action in ("transpose", "as_is"):
            found = filter(rule.pattern.search, self.items)
            self.items |= {name: replace(self.items[name], action=rule.action) for name in found}
            return
        moved = ((rule.apply(name), name, item) for name, item in self.items.items())
        self.replace((new, item if new == old else replace(item, is_renamed=True)) for new, old, item in moved)

    def rename(self, rule_sets: Iterable[str], rules: Mapping[str, Rule]) -> None:
        """Apply the built-in sets of rules, and then the user's `rules`, which are named by their config keys."""
        for name in rule_sets:
            for pattern, replacement in _RULE_SETS[name].items():
                self._apply(Rule(re.compile(pattern), replacement))
            if name == "bert_to_vit":
                _fuse_attention(self)
                self.warnings.append(_OF_BERT)
        for key, rule in rules.items():
            if not any(map(rule.pattern.search, self.items)):
                self.idle_rules.append(key)
            self._apply(rule)

    def refuse_clashes(self) -> None:
        if self._clashes:
            more = f", and {len(self._clashes) - 1} more" if len(self._clashes) > 1 else ""
            raise ConfigError(
                f"Two keys get one name: {self._clashes[0]}{more}. Change ckpt.init.rules, drop one of them, or take "
                "one network with ckpt.init.submodule."
            )


def unwrapped_forms(key: str) -> list[str]:
    """List a key with none, one, and so on up to all of its leading wrappers removed."""
    first, dot, rest = key.partition(".")
    return [key, *unwrapped_forms(rest)] if dot and first in _WRAPPERS else [key]


def _unwrapped(key: str, known: Collection[str]) -> str:
    """A key without its wrappers. A wrapper's name stays where the model or a rule uses it."""
    return max(unwrapped_forms(key), key=lambda form: (sum(each in known for each in prefixes(form)), -len(form)))


def _fuse_attention(keys: Keys) -> None:
    """Join BERT's query, key and value into a ViT's one `qkv`."""
    items: list[tuple[str | None, Item]] = []
    for name, item in keys.items.items():
        found = re.fullmatch(r"(.*)\.attention\.self\.(query|key|value)\.(weight|bias)", name)
        if found is None:
            items.append((name, item))
            continue
        block, projection, kind = found.groups()
        parts = [part for each in _PROJECTIONS if (part := keys.items.get(f"{block}.attention.self.{each}.{kind}"))]
        if len(parts) < len(_PROJECTIONS) or len({part.value.shape for part in parts}) > 1:
            raise DataError(
                f"{item.sources[0]} is not one of a query, key and value of one shape, so they cannot be fused. "
                "Check that the file holds a whole BERT."
            )
        if projection == "query":
            fused = Item(torch.cat([part.value for part in parts]), tuple(part.sources[0] for part in parts), True)
            items.append((f"{block}.attn.qkv.{kind}", fused))
    keys.replace(items)
