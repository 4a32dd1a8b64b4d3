"""One sample through a run's transforms and its model: once, or several times to vote, or as far as some layer."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.seeding import Draw, derive_seed, one_thread, seed_globals
from expt.data.batches import is_graph, named_fields, stack_samples, to_device
from expt.data.samples import as_tensors, fields_of, further_fields, is_pair, pack_clouds, target_name
from expt.data.splits import Transforms
from expt.errors import ConfigError, DataError, suggest
from expt.nn.points import Points, carry_over
from expt.nn.sparse.voxels import noting_voxels
from expt.tasks.calling import call_model
from expt.tasks.model_loss import predict_by_name


def _ends_linearly(module: nn.Module) -> bool:
    *_, last = (each for each in module.modules() if list(each.parameters(recurse=False)))
    return isinstance(last, nn.Linear) or (isinstance(last, nn.Conv1d | nn.Conv2d) and set(last.kernel_size) == {1})


@dataclass(frozen=True)
class Tap:
    """Where embeddings are taken: what a module gives, or what it is given."""

    name: str
    module: nn.Module
    is_input: bool = False

    @classmethod
    def at(cls, model: nn.Module, layer: str) -> "Tap":
        """`auto` is what the model names as its `embedding_layer`, or else the input of its head. That is its last
        part with parameters, if the model ends in a linear layer. Of any other model, `auto` is the `output`.
        """
        modules = {name: module for name, module in model.named_modules() if name}
        heads = [name for name, child in model.named_children() if list(child.parameters())]
        layer = getattr(model, "embedding_layer", layer) if layer == "auto" else layer
        if layer in modules:
            return cls(layer, modules[layer])
        if layer == "auto" and heads and _ends_linearly(modules[heads[-1]]):
            return cls(heads[-1], modules[heads[-1]], is_input=True)
        if layer in ("auto", "output") and modules:
            return cls("output", model)
        hint = suggest(layer, modules) if modules else "An ONNX file has no layers; use its run."
        raise ConfigError(f"The model has no layer {layer}. {hint}")

    def __str__(self) -> str:
        return f"the input of {self.name}" if self.is_input else self.name

    def during(self, forward: Callable[[], Any]) -> Tensor | Points:
        return self._with_levels(forward)[0]

    def _with_levels(self, forward: Callable[[], Any]) -> tuple[Tensor | Points, list[Tensor]]:
        seen: list[Any] = []

        def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            value = next(iter(inputs), None) if self.is_input else output
            seen.append(value.clone() if isinstance(value, Tensor) else value)  # the next layer may write into it

        with self.module.register_forward_hook(note), noting_voxels() as levels:
            forward()
        if len(seen) != 1 or not isinstance(seen[0], Tensor | Points):
            what = f"gives a {type(seen[0]).__name__}" if len(seen) == 1 else f"is called {len(seen)} times"
            raise ConfigError(f"The layer {self.name} {what}. Name one that is called once and gives a tensor.")
        return seen[0], levels

    def of_each_point(self, forward: Callable[[], Any], pos: Tensor) -> Tensor:
        """(points, channels) for one cloud. Other points' features are interpolated, and a voxel's go to its points."""
        value, levels = self._with_levels(forward)
        if isinstance(value, Points):
            if _are_the_same_points(value.pos[0], pos):
                return value.features[0]
            return carry_over(value.features, value.pos, None, pos[None], None)[0]
        if value.ndim == 2:
            own = [level for level in levels if len(level) == len(pos) and level.max() + 1 == len(value)]
            if own and all(torch.equal(level, own[0]) for level in own):
                return value[own[0]]
        rows = value[0] if value.ndim == 3 else value
        if rows.ndim != 2 or len(pos) not in rows.shape:
            raise ConfigError(
                f"The layer {self.name} gives {tuple(value.shape)}, which is no row for each of the model's "
                f"{len(pos)} input points, nor for each voxel of one level. Name a later layer."
            )
        return rows if len(rows) == len(pos) else rows.T


def _are_the_same_points(own: Tensor, given: Tensor) -> bool:
    """The model may have moved them. But sampling that keeps them all puts them in another order."""
    if len(own) != len(given):
        return False
    return torch.equal(own, given) or not torch.equal(own.sort(dim=0).values, given.sort(dim=0).values)


@dataclass(frozen=True, kw_only=True)
class Passes:
    model: nn.Module
    device: torch.device
    transforms: Transforms
    check: Callable[[Mapping[str, Tensor]], None]  # of the fields, after the transforms
    is_packed: bool
    by_name: bool  # how the model takes its inputs
    further: set[str] | None  # the fields that it takes beside the usual ones. None: not known, so all
    votes: int | None
    has_classes: bool
    tap: Tap | None = None

    def __call__(self, sample: Any) -> tuple[Tensor, bool]:
        """The output, or the mean of the votes'; and whether it has a row for each original point."""
        if not self.votes:
            return self._once(sample, "test")
        total, of_classes = torch.zeros(()), self.has_classes and self.tap is None
        for vote in range(self.votes):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, vote + 1))
            output, is_of_points = self._once(copy.deepcopy(sample), "vote")
            if output.ndim > 1 and not is_of_points:
                raise ConfigError("The model's output has a value for each place, which the votes move. Drop --votes.")
            total = total + (output.double().softmax(-1) if of_classes else output.double()) / self.votes
        return (total.log() if of_classes else total).float(), is_of_points

    def _batch_of(self, sample: Any, fields: dict[str, Tensor]) -> Any:
        if is_graph(sample):
            return stack_samples([sample])
        if is_pair(sample) and named_fields(sample[0]) is not None:
            return [stack_samples([sample[0]]), None]
        fields = {name: each for name, each in fields.items() if name != target_name(fields)}
        if self.further is not None:  # the model gets what it got in training
            untaken = further_fields(fields).keys() - self.further
            fields = {name: each for name, each in fields.items() if name not in untaken}
        texts = {name: [each] for name, each in fields_of(sample).items() if isinstance(each, str)}
        return (pack_clouds([fields]) if self.is_packed else stack_samples([fields])) | texts

    def _once(self, sample: Any, pipeline: str) -> tuple[Tensor, bool]:
        with one_thread():
            fields = as_tensors(sample := self.transforms.apply(pipeline, sample))
        self.check(fields)
        batch = to_device(self._batch_of(sample, fields), self.device)
        seed_globals(derive_seed(0, Draw.EVAL_FORWARD), self.device)
        call = predict_by_name if self.by_name else call_model
        if self.tap and "inverse" in fields:
            rows = self.tap.of_each_point(lambda: call(self.model, batch), fields["pos"][:, :3].to(self.device))
            return rows.float().cpu()[fields["inverse"]], True
        output = self.tap.during(lambda: call(self.model, batch)) if self.tap else call(self.model, batch)
        output = output.as_output() if self.tap and isinstance(output, Points) else output
        if not isinstance(output, Tensor):
            raise DataError(f"the model returns a {type(output).__name__}, not a tensor; use expt.load_model instead")
        if output.isnan().any():
            raise DataError("the model's answer is not a number; check the scale of its values")
        output = torch.atleast_1d(output.float().cpu())
        has_rows = self.is_packed or is_graph(sample) or self.tap is not None
        if not (has_rows and (len(output) > 1 or "inverse" in fields)):  # else a row for each point
            output = output[0]
        return (output[fields["inverse"]], True) if "inverse" in fields else (output, False)
