"""Farthest-point sampling, ball query and kNN: chooses between a scan and a tree, and shares the work among threads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expt.ops.cpu import kd_tree, scan
from expt.ops.cpu.threads import Array, run_parallel

# A tree repays its building from these numbers of points, and of searches among them.
_TREE_FOR_SAMPLING, _TREE_FOR_BALLS = (2500, 256), (8000, 512)
_SORTED_FOR_KNN = 600  # of queries * (neighbours + 8)
_BLOCKS_FOR_A_HIT = 8  # where a ball's hits are rarer, the tree finds them sooner than a scan


def _repays(least: tuple[int, int], points: int, searches: int) -> bool:
    return points >= least[0] and searches >= least[1]


def _farthest_by_tree(start: int, stop: int, points: Array, chosen: Array) -> None:
    for cloud in range(start, stop):
        kd_tree.farthest(points[cloud], chosen[cloud])


def _search_trees(
    search: Callable[..., None], clouds: list[tuple[Array, Array, Array]], *arguments: Any, is_sorted: bool = True
) -> None:
    """Each of `clouds` is its points, its queries and their results."""

    def whole_clouds(start: int, stop: int) -> None:
        for points, queries, found in clouds[start:stop]:
            search(0, len(queries), kd_tree.build(points, is_sorted), queries, found, *arguments)

    shared = len(clouds) % torch.get_num_threads()  # too few to give each thread one
    if len(clouds) > shared:
        run_parallel(whole_clouds, len(clouds) - shared)
    for points, queries, found in clouds[len(clouds) - shared :]:
        run_parallel(search, len(queries), kd_tree.build(points, is_sorted), queries, found, *arguments)


def farthest_point_sample(points: Tensor, count: int) -> Tensor:
    chosen = torch.empty((len(points), count), dtype=torch.long)
    if _repays(_TREE_FOR_SAMPLING, points.shape[1], count):
        run_parallel(_farthest_by_tree, len(points), points, chosen)
    else:
        run_parallel(scan.farthest, len(points), points, scan.in_blocks(points.numpy()), chosen)
    return chosen


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    found = torch.empty((*centres.shape[:2], count), dtype=torch.long)
    limit, blocks = float(radius * radius), scan.in_blocks(points.numpy())
    has_tree = _repays(_TREE_FOR_BALLS, points.shape[1], centres.shape[1])
    patience = _BLOCKS_FOR_A_HIT if has_tree else blocks.shape[1]
    run_parallel(scan.ball, len(centres) * centres.shape[1], blocks, centres, limit, patience, found)
    if has_tree:
        clouds = zip(points.numpy(), centres.numpy(), found.numpy(), strict=True)
        _search_trees(kd_tree.ball, [cloud for cloud in clouds if np.any(cloud[2][:, 0] == scan.GIVEN_UP)], limit)
    return found


def knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    found = torch.empty((*queries.shape[:2], count), dtype=torch.long)
    clouds = list(zip(points.numpy(), queries.numpy(), found.numpy(), strict=True))
    _search_trees(kd_tree.nearest, clouds, is_sorted=queries.shape[1] * (count + 8) >= _SORTED_FOR_KNN)
    return found
