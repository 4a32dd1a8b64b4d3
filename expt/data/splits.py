"""What the engine trains on: data sets by split, and what is known about them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from expt._base.validation import PositiveInt
from expt.data.samples import FEATURES
from expt.errors import ConfigError, DataError, suggest

Pipeline = Mapping[str, Callable[..., Any] | None]


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


class naming_sample:  # a class, as contextlib's generators cost too much to run for each sample
    """Says in any exception which sample was being read."""

    def __init__(self, split: str, index: int) -> None:
        self._split, self._index = split, index

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            error.add_note(f"This happened in sample {self._index} of the {self._split} split.")


class Splits:
    """Training data, with optional held-out and test data.

    A sample is an `(x, y)` pair or a dict. `fingerprint` is any text that changes when the data does;
    it replaces the engine's own look at the data before a resume.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        *,
        num_classes: PositiveInt | None = None,
        class_names: Sequence[str] | None = None,
        in_channels: PositiveInt | None = None,
        collate: Callable[[list[Any]], Any] = default_collate,
        description: str | None = None,
        fingerprint: str | None = None,
    ) -> None:
        given = {"train": train, "val": val, "test": test}
        self.datasets = {split: data for split, data in given.items() if data is not None or split == "train"}
        for split, dataset in self.datasets.items():
            _check_dataset(split, dataset)
        if class_names is not None and num_classes not in (None, len(class_names)):
            raise ConfigError(f"num_classes is {num_classes}, but there are {len(class_names)} class_names.")
        self.num_classes = num_classes if class_names is None else len(class_names)
        self.class_names = [str(name) for name in (range(num_classes or 0) if class_names is None else class_names)]
        self.collate = collate
        self.description = description
        self.fingerprint = fingerprint
        self.settings: dict[str, Any] = {}  # what the arguments that were `auto` turned out to be
        self._in_channels = in_channels

    def find_in_channels(self, transforms: "Transforms") -> int:
        """As declared, or from a sample: 3 + features for a cloud, the first axis of an image, else the last."""
        if self._in_channels is not None:
            return self._in_channels
        split = "val" if "val" in self.datasets and not is_stream(self.datasets["val"]) else "train"
        if is_stream(self.datasets[split]):
            raise ConfigError("A stream cannot be read ahead to find in_channels. Set model.in_channels.")
        with naming_sample(split, 0):
            sample = transforms.apply(split, self.datasets[split][0])
        fields = sample if isinstance(sample, Mapping) else {"x": sample[0]}
        shapes = [
            np.shape(fields[name]) for name in (("pos", *FEATURES) if "pos" in fields else ("x",)) if name in fields
        ]
        if not shapes or () in shapes:
            raise ConfigError("The samples do not show how many channels they have. Set model.in_channels.")
        return sum(shape[0] if len(shape) > 2 else shape[-1] for shape in shapes)


def _check_dataset(split: str, dataset: Any) -> None:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, str | dict) or not (indexable or is_stream(dataset)):
        raise ConfigError(
            f"The {split} split is a {type(dataset).__name__}, not a data set. Give an object with __len__ and "
            "__getitem__, or an IterableDataset; in a config, name its class with _target_."
        )
    if length_of(dataset) == 0:
        raise DataError(f"The {split} split has no samples. Check the data's path and settings.")


class Transforms:
    """Named steps for each split, applied in order. `test` defaults to the steps of `val`.

    A step gets the whole of a dict sample, and the `x` of an `(x, y)` pair. A step of None is skipped.
    The steps of `vote` follow those of `test`, once for each vote. Those of `batch` are called on each training
    micro-batch, as `step(batch, num_classes)`.
    """

    def __init__(
        self,
        train: Pipeline | None = None,
        val: Pipeline | None = None,
        test: Pipeline | None = None,
        vote: Pipeline | None = None,
        batch: Pipeline | None = None,
    ) -> None:
        given = {"train": train, "val": val, "test": val if test is None else test, "vote": vote, "batch": batch}
        self.pipelines = {
            split: {name: step for name, step in (pipeline or {}).items() if step is not None}
            for split, pipeline in given.items()
        }
        for split, steps in self.pipelines.items():
            for name in (name for name, step in steps.items() if not callable(step)):
                key = f"data.transforms.{split}.{name}"
                others = set(steps) - {name}
                raise ConfigError(
                    f"{key} is not a transform. Give it a _target_, or remove it with ~{key}. "
                    + (suggest(name, others, f"data.transforms.{split}.") if others else "")
                )

    def apply(self, split: str, sample: Any) -> Any:
        if split == "vote":
            sample = self.apply("test", sample)
        for step in self.pipelines[split].values():
            sample = (step(sample[0]), *sample[1:]) if isinstance(sample, tuple | list) else step(sample)
        return sample

    def apply_to_batch(self, batch: Any, num_classes: int | None) -> Any:
        for step in self.pipelines["batch"].values():
            batch = step(batch, num_classes)
        return batch
