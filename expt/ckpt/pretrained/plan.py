"""Decides what goes where, and finds every reason to refuse, before the model is touched.

A layer has a say in weights that do not fit as they are, or were trained for other arithmetic, through optional
attributes: `input_axis`, `norms_of_layers()`, `check_pretrained()`, `part_of` and `unchecked_arguments`.
"""

import copy
import dataclasses
import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from expt._base.constructors import arguments_of
from expt._base.seeding import own_random_state
from expt._base.terminal import printable
from expt._base.trees import as_typed, prefixes, select
from expt.ckpt.pretrained.keys import Item, Keys, find_entries, named_entries, stored_model, unwrapped_forms
from expt.ckpt.pretrained.report import Mismatch, WeightsReport, capped, keys_of, summarise
from expt.ckpt.settings import InitialWeights, as_list
from expt.errors import ConfigError, DataError, suggest
from expt.runs.describe import describe

_SHOWN = 8
_LOST = (
    "The model's layers have no place for {}, so they do not compute what the file's did. Give them such "
    "parameters, or rename the keys with ckpt.init.rules."
)
_DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# They matter only in training, or show in a shape. A module names more as its `unchecked_arguments`.
_UNCHECKED = {"dropout", "drop_path", "norm_momentum", "num_classes", "in_channels"}


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _input_axis(layer: nn.Module) -> int | None:
    """The axis of a linear layer's weight that runs along its input channels, if there is one."""
    return getattr(layer, "input_axis", 1 if isinstance(layer, _DENSE) else None)


