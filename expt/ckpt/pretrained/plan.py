"""Decides what goes where, and finds every reason to refuse, before the model is touched."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from expt.ckpt.initial import InitialWeights, as_list
from expt.ckpt.pretrained.entries import Entry, find_entries, named_entries, stored_model
from expt.ckpt.pretrained.keys import RULE_SETS, Item, Keys, submodules_of, unwrap
from expt.ckpt.pretrained.layers import (
    adapt_channels,
    check_origin,
    folded,
    head_keys,
    input_weight,
    layer_of,
    reshaped,
)
from expt.ckpt.pretrained.report import Mismatch, WeightsReport, capped, keys_of, summarise
from expt.errors import ConfigError, DataError, suggest

_SHOWN = 8
_LOST = (
    "The model's layers have no place for {}, so they do not compute what the file's did. Give them such "
    "parameters, or rename the keys with ckpt.init.rules."
)


@dataclass
class Plan:
    values: dict[str, Any]  # by the model's keys
    origins: dict[str, Item]  # of those that are taken as they are
    entry: Entry
    report: WeightsReport


@dataclass
class _Candidate:
    entry: Entry
    keys: Keys
    idle_rules: list[str]


def _name(value: str | int | None) -> str | None:
    return None if value is None else str(value).strip(".") or None


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _holds_weights(value: Any) -> bool:
    """Whether a value is a tensor of weights, as opposed to counters and indices."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) and value.numel() > 0


def _examples(keys: Collection[str]) -> str:
    return ", ".join([*list(keys)[:3], "..."] if len(keys) > 3 else keys) or "none"


