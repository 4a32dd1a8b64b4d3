"""Which rank takes which micro-batch."""

from collections.abc import Sequence
from itertools import pairwise

from expt.dist.launchers import rank, world_size
from expt.engine.settings import Settings
from expt.timeline import cut


def micro_batches(samples: Sequence[int], settings: Settings) -> list[Sequence[int]]:
    """Those of a global batch. With `engine.micro_batch` they are the same at any world size."""
    if settings.micro_batch:
        return [samples[part.start : part.stop] for part in cut(len(samples), settings.micro_batch)]
    if world_size() == 1:
        return [samples]
    least = 2 if settings.batch_size >= 2 * world_size() else 1  # BatchNorm needs two, also in a short last batch
    count = max(1, min(world_size(), len(samples) // least))
    return [samples[a:b] for a, b in pairwise(len(samples) * i // count for i in range(count + 1))]


def own_share(count: int) -> range:
    """This rank's run of `count` things, so that the ranks' results join in order. Rank 0 never has fewer."""
    each, extra = divmod(count, world_size())
    start = rank() * each + min(rank(), extra)
    return range(start, start + each + (rank() < extra))


def samples_in_a_pass(settings: Settings) -> int:
    return settings.micro_batch or -(-settings.batch_size // world_size())


def evaluation_limit(settings: Settings) -> int | None:
    """In samples, so that it is the same at any world size."""
    return settings.eval_batches and settings.eval_batches * (settings.micro_batch or settings.batch_size)
