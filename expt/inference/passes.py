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
from expt.errors import ConfigError, DataError
from expt.inference.taps import Tap
from expt.nn.points import Points
from expt.tasks.calling import call_model
from expt.tasks.model_loss import predict_by_name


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