def _head_keys(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The keys of the layers that `patterns` name, or else of the last layer that has parameters."""
    keys = list(model.state_dict())
    if patterns:
        return select(keys, patterns, "ckpt.init.heads")
    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    return [key for key in keys if layers and _layer_of(key) == layers[-1]]


def _input_weight(model: nn.Module, mismatched: Mapping[str, Any]) -> tuple[str | None, int]:
    """Which of the `mismatched` values is the input layer's weight with other channels, and the axis of those.

    The input layer is the first linear one, or a later one that takes the model's `in_channels`.
    """
    layers = [(name, layer, axis) for name, layer in model.named_modules() if (axis := _input_axis(layer)) is not None]
    for index, (name, layer, axis) in enumerate(layers):
        key, wanted = f"{name}.weight".lstrip("."), cast(Tensor, layer.weight)
        if key in mismatched and (index == 0 or wanted.shape[axis] == getattr(model, "in_channels", None)):
            stored = mismatched[key]
            has_rank = isinstance(stored, Tensor) and stored.ndim == wanted.ndim
            fits = has_rank and stored.movedim(axis, 0).shape[1:] == wanted.movedim(axis, 0).shape[1:]
            return key if fits else None, axis
    return None, 1


def _adapt_channels(weight: Tensor, wanted: Tensor, axis: int) -> Tensor:
    """Give a weight the wanted input channels.

    An image layer keeps its answer to a grey picture. Any other keeps its first inputs, and ignores new ones.
    """
    channels, stored = wanted.shape[axis], weight.shape[axis]
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    adapted = weight.new_zeros(wanted.shape)
    if axis != 1 or weight.ndim < 4 or weight[0, 0].numel() == 1:
        shared = min(channels, stored)
        adapted.narrow(axis, 0, shared).copy_(weight.narrow(axis, 0, shared))
        return adapted
    if channels < stored:
        return adapted.index_add_(1, torch.arange(stored) % channels, weight)
    origin = torch.arange(channels) % stored
    copies = origin.bincount()[origin]
    return weight[:, origin] / copies.view(-1, *[1] * (weight.ndim - 2))


def _layer(model: nn.Module, key: str) -> nn.Module | None:
    return dict(model.named_modules(remove_duplicate=False)).get(_layer_of(key))


class _PathTracer(fx.Tracer):
    """Looks only into the modules that hold `layer`, and into sequences."""

    proxy_buffer_attributes = True  # so that a forward that counts its calls changes nothing

    def __init__(self, layer: str) -> None:
        super().__init__()
        self._layer = layer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not (self._layer.startswith(f"{module_qualified_name}.") or isinstance(m, nn.Sequential))


def _fed_within(owner: nn.Module, layer: str, training: bool) -> str | None:
    """The module of `owner` that alone takes the output of its `layer`, and takes nothing else."""
    if declared := getattr(owner, "norms_of_layers", None):  # a layer that no trace can follow says it
        return dict[str, str](declared()).get(layer)
    (traced := copy.copy(owner)).training = training
    try:
        with own_random_state():
            calls = [node for node in _PathTracer(layer).trace(traced).nodes if node.op == "call_module"]
    except Exception:  # noqa: BLE001 (a forward that looks at its input can raise anything; then nothing is known)
        return None
    own = [node for node in calls if node.target == layer]
    if len(own) != 1 or len(users := list(own[0].users)) != 1 or users[0] not in calls:
        return None
    return str(users[0].target) if sum(node.target == users[0].target for node in calls) == 1 else None


def _norm_after(model: nn.Module, layer: str) -> str | None:
    parts = layer.split(".")
    for depth in reversed(range(len(parts))):
        owner, within = model.get_submodule(".".join(parts[:depth])), ".".join(parts[depth:])
        if fed := _fed_within(owner, within, training=False):
            if fed != _fed_within(owner, within, training=True):
                return None
            name = ".".join([*parts[:depth], fed])
            return name if isinstance(model.get_submodule(name), _NORMS) else None
    return None


def _folded(model: nn.Module, key: str, bias: Any, values: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]] | None:
    """Fold a bias that the model's layer lacks. Returns how, and the `values` that change; None if it is lost.

    A BatchNorm takes away the mean, so in training a bias before it has no effect. In evaluation it takes away the
    running mean, which has learned to hold that bias.
    """
    weight = values.get(f"{_layer_of(key)}.weight")
    if key.rpartition(".")[2] != "bias" or not (isinstance(bias, Tensor) and isinstance(weight, Tensor)):
        return None
    is_linear = isinstance(layer := _layer(model, key), _DENSE) or hasattr(layer, "input_axis")
    if not is_linear or bias.shape != weight.shape[:1] or not bias.isfinite().all():
        return None
    if not bias.any():
        return "zero, so not needed", {}
    mean = values.get(name := f"{_norm_after(model, _layer_of(key))}.running_mean")
    if not isinstance(mean, Tensor) or mean.shape != bias.shape:
        return None
    exact = torch.promote_types(mean.dtype, torch.float32)
    return f"folded into {_layer_of(name)}", {name: mean.to(exact) - bias.to(exact)}


def _other_arguments(module: nn.Module, trained_as: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each recorded argument that differs from the file's. It may change the outputs, but no shape."""
    own = arguments_of(module)
    if own is None or own["_target_"] != trained_as.get("_target_"):
        return
    unchecked = {*_UNCHECKED, *getattr(module, "unchecked_arguments", ())}
    for name, parameter in inspect.signature(type(module)).parameters.items():
        theirs, ours = describe(trained_as.get(name, parameter.default)), describe(own[name])
        if name not in unchecked and None not in (theirs, ours) and theirs != ours:
            yield f"The weights were trained with model.{name}={as_typed(theirs)}, not {as_typed(ours)}."


def _names_of(module: nn.Module, holder: nn.Module) -> set[str]:
    """The classes that a config may have named to build a module: its own, or the network's that it is `part_of`."""
    whole = getattr(type(module), "part_of", type(module).__name__)
    is_in_whole = any(base.__name__ == whole for base in type(holder).__mro__)
    return {whole, type(holder).__name__} if is_in_whole else {whole}


def check_origin(model: nn.Module, keys: Collection[str], trained_as: Mapping[str, Any]) -> list[str]:
    """Warnings about a file with these keys. `trained_as` is its model's config, if expt wrote it.

    A module's `check_pretrained` may add to them, or refuse. It gets that config if that built a module like it.
    """
    warnings: list[str] = []
    loaded, trained_class = model.state_dict().keys() & set(keys), str(trained_as.get("_target_")).rpartition(".")[2]
    for name, module in model.named_modules():
        check, prefix = getattr(type(module), "check_pretrained", None), f"{name}." if name else ""
        if (check or arguments_of(module)) and any(key.startswith(prefix) for key in loaded):
            own = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
            is_same = trained_class in _names_of(module, model.get_submodule(name.rpartition(".")[0]))
            if check:
                warnings += check(module, own, trained_as if is_same else None)
            warnings += _other_arguments(module, trained_as)
    return [printable(each) for each in warnings]


def _name(value: str | int | None) -> str | None:
    return None if value is None else str(value).strip(".") or None


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _holds_weights(value: Any) -> bool:
    """Whether a value is a tensor of weights, as opposed to counters and indices."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) and value.numel() > 0


def _examples(keys: Collection[str]) -> str:
    return ", ".join([*list(keys)[:3], "..."] if len(keys) > 3 else keys) or "none"


class Plan:
    """What a file's `content` gives a model: its `values` by the model's keys, and a `report`."""

    def __init__(self, model: nn.Module, settings: InitialWeights, source: str, content: Any) -> None:
        self._model, self._settings, self._source = model, settings, source
        self._state: dict[str, Any] = model.state_dict(keep_vars=True)
        self._submodule, into = _name(settings.submodule), _name(settings.into)
        self._prefix = f"{into}." if into else ""
        self._wanted = [key for key in self._state if key.startswith(self._prefix)]
        if not self._wanted:
            modules = (name for name, module in model.named_modules() if name and module.state_dict())
            raise ConfigError(
                f"ckpt.init.into={into} is no part of the model that has weights. {suggest(str(into), modules)}"
                if into
                else "The model has no weights to load."
            )
        self.keys, other_entries = self._choose(content)
        self.keys.refuse_clashes()
        self._converted: dict[str, str] = {}  # what became of the tensors that changed their form
        self._reshape()
        cautions = check_origin(model, self.keys.items, stored_model(content))
        matched = {key: self.keys.items[key] for key in self._wanted if key in self.keys.items}
        self._mismatched, adapted = self._settle_shapes(matched)
        fitting = {key: item for key, item in matched.items() if key not in self._mismatched}
        self.values = {key: item.value for key, item in fitting.items()} | adapted
        self._check_values()
        self._converted = {key: change for key, change in self._converted.items() if key in self.values}
        self._fold_biases()
        self.origins = {key: item for key, item in fitting.items() if key not in self._converted}  # taken as they are
        self.report = self._report(other_entries, cautions)
        if settings.strict:
            self._be_strict()

    def _choose(self, content: Any) -> tuple[Keys, list[str]]:
        """The keys of the entry that fills most of the model, and the names of the other entries that fit."""
        rules, submodule = self._settings.parsed_rules(), self._submodule
        # Names that would pass for wrappers are kept where the model or a rule uses them.
        known = [key.removeprefix(self._prefix) for key in self._wanted]
        known += [re.sub(r"[\\^]", "", rule.written) for rule in rules.values()]
        entries = find_entries(content, {name.partition(".")[0] for name in (*known, submodule or "")}, self._source)
        if self._settings.entry is not None:
            entries = named_entries(entries, self._settings.entry, self._source)
        candidates = [Keys(entry, submodule, known) for entry in entries]
        for keys in candidates:
            keys.rename(as_list(self._settings.rule_sets), rules)
            keys.replace((self._prefix + name, item) for name, item in keys.items.items())
        if submodule and not any(keys.items or keys.dropped for keys in candidates):
            forms = (form for entry in entries for key in entry.tensors for form in unwrapped_forms(key))
            hint = suggest(submodule, {prefix for form in forms for prefix in prefixes(form)[:-1][:2]})
            raise ConfigError(f"ckpt.init.submodule={submodule} is not in {self._source}. {hint}")

        def fit(keys: Keys) -> tuple[int, int]:
            found = {key: item.value for key, item in keys.items.items() if key in self._state}
            return sum(_shape(value) == _shape(self._state[key]) for key, value in found.items()), len(found)

        best = max(candidates, key=fit)  # of equals, the first
        return best, [keys.entry.name for keys in candidates if keys is not best and fit(keys)[0]]

    def _reshape(self) -> None:
        """Give the weights of linear layers and 1x1 convolutions the form of the model's kind of them."""
        for key in [key for key in self._wanted if key in self.keys.items]:
            stored, wanted = _shape((item := self.keys.items[key]).value) or (), _shape(self._state[key]) or ()
            is_pointwise = {*stored[2:], *wanted[2:]} == {1} and key.rpartition(".")[2] == "weight"
            if is_pointwise and 2 <= len(stored) != len(wanted) >= 2 and isinstance(_layer(self._model, key), _DENSE):
                weight = item.value.reshape(*stored[:2], *wanted[2:])
                self._converted[key] = f"{stored} as {_shape(weight)}"
                self.keys.items[key] = dataclasses.replace(item, value=weight)

    def _settle_shapes(self, items: Mapping[str, Item]) -> tuple[dict[str, Mismatch], dict[str, Tensor]]:
        """What becomes of the values of another shape, and the input layer's weight if it is adapted."""
        state, policy = self._state, self._settings.input_layer
        wrong = [key for key, item in items.items() if _shape(item.value) != _shape(state[key])]
        heads = _head_keys(self._model, as_list(self._settings.heads))
        first, axis = _input_weight(self._model, {key: items[key].value for key in wrong})
        adapted = {}
        actions: dict[str, Any] = {}
        for key in wrong:
            if key == first and policy == "adapt":
                actions[key], adapted[key] = "adapted", _adapt_channels(items[key].value, state[key], axis)
            elif key == first and policy == "reset":
                actions |= {other: "reset" for other in items if _layer_of(other) == _layer_of(key)}
            elif key in heads and key != first:  # a bias that happens to fit belongs to the old weight
                actions |= {other: "reset" for other in items if _layer_of(other) == _layer_of(key) and other in heads}
        if refused := [key for key in wrong if key not in actions]:
            lines = [f"{k}: {_shape(items[k].value)} in the file, {_shape(state[k])} in the model" for k in refused]
            remedy = (
                "The input layer has other channels: set ckpt.init.input_layer to adapt or reset."
                if refused == [first]
                else "Give the model the file's sizes, or name the layers to reset with ckpt.init.heads=[NAME,...]."
            )
            listed = "\n  ".join(capped(lines, _SHOWN))
            raise ConfigError(f"{self._source} does not fit the model:\n  {listed}\n{remedy}")
        mismatched = {key: Mismatch(_shape(items[key].value), _shape(state[key]), act) for key, act in actions.items()}
        return mismatched, adapted

    def _check_values(self) -> None:
        if not self.values:
            raise self._nothing_matches()
        tied: dict[int, str] = {}
        for key, value in self.values.items():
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
            elif (twin := tied.setdefault(id(target), key)) != key and not torch.equal(self.values[twin], value):
                problem = f"differs from {twin}, but the model ties them"
            if problem:
                raise DataError(f"In {self._source}, {key} {problem}. Use another file, or drop the key with a rule.")

    def _nothing_matches(self) -> ConfigError:
        found = self.keys.items
        hint = "Choose the file's model, or map the names with ckpt.init.submodule, into, rule_sets or rules."
        for key, longer, shorter in (("submodule", found, self._wanted), ("into", self._wanted, found)):
            extra = {name[: -len(end) - 1] for end in list(shorter)[:1] for name in longer if name.endswith(f".{end}")}
            if extra and not (self._submodule or self._prefix):
                hint = f"Did you mean ckpt.init.{key}={min(extra, key=lambda name: (len(name), name))}?"
        return ConfigError(
            f"Nothing in {self._source} fits the model.\n  the file's keys: {_examples(found)}\n"
            f"  the model's keys: {_examples(self._wanted)}\n{hint}"
        )

    def _fold_biases(self) -> None:
        for key, item in self.keys.items.items():
            if key not in self._state and (fold := _folded(self._model, key, item.value, self.values)):
                self._converted[key], self.values = fold[0], self.values | fold[1]

    def _report(self, other_entries: list[str], cautions: list[str]) -> WeightsReport:
        keys, items, parameters = self.keys, self.keys.items, list(self._model.parameters())
        unexpected = [key for key in items if key not in self._state and key not in self._converted]
        layers = {_layer_of(key) for key in self.values} - {""}
        lost = [key for key in unexpected if _layer_of(key) in layers and _holds_weights(items[key].value)]
        filled = {id(self._state[key]) for key in self.values}  # tied weights are one tensor under several keys
        fitting = [key for key in self._wanted if key not in self._mismatched]
        unfilled = [key for key in fitting if id(self._state[key]) not in filled]
        unused = [items[key].value for key in unexpected] + [keys.entry.tensors[key] for key in keys.dropped]
        warnings = [f"{key} matches no key of the file." for key in keys.idle_rules] + cautions
        if lost:
            warnings.append(_LOST.format(_examples(lost)))
        return WeightsReport(
            source=self._source,
            entry=keys.entry.name,
            other_entries=other_entries,
            wrappers=sorted(keys.wrappers),
            loaded=[key for key in fitting if id(self._state[key]) in filled],
            renamed={old: key for key in self.values if items[key].is_renamed for old in items[key].sources},
            missing=[key for key in unfilled if not key.endswith("num_batches_tracked")],
            unexpected=unexpected,
            converted=self._converted,
            mismatched=self._mismatched,
            dropped=keys.dropped,
            loaded_parameters=sum(parameter.numel() for parameter in parameters if id(parameter) in filled),
            total_parameters=sum(each.numel() for each in (*parameters, *(items[key].value for key in lost))),
            left_out=sum(map(_holds_weights, unused)),
            warnings=warnings + keys.warnings,
        )

    def _be_strict(self) -> None:
        report = self.report
        unasked = [] if as_list(self._settings.heads) else _head_keys(self._model, ())
        faults = {
            "missing": report.missing,
            "unexpected": report.unexpected,
            "of another size": [key for key in unasked if key in report.mismatched],
            "rules that match nothing": self.keys.idle_rules,
        }
        if lines := [f"{kind}: {', '.join(summarise(keys, keys_of(report)))}" for kind, keys in faults.items() if keys]:
            raise ConfigError(
                "\n  ".join([f"{self._source} does not fit the model exactly:", *lines])
                + "\nRename or drop keys with ckpt.init.rules, name ckpt.init.heads, or set ckpt.init.strict=false."
            )
