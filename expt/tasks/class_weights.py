"""Class weights from how often each class occurs in the training split."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from expt._base.limits import MOST_CLASSES
from expt._base.seeding import Draw, derive_seed, own_random_state, seed_globals
from expt._base.validation import NonNegativeAmount
from expt.data.progress import progress
from expt.data.samples import fields_of, is_pair, target_name
from expt.data.splits import Splits, is_stream, naming_sample
from expt.errors import ConfigError, DataError

Weighting = Literal["inverse", "inverse_sqrt", "inverse_log"]
ClassWeights = Sequence[NonNegativeAmount] | Weighting | None

_OF_FREQUENCY: dict[str, Callable[[Tensor], Tensor]] = {
    "inverse": torch.reciprocal,
    "inverse_sqrt": torch.rsqrt,
    "inverse_log": lambda frequency: 1 / (1.02 + frequency).log(),  # of ENet (Paszke et al., 2016)
}
GIVE_NUMBERS = "Give task.class_weights as a list of numbers."


def weights_from_counts(weighting: str, counts: Sequence[int]) -> Tensor:
    """Scaled so that the mean training label weighs 1. So does a class that has none."""
    frequencies = torch.tensor(counts, dtype=torch.float64) / sum(counts)
    is_present = frequencies > 0
    weights = _OF_FREQUENCY[weighting](frequencies)
    return torch.where(is_present, weights / (weights * frequencies)[is_present].sum(), 1).float()


def _labels_of(sample: Any) -> Any:
    fields = dict(zip("xy", sample, strict=False)) if is_pair(sample) else fields_of(sample)
    labels = np.asarray(fields.get(target_name(fields) or "y"))
    if labels.dtype.kind not in "biu":
        raise DataError(f"Classes can be counted only where every sample has whole numbers as labels. {GIVE_NUMBERS}")
    return labels.astype(np.int64, copy=False)


def count_classes(data: Splits, ignore_index: int) -> list[int]:
    """The labels of each class in the train split, before the transforms. The list ends at the highest label."""
    if data.class_counts is not None:
        return data.class_counts
    if is_stream(train := data.datasets["train"]):
        raise ConfigError(f"The train split is a stream, whose classes cannot be counted ahead. {GIVE_NUMBERS}")
    counts: Counter[int] = Counter()
    with own_random_state(), progress("Counting the training labels", len(train)) as advance:
        for index in range(len(train)):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, minor=index))  # a data set may crop at random
            with naming_sample("train", index):
                labels, numbers = np.unique(_labels_of(train[index]), return_counts=True)
            counts.update(dict(zip(labels.tolist(), numbers.tolist(), strict=True)))
            advance(1)
    del counts[ignore_index]
    if not counts:
        raise DataError("Every training label is the ignored one, so no class has a weight. Check task.ignore_index.")
    classes = data.num_classes or MOST_CLASSES
    if outside := sorted(label for label in counts if not 0 <= label < classes):
        raise DataError(
            f"The train split has the label {outside[0]}, which is outside 0 to {classes - 1}. "
            "Check data.num_classes, or set task.ignore_index to a label that is not to count."
        )
    return [counts[label] for label in range(max(counts) + 1)]
