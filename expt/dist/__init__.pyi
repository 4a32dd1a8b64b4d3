from .collectives import (
    all_gather as all_gather,
    all_gather_objects as all_gather_objects,
    all_mean as all_mean,
    all_sum as all_sum,
    barrier as barrier,
    rank_zero_first as rank_zero_first,
)
from .environment import (
    local_rank as local_rank,
    local_world_size as local_world_size,
    rank as rank,
    world_size as world_size,
)