class Planner:
    def __init__(self, model: nn.Module, settings: InitialWeights, source: str) -> None:
        self._model, self._settings, self._source = model, settings, source
        self._state: dict[str, Any] = model.state_dict(keep_vars=True)
        self._rules, self._submodule = settings.parsed_rules(), _name(settings.submodule)
        into = _name(settings.into)
        self._prefix = f"{into}." if into else ""
        self._wanted = [key for key in self._state if key.startswith(self._prefix)]
        if not self._wanted:
            modules = (name for name, module in model.named_modules() if name and module.state_dict())
            raise ConfigError(
                f"ckpt.init.into={into} is no part of the model that has weights. {suggest(str(into), modules)}"
                if into
                else "The model has no weights to load."
            )
        # Names that would pass for wrappers are kept where the model or a rule uses them.
        self._known = [key.removeprefix(self._prefix) for key in self._wanted]
        self._known += [re.sub(r"[\\^]", "", rule.written) for rule in self._rules.values()]

    def plan(self, content: Any) -> Plan:
        chosen, others = self._choose(content)
        chosen.keys.refuse_clashes()
        items = chosen.keys.items
        converted = self._reshape(items)
        cautions = check_origin(self._model, items, stored_model(content))
        mismatched, adapted = self._settle_shapes({key: items[key] for key in self._wanted if key in items})
        origins = {key: items[key] for key in self._wanted if key in items and key not in mismatched}
        values = {key: item.value for key, item in origins.items()} | adapted
        if not values:
            raise self._nothing_matches(chosen)
        self._check_values(values)
        converted = {key: change for key, change in converted.items() if key in values}
        for key, item in items.items():
            if key not in self._state and (fold := folded(self._model, key, item.value, values)):
                converted[key], values = fold[0], values | fold[1]
        report = self._report(chosen, others, values, converted, mismatched, cautions)
        if self._settings.strict:
            self._be_strict(report, chosen)
        return Plan(values, {key: item for key, item in origins.items() if key not in converted}, chosen.entry, report)

    def _reshape(self, items: dict[str, Item]) -> dict[str, str]:
        """Give the weights of linear layers and 1x1 convolutions the model's form, and say what became of each."""
        converted = {}
        for key in [key for key in self._wanted if key in items]:
            if (weight := reshaped(self._model, key, items[key].value, self._state[key])) is not None:
                converted[key] = f"{_shape(items[key].value)} as {_shape(weight)}"
                items[key] = dataclasses.replace(items[key], value=weight)
        return converted

    def _report(
        self,
        chosen: _Candidate,
        others: list[str],
        values: Collection[str],
        converted: dict[str, str],
        mismatched: dict[str, Mismatch],
        cautions: list[str],
    ) -> WeightsReport:
        items, parameters = chosen.keys.items, list(self._model.parameters())
        unexpected = [key for key in items if key not in self._state and key not in converted]
        layers = {layer_of(key) for key in values} - {""}
        lost = [key for key in unexpected if layer_of(key) in layers and _holds_weights(items[key].value)]
        filled = {id(self._state[key]) for key in values}  # tied weights are one tensor under several keys
        fitting = [key for key in self._wanted if key not in mismatched]
        unfilled = [key for key in fitting if id(self._state[key]) not in filled]
        unused = [items[key].value for key in unexpected] + [chosen.entry.tensors[key] for key in chosen.keys.dropped]
        warnings = [f"{key} matches no key of the file." for key in chosen.idle_rules] + cautions
        if lost:
            warnings.append(_LOST.format(_examples(lost)))
        warnings += [text for name in as_list(self._settings.rule_sets) if (text := RULE_SETS[name].warning)]
        return WeightsReport(
            source=self._source,
            entry=chosen.entry.name,
            other_entries=others,
            wrappers=sorted(chosen.keys.wrappers),
            loaded=[key for key in fitting if id(self._state[key]) in filled],
            renamed={old: key for key in values if items[key].is_renamed for old in items[key].sources},
            missing=[key for key in unfilled if not key.endswith("num_batches_tracked")],
            unexpected=unexpected,
            converted=converted,
            mismatched=mismatched,
            dropped=chosen.keys.dropped,
            loaded_parameters=sum(parameter.numel() for parameter in parameters if id(parameter) in filled),
            total_parameters=sum(each.numel() for each in (*parameters, *(items[key].value for key in lost))),
            left_out=sum(map(_holds_weights, unused)),
            warnings=warnings,
        )

    def _convert(self, entry: Entry) -> _Candidate:
        keys, idle = unwrap(entry.tensors, self._submodule, self._known), []
        for name in as_list(self._settings.rule_sets):
            RULE_SETS[name].convert(keys)
        for key, rule in self._rules.items():
            if not any(map(rule.pattern.search, keys.items)):
                idle.append(key)
            keys.apply([rule])
        keys.replace((self._prefix + name, item) for name, item in keys.items.items())
        return _Candidate(entry, keys, idle)

    def _choose(self, content: Any) -> tuple[_Candidate, list[str]]:
        """The entry that fills most of the model, and the names of the others that fit."""
        own = {name.partition(".")[0] for name in (*self._known, self._submodule or "")}
        entries = find_entries(content, own, self._source)
        if self._settings.entry is not None:
            entries = named_entries(entries, self._settings.entry, self._source)
        candidates = [self._convert(entry) for entry in entries]
        if self._submodule and not any(each.keys.items or each.keys.dropped for each in candidates):
            known = submodules_of(key for entry in entries for key in entry.tensors)
            raise ConfigError(
                f"ckpt.init.submodule={self._submodule} is not in {self._source}. {suggest(self._submodule, known)}"
            )

        def fit(candidate: _Candidate) -> tuple[int, int]:
            found = {key: item.value for key, item in candidate.keys.items.items() if key in self._state}
            same = [value for key, value in found.items() if _shape(value) == _shape(self._state[key])]
            return len(same), len(found)

        best = max(candidates, key=fit)  # of equals, the first
        return best, [each.entry.name for each in candidates if each is not best and fit(each)[0]]

    def _settle_shapes(self, items: Mapping[str, Item]) -> tuple[dict[str, Mismatch], dict[str, Tensor]]:
        """What becomes of the values of another shape, and the input layer's weight if it is adapted."""
        state, policy = self._state, self._settings.input_layer
        wrong = [key for key, item in items.items() if _shape(item.value) != _shape(state[key])]
        heads = head_keys(self._model, as_list(self._settings.heads))
        first, axis = input_weight(self._model, {key: items[key].value for key in wrong})
        adapted = {}
        actions: dict[str, Any] = {}
        for key in wrong:
            if key == first and policy == "adapt":
                actions[key], adapted[key] = "adapted", adapt_channels(items[key].value, state[key], axis)
            elif key == first and policy == "reset":
                actions |= {other: "reset" for other in items if layer_of(other) == layer_of(key)}
            elif key in heads and key != first:  # a bias that happens to fit belongs to the old weight
                actions |= {other: "reset" for other in items if layer_of(other) == layer_of(key) and other in heads}
        if refused := [key for key in wrong if key not in actions]:
            lines = [f"{k}: {_shape(items[k].value)} in the file, {_shape(state[k])} in the model" for k in refused]
            remedy = (
                "The input layer has other channels: set ckpt.init.input_layer to adapt or reset."
                if refused == [first]
                else "Give the model the file's sizes, or name the layers to reset with ckpt.init.heads=[NAME,...]."
            )
            raise ConfigError(
                "\n  ".join([f"{self._source} does not fit the model:", *capped(lines, _SHOWN)]) + f"\n{remedy}"
            )
        mismatched = {key: Mismatch(_shape(items[key].value), _shape(state[key]), act) for key, act in actions.items()}
        return mismatched, adapted

    def _check_values(self, values: Mapping[str, Any]) -> None:
        tied: dict[int, str] = {}
        for key, value in values.items():
            target = self._state[key]
            if not isinstance(value, Tensor):
                continue
            problem: str | None = None
            if value.is_meta or value.is_quantized or value.layout != target.layout:
                problem = "is not a plain tensor with values"
            elif (value.is_floating_point(), value.is_complex()) != (target.is_floating_point(), target.is_complex()):
                problem = None if value.ndim == 0 else f"is {value.dtype}, where the model has {target.dtype}"
            elif isinstance(target, nn.Parameter) and not value.to(target.dtype).isfinite().all():
                problem = "holds a number that is not finite"
            elif (twin := tied.setdefault(id(target), key)) != key and not torch.equal(values[twin], value):
                problem = f"differs from {twin}, but the model ties them"
            if problem:
                raise DataError(f"In {self._source}, {key} {problem}. Use another file, or drop the key with a rule.")

    def _nothing_matches(self, chosen: _Candidate) -> ConfigError:
        found = chosen.keys.items
        hint = "Choose the file's model, or map the names with ckpt.init.submodule, into, rule_sets or rules."
        for key, longer, shorter in (("submodule", found, self._wanted), ("into", self._wanted, found)):
            extra = {name[: -len(end) - 1] for end in list(shorter)[:1] for name in longer if name.endswith(f".{end}")}
            if extra and not (self._submodule or self._prefix):
                hint = f"Did you mean ckpt.init.{key}={min(extra, key=lambda name: (len(name), name))}?"
        return ConfigError(
            f"Nothing in {self._source} fits the model.\n  the file's keys: {_examples(found)}\n"
            f"  the model's keys: {_examples(self._wanted)}\n{hint}"
        )

    def _be_strict(self, report: WeightsReport, chosen: _Candidate) -> None:
        unasked = [] if as_list(self._settings.heads) else head_keys(self._model, ())
        faults = {
            "missing": report.missing,
            "unexpected": report.unexpected,
            "of another size": [key for key in unasked if key in report.mismatched],
            "rules that match nothing": chosen.idle_rules,
        }
        if lines := [f"{kind}: {', '.join(summarise(keys, keys_of(report)))}" for kind, keys in faults.items() if keys]:
            raise ConfigError(
                "\n  ".join([f"{self._source} does not fit the model exactly:", *lines])
                + "\nRename or drop keys with ckpt.init.rules, name ckpt.init.heads, or set ckpt.init.strict=false."
            )
