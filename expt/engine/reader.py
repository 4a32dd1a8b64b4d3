"""Reading samples, each with draws of its own, and stacking them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from expt.data.splits import Transforms, naming_sample
from expt.errors import DataError
from expt.seeding import Draw, derive_seed, seed_globals

Request = tuple[int, list[Sequence[int]]]  # an epoch, and the sample numbers of each micro-batch


@dataclass
class Batch:
    samples: list[Sequence[int]]  # the sample numbers in each micro-batch, over all ranks
    numbers: Sequence[int]  # which of those this rank has; in evaluation, the batch's place in its split
    parts: list[Any]  # this rank's, collated

    def __post_init__(self) -> None:
        self.size = sum(map(len, self.samples))


class one_thread:  # a class, as contextlib's generators cost too much to run for each batch
    """As in a loader worker. The number of threads changes how torch's sums are rounded."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(self._threads)


@dataclass
class Reader:
    """Reads the batches of one split. It is copied into loader workers."""

    split: str
    dataset: Any
    transforms: Transforms
    collate: Callable[[list[Any]], Any]
    seed: int
    num_classes: int | None = None

    def __post_init__(self) -> None:
        self._draw = Draw.TRAIN_SAMPLE if self.split == "train" else Draw.EVAL_SAMPLE

    def __getitem__(self, request: Request) -> list[Any]:
        epoch, parts = request
        with one_thread():
            return [self.stack([self.sample(epoch, index) for index in part], part) for part in parts]

    def sample(self, epoch: int, index: int, taken: Sequence[Any] = ()) -> Any:
        """`taken` holds the sample if a stream has given it already."""
        seed_globals(derive_seed(self.seed, self._draw, epoch, index))
        try:
            return self.transforms.apply(self.split, taken[0] if taken else self.dataset[index])
        except Exception:
            with naming_sample(self.split, index):  # only now, as a `with` for each sample shows in a short step
                raise

    def stack(self, samples: list[Any], numbers: Sequence[int]) -> Any:
        try:
            batch = self.collate(samples)
        except (RuntimeError, TypeError, KeyError) as error:
            if self.collate is not default_collate or "shared memory" in str(error):
                raise
            raise DataError(
                f"Samples {list(numbers)} of the {self.split} split cannot be stacked into a batch ({error}). Each "
                "needs the same fields, of the same shapes; or give expt.Splits a collate function. For "
                "clouds, end the transforms with RandomSubsample, or set data.num_points=null."
            ) from error
        # The draws go on from the last sample's, so they too depend only on the seed, the epoch and the samples.
        return self.transforms.apply_to_batch(batch, self.num_classes) if self.split == "train" else batch
