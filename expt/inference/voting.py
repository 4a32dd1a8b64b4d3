"""Evaluation's view of the data and the task: several seeded views of each sample, scored as their mean."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.data.splits import Transforms
from expt.errors import ConfigError
from expt.tasks.classification import Classification
from expt.tasks.protocols import Output, Task


class Views(Transforms):
    """Gives a list for each sample. Without `votes` its one member is the sample that training scored."""

    def __init__(self, inner: Transforms, prepare: Callable[[Any], Any], votes: int | None, seed: int) -> None:
        self._inner, self._prepare, self._votes, self._seed = inner, prepare, votes, seed

    def apply(self, split: str, sample: Any) -> list[Any]:
        sample = self._prepare(sample)
        if self._votes is None:
            return [self._inner.apply("val" if split == "val" else "test", sample)]
        of_sample, views = int(np.random.randint(2**63, dtype=np.int64)), []  # the loader has seeded it by the index
        for vote in range(self._votes):
            seed_globals(derive_seed(self._seed, Draw.EVAL_SAMPLE, vote + 1, of_sample))
            views.append(self._inner.apply("vote", copy.deepcopy(sample)))
        return views

    def apply_to_batch(self, batch: Any, num_classes: int | None) -> Any:
        return batch  # also when the train split is scored


@dataclass(frozen=True)
class CollateViews:
    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[list[Any]]) -> list[Any]:
        return [self.collate(list(view)) for view in zip(*samples, strict=True)]


def _mean(values: Sequence[Any]) -> Any:
    return sum(values) / len(values)


def vote(task: Task, model: nn.Module, views: Sequence[Mapping[str, Any]]) -> Output:
    """Class probabilities are averaged, and any other prediction as it is. The loss is the mean of the votes'."""
    outputs = [task(model, view) for view in views]
    first = outputs[0]
    if len(outputs) == 1:
        return first
    if not all(isinstance(each.prediction, Tensor) and isinstance(each.target, Tensor) for each in outputs):
        raise ConfigError("Voting needs a task whose Output has a tensor as its prediction and as its target.")
    if not all(torch.equal(each.target, first.target) for each in outputs):
        raise ConfigError(
            "The steps of data.transforms.vote reorder or change the labels, so the votes cannot be added up. "
            "Remove such steps with ~data.transforms.vote.NAME."
        )
    predictions = torch.stack([each.prediction.float() for each in outputs])
    if isinstance(task, Classification):
        prediction = predictions.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(outputs))
    else:
        prediction = predictions.mean(dim=0)
    values = {name: _mean([each.values[name] for each in outputs]) for name in first.values}
    return dataclasses.replace(first, loss=_mean([each.loss for each in outputs]), prediction=prediction, values=values)
