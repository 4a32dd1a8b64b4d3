"""Where a run executes, and what its ranks can do together. All of this also works in a single process."""

from typing import TYPE_CHECKING

from expt._base.lazy import lazy_exports
from expt.dist.environment import local_rank, local_world_size, rank, world_size

if TYPE_CHECKING:
    from expt.dist.collectives import all_gather, all_gather_objects, all_mean, all_sum, barrier, rank_zero_first
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {"collectives": ["all_gather", "all_gather_objects", "all_mean", "all_sum", "barrier", "rank_zero_first"]},
    )

__all__ = [
    "all_gather",
    "all_gather_objects",
    "all_mean",
    "all_sum",
    "barrier",
    "local_rank",
    "local_world_size",
    "rank",
    "rank_zero_first",
    "world_size",
]
