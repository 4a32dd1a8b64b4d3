"""A file's tensors on their way to the model's names: wrappers off, one submodule taken, rules applied."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from expt._base.patterns import prefixes
from expt.ckpt.initial import Rule
from expt.errors import ConfigError

WRAPPERS = (
    *("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),  # torch's
    *("model", "net", "network", "base_model", "_forward_module"),  # as Lightning modules name their network
    *("ema_model", "ema"),
)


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
        """An item under the name None is dropped."""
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
            self.replace(
                (new, Item(item.value, item.sources, item.is_renamed or new != old)) for new, old, item in moved
            )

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
    """A wrapper's name stays where it is one of the model's own, or one that a rule names."""
    forms = unwrapped_forms(key)

    def fit(form: str) -> tuple[int, int]:
        return sum(prefix in known for prefix in prefixes(form)), -len(form)

    return max(forms, key=fit)


def unwrap(tensors: Mapping[str, Any], submodule: str | None, wanted: Iterable[str]) -> Keys:
    """`wanted` are the model's keys and the rules' patterns. What lies outside `submodule` is left out."""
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
