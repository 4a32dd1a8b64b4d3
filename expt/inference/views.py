"""Evaluation's view of the data: whose class numbers, and several seeded views of a sample to vote."""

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
from expt.errors import ConfigError, DataError, suggest
from expt.tasks.protocols import Output, Task


def _are_numbers(names: Sequence[str]) -> bool:
    return list(names) == [str(number) for number in range(len(names))]


def class_numbers(found: Sequence[str], trained: Sequence[str]) -> list[int] | None:
    """The model's number of each of the data's classes, by name. None where the labels can stay as they are."""
    if not (found and trained) or list(trained) == list(found):
        return None
    places = {name: number for number, name in reversed(list(enumerate(trained)))}  # the first of a name wins
    if not (unknown := [name for name in found if name not in places]):  # first, as folders sort 0, 1, 10, 2
        numbers = [places[name] for name in found]
        return None if numbers == list(range(len(found))) else numbers
    if _are_numbers(found) and len(found) <= len(trained) and not all(map(str.isdecimal, trained)):
        return None
    if _are_numbers(trained) and len(found) == len(trained) and not all(map(str.isdecimal, found)):
        return None
    raise DataError(
        f"The data has {len(unknown)} class(es) that the model was not trained on, such as {unknown[0]!r}. "
        f"Rename or remove them. {suggest(unknown[0], trained)}"
    )


@dataclass(frozen=True)
class Relabel:
    """Gives a sample the model's class numbers."""

    numbers: list[int] | None

    def _renumbered(self, label: Any) -> Any:
        labels, numbers = np.asarray(label), np.array(self.numbers)
        if labels.dtype.kind not in "iu":
            raise DataError("The data's classes are not the model's, and only whole-number labels can be renumbered.")
        is_class = (labels >= 0) & (labels < len(numbers))  # the ignored label stays
        renumbered = np.where(is_class, numbers[np.where(is_class, labels, 0)], labels)
        return torch.from_numpy(renumbered) if isinstance(label, torch.Tensor) else renumbered[()]

    def __call__(self, sample: Any) -> Any:
        if self.numbers is None:
            return sample
        if isinstance(sample, Mapping):
            labels = {name: self._renumbered(sample[name]) for name in ("y", "original_y") if name in sample}
            return {**sample, **labels}
        return sample[0], self._renumbered(sample[1]), *sample[2:]


class Views(Transforms):
    """Gives a list of views of each sample. Without `votes` its one member is the sample that training scored."""

    def __init__(self, inner: Transforms, prepare: Callable[[Any], Any], votes: int | None, seed: int) -> None:
        self._inner, self._prepare, self._votes, self._seed = inner, prepare, votes, seed

    def apply(self, split: str, sample: Any, partner: Any = None) -> list[Any]:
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
    __wrapped__: Callable[[list[Any]], Any]  # by this name the loader finds it, to explain its errors

    def __call__(self, samples: list[list[Any]]) -> list[Any]:
        return [self.__wrapped__(list(view)) for view in zip(*samples, strict=True)]


def _mean(values: Sequence[Any]) -> Any:
    return sum(values) / len(values)


def vote(task: Task, model: nn.Module, views: Sequence[Any], has_classes: bool) -> Output:
    """Average a task's outputs on several views: classes by their probabilities, and anything else as it is."""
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
    predictions = torch.stack(
        [each.prediction.to(torch.promote_types(first.prediction.dtype, torch.float32)) for each in outputs]
    )
    if has_classes:
        prediction = predictions.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(outputs))
    else:
        prediction = predictions.mean(dim=0)
    values = {name: _mean([each.values[name] for each in outputs]) for name in first.values}
    return dataclasses.replace(first, loss=_mean([each.loss for each in outputs]), prediction=prediction, values=values)
