"""A file's tensors on their way to the model's names: wrappers off, one submodule taken, rules applied."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from expt._base.patterns import prefixes
from expt.ckpt.initial import Rule
from expt.errors import ConfigError, DataError

WRAPPERS = (
    *("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),  # torch's
    *("model", "net", "network", "base_model", "_forward_module"),  # as Lightning modules name their network
    *("ema_model", "ema"),
)
_PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Item:
    value: Any
    sources: tuple[str, ...]  # its key in the file; several, for a fused tensor
    is_renamed: bool = False  # by more than the removal of wrappers


@dataclass
class Keys:
    items: dict[str, Item] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    wrappers: set[str] = field(default_factory=set)
    clashes: list[str] = field(default_factory=list)

    def replace(self, items: Iterable[tuple[str | None, Item]]) -> None:
        """Take these items in place of the present ones. One under the name None is dropped."""
        new: dict[str, Item] = {}
        for name, item in items:
            if name is None:
                self.dropped += item.sources
            elif name in new:
                self.clashes.append(f"{new[name].sources[0]} and {item.sources[0]} both become {name}")
            else:
                new[name] = item
        self.items = new

    def apply(self, rules: Iterable[Rule]) -> None:
        for rule in rules:
            moved = ((rule.apply(name), name, item) for name, item in self.items.items())
            self.replace((new, item if new == old else replace(item, is_renamed=True)) for new, old, item in moved)

    def refuse_clashes(self) -> None:
        if self.clashes:
            more = f", and {len(self.clashes) - 1} more" if len(self.clashes) > 1 else ""
            raise ConfigError(
                f"Two keys get one name: {self.clashes[0]}{more}. Change ckpt.init.rules, drop one of them, or take "
                "one network with ckpt.init.submodule."
            )


def unwrapped_forms(key: str) -> list[str]:
    """`key` with none, one, and so on up to all of its leading wrappers removed."""
    first, dot, rest = key.partition(".")
    return [key, *unwrapped_forms(rest)] if dot and first in WRAPPERS else [key]


def _unwrapped(key: str, known: Collection[str]) -> str:
    """A key without its wrappers. A wrapper's name stays where the model or a rule uses it."""
    forms = unwrapped_forms(key)

    def fit(form: str) -> tuple[int, int]:
        return sum(prefix in known for prefix in prefixes(form)), -len(form)

    return max(forms, key=fit)


def unwrap(tensors: Mapping[str, Any], submodule: str | None, wanted: Iterable[str]) -> Keys:
    """Take the wrappers off the keys within `submodule`. `wanted` are the model's keys and the rules' patterns."""
    known = {prefix for name in wanted for prefix in prefixes(name)}
    keys, items = Keys(), []
    for key, value in tensors.items():
        inner = key
        if submodule is not None:
            form = next((form for form in unwrapped_forms(key) if form.startswith(f"{submodule}.")), None)
            if form is None:
                continue
            keys.wrappers.add(key.removesuffix(form))
            inner = form.removeprefix(f"{submodule}.")
        name = _unwrapped(inner, known)
        keys.wrappers.add(inner.removesuffix(name))
        items.append((name, Item(value, (key,))))
    keys.replace(items)
    keys.wrappers.discard("")
    return keys


def submodules_of(tensors: Iterable[str]) -> set[str]:
    return {prefix for key in tensors for form in unwrapped_forms(key) for prefix in prefixes(form)[:-1][:2]}


@dataclass(frozen=True)
class RuleSet:
    convert: Callable[[Keys], None]
    warning: str | None = None


def _rules(*pairs: tuple[str, str | None]) -> list[Rule]:
    return [Rule(re.compile(pattern), replacement) for pattern, replacement in pairs]


_BERT_TO_VIT = _rules(
    (r"^bert\.", ""),
    (r"^(embeddings|pooler|cls|classifier|qa_outputs)\.", None),
    (r"^encoder\.layer\.(\d+)\.", r"blocks.\1."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.attention\.output\.LayerNorm\.", ".norm1."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.output\.LayerNorm\.", ".norm2."),
)
_VIT_TO_REVERSIBLE = _rules(
    (r"^encoder\.", ""),
    (r"(^|\.)(blocks\.\d+)\.(norm1|attn)\.", r"\1\2.inv_block.Fm.\3."),
    (r"(^|\.)(blocks\.\d+)\.(norm2|mlp)\.", r"\1\2.inv_block.Gm.\3."),
)


def _fuse_attention(keys: Keys) -> None:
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


def _bert_to_vit(keys: Keys) -> None:
    keys.apply(_BERT_TO_VIT)
    _fuse_attention(keys)


RULE_SETS = {
    "bert_to_vit": RuleSet(
        _bert_to_vit,
        "BERT normalises after attention and the MLP, and a ViT before them. The blocks hold BERT's weights but do "
        "not compute BERT's function: fine-tune them.",
    ),
    "vit_to_reversible": RuleSet(lambda keys: keys.apply(_VIT_TO_REVERSIBLE)),
}
