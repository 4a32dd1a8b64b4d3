"""Labels that a data set gives as the names of classes, where the built-in tasks want numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from expt.data.batches import stack_samples
from expt.data.samples import is_pair, pack_clouds, target_name
from expt.data.splits import Splits, Transforms
from expt.errors import DataError, suggest
from expt.tasks.binary import Binary, Multilabel
from expt.tasks.classification import Classification
from expt.tasks.model_loss import ModelLoss


def is_text(label: Any) -> bool:
    """Whether a label is a name, or several."""
    if isinstance(label, np.ndarray):
        return label.dtype.kind in "UO" and label.size > 0 and isinstance(label.flat[0], str)
    return isinstance(label[0] if isinstance(label, list | tuple) and label else label, str)


class _Numbering(Transforms):
    """Turns the label into a number after the steps of `inner`, which may have done that themselves."""

    def __init__(self, inner: Transforms, names: Sequence[str], is_multilabel: bool) -> None:
        self.pipelines, self.mixing_step = inner.pipelines, inner.mixing_step
        self._inner, self._is_multilabel = inner, is_multilabel
        self._numbers = {name: number for number, name in enumerate(names)}

    def _numbered(self, label: Any) -> Any:
        words = np.asarray(label, str)
        if unknown := [word for word in words.ravel().tolist() if word not in self._numbers]:
            remedy = (
                suggest(unknown[0], self._numbers) if self._numbers else "Name them in expt.Splits(class_names=...)."
            )
            raise DataError(f"The label {unknown[0]!r} is none of the data's classes. {remedy}")
        numbers = np.array([self._numbers[word] for word in words.ravel().tolist()], np.int64).reshape(words.shape)
        return np.isin(range(len(self._numbers)), numbers).astype(np.float32) if self._is_multilabel else numbers[()]

    def may_change(self, samples: Sequence[Any]) -> bool:
        first = samples[0]
        key = target_name(first) if isinstance(first, Mapping) else 1
        try:
            kinds = {type(sample[key]) for sample in samples}
        except (LookupError, TypeError):  # they have no label, or differ in form
            return True
        return not all(issubclass(kind, Tensor | int | float | np.number) for kind in kinds)

    def apply(self, split: str, sample: Any, partner: Callable[[], Any] | None = None) -> Any:
        sample = self._inner.apply(split, sample, partner)
        key: Any = target_name(sample) if isinstance(sample, Mapping) else 1 if is_pair(sample) and sample[1:] else None
        if key is None:
            return sample
        label = sample[key]
        if not (is_text(label) or (self._is_multilabel and isinstance(label, list | tuple) and not label)):
            return sample
        if isinstance(sample, Mapping):
            return {**sample, key: self._numbered(label)}
        return sample[0], self._numbered(label), *sample[2:]

    def apply_to_batch(self, batch: Any, num_classes: int | None) -> Any:
        return self._inner.apply_to_batch(batch, num_classes)


def numbering_labels(transforms: Transforms, task: Any, data: Splits, names: Sequence[str]) -> Transforms:
    """The transforms, and then a step from names to their places in `names`. Own tasks and collates get names."""
    is_built_in = isinstance(task, Classification | Binary) or (isinstance(task, ModelLoss) and bool(names))
    if not is_built_in or data.collate not in (stack_samples, pack_clouds):
        return transforms
    return _Numbering(transforms, names, isinstance(task, Multilabel))
