"""Arithmetic between steps, epochs and positions in the data. Steps and epochs count from 1."""

import math
from dataclasses import dataclass
from functools import cached_property


def chunks(total: int, size: int) -> list[range]:
    """Cut `total` items into runs of `size`. A lone last item joins the run before: BatchNorm needs two."""
    count = count_chunks(total, size)
    return [range(i * size, total if i == count - 1 else (i + 1) * size) for i in range(count)]


def count_chunks(total: int, size: int) -> int:
    return max(1, total // size + (total % size > 1))


@dataclass(frozen=True)
class Timeline:
    """How long a run is, in steps and epochs. Both count from 1.

    A schedule is given it, and a callback finds it as `run.timeline`.

    Attributes:
        samples: How many samples an epoch has.
        batch_size: How many samples an optimizer step has, over all ranks.
        total_steps: How many optimizer steps the whole run has.
    """

    samples: int
    batch_size: int
    total_steps: int
    batches: int | None = None  # in one epoch, where they are not all of batch_size

    @cached_property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self.batches or count_chunks(self.samples, self.batch_size)

    @property
    def epochs(self) -> int:
        """The number of epochs of the run. The last may be incomplete."""
        return self.epoch_of(self.total_steps)

    def epoch_of(self, step: int) -> int:
        """Find the epoch that a step belongs to.

        Args:
            step: A step, counted from 1.

        Returns:
            The epoch, counted from 1.
        """
        return (step - 1) // self.steps_per_epoch + 1

    def positions(self, step: int) -> range:
        """Which places in its epoch's order a step trains on."""
        start = (step - 1) % self.steps_per_epoch * self.batch_size
        return range(start, self.samples if self.ends_epoch(step) else start + self.batch_size)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def ramp(self, start: float, end: float, step: int) -> float:
        """Move a value from `start` to `end` over the run, along half a cosine.

        Args:
            start: The value at the first step.
            end: The value at the last step.
            step: A step, counted from 1.

        Returns:
            The value at that step.
        """
        return end + (start - end) * (1 + math.cos(math.pi * (step - 1) / max(1, self.total_steps - 1))) / 2

    def is_due(self, step: int, every_steps: int | None, every_epochs: int | None) -> bool:
        if every_steps and step % every_steps == 0:
            return True
        return every_epochs is not None and step % (every_epochs * self.steps_per_epoch) == 0
