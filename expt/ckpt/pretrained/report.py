"""What loading did, as data and as text."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from rich.text import Text

from expt._base.terminal import printable
from expt._base.trees import prefixes
from expt.ckpt.pretrained.keys import TOP
from expt.log.results import number

_MOST_GROUPS = 16
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Mismatch:
    file_shape: tuple[int, ...] | None
    model_shape: tuple[int, ...] | None
    action: Literal["reset", "adapted", "matched"]
    note: str = ""

    def __str__(self) -> str:
        return f"{self.file_shape} in the file, {self.model_shape} in the model; {self.action}{self.note}"


@dataclass(kw_only=True)
class WeightsReport:
    """What `load_weights` did. Printing it shows a summary.

    Attributes:
        loaded: The model's keys that got their values from the file.
        renamed: For each key of the file that was renamed, its key in the model.
        missing: The model's keys that the file has no value for.
        unexpected: The file's keys, after renaming, that the model has no place for.
        mismatched: The model's keys whose shape or classes differ from the file's. Each has its `file_shape`, its
            `model_shape`, and the `action` that was taken: `reset`, `adapted`, or `matched` by the classes' names.
        converted: The keys whose tensors were changed into another form with the same effect, each with what was done.
        left_out: How many of the file's tensors of weights have no place in the model, or were dropped by a rule.
        epoch: The epoch that the file states, or None.
        loaded_parameters: How many numbers of the model's parameters were loaded.
        total_parameters: How many the model has, plus those that the file has for its loaded layers but it has no place
            for.
    """

    source: str
    entry: str
    other_entries: list[str]  # that fit too
    wrappers: list[str]
    loaded: list[str]
    renamed: dict[str, str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, Mismatch]
    dropped: list[str]
    loaded_parameters: int
    total_parameters: int
    converted: dict[str, str]
    left_out: int
    warnings: list[str]
    frozen: list[str] = field(default_factory=list)
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def share(self) -> float:
        """The share of the model's parameters that were loaded, from 0 to 1. For the file's, see `left_out`."""
        return self.loaded_parameters / max(1, self.total_parameters)

    def __str__(self) -> str:
        return self.__rich__().plain

    def _headline(self) -> str:
        percent = 1000 * self.loaded_parameters // max(1, self.total_parameters) / 10  # 100.0 only if it is all
        possible = {
            f"{self.left_out:,} tensor(s) of the file are left out": self.left_out,
            f"{len(self.missing):,} of the model's are missing": self.missing,
            "a layer is adapted, reset or matched by class": self.mismatched,
        }
        doubts, source = " and ".join(doubt for doubt, holds in possible.items() if holds), printable(self.source)
        if percent == 100 and doubts:
            return (
                f"Loaded the model's {self.total_parameters:,} parameters from {source}, but {doubts}, so its outputs "
                "may differ from those of the file's network"
            )
        return f"Loaded {self.loaded_parameters:,} of {self.total_parameters:,} parameters ({percent}%) from {source}"

    def __rich__(self) -> Text:
        every_key = keys_of(self)
        text = Text().append(self._headline(), "bold")
        others = f" (ckpt.init.entry can choose {', '.join(self.other_entries)})" if self.other_entries else ""
        scores = [f"{name} {number(value)}" for name, value in self.metrics.items() if name.count("/") < 2]
        parameters = [key for key in every_key if not re.search("running_(mean|var)$|batches_tracked$", key)]
        sections = [
            ("entry", "", [self.entry + others] if self.entry != TOP or others else []),
            ("epoch", "", [] if self.epoch is None else [str(self.epoch)]),
            ("metrics", "", capped(scores)),
            ("unwrapped", "cyan", self.wrappers),
            ("loaded", "green", summarise(self.loaded, every_key)),
            ("renamed", "cyan", _summarise_renames(self.renamed)),
            ("converted", "cyan", [f"{key}: {change}" for key, change in self.converted.items()]),
            ("mismatched", "magenta", capped([f"{key}: {each}" for key, each in self.mismatched.items()])),
            ("missing", "yellow", summarise(self.missing, every_key)),
            ("unexpected", "red", summarise(self.unexpected, every_key)),
            ("dropped", "dim", summarise(self.dropped, [*self.dropped, *self.renamed, *every_key])),
            ("frozen", "blue", summarise(self.frozen, parameters)),
        ]
        for title, style, lines in sections:
            for index, line in enumerate(lines):
                text.append(f"\n  {'' if index else title:<12}{printable(line)}", style)
        return text


def keys_of(report: WeightsReport) -> list[str]:
    return [*report.loaded, *report.missing, *report.mismatched, *report.unexpected]


def capped(lines: list[str], most: int = _MOST_GROUPS) -> list[str]:
    return [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else lines


def _ranges(numbers: Iterable[int]) -> str:
    """Write numbers as ranges, such as `{0-3,7}`."""
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(ordered) > 1 else text


def _merge_numbered(groups: Iterable[tuple[str, ...]]) -> list[str]:
    """One line, with its count, for the groups that differ only in the first layer number of each of their names."""
    merged: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for names in groups:
        merged.setdefault(tuple(_INDEX.sub("0", name, count=1) for name in names), []).append(names)
    lines = []
    for members in merged.values():
        names = tuple(
            _INDEX.sub(_ranges(int(found[0]) for name in column if (found := _INDEX.search(name))), column[0], count=1)
            for column in zip(*members, strict=True)
        )
        lines.append(" -> ".join(names) + (f" ({len(members)} tensors)" if len(members) > 1 else ""))
    return capped(lines)


def summarise(keys: Collection[str], among: Iterable[str]) -> list[str]:
    """Name `keys` by their shortest prefixes that no other key `among` has."""
    chosen = set(keys)
    taken = Counter(prefix for key in among if key not in chosen for prefix in prefixes(key))
    return _merge_numbered((next((p for p in prefixes(key) if not taken[p]), key),) for key in keys)


def _summarise_renames(renamed: dict[str, str]) -> list[str]:
    """Show each rename by what is left of its two names when their common end is taken off."""

    def changed(old: str, new: str) -> tuple[str, str]:
        before, after = old.split("."), new.split(".")
        while len(before) > 1 and len(after) > 1 and before[-1] == after[-1]:
            del before[-1], after[-1]
        return ".".join(before), ".".join(after)

    return _merge_numbered(itertools.starmap(changed, renamed.items()))
