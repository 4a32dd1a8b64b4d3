"""The searches as torch.export sees them: the reference's results, in a graph that fits any batch and cloud size.

Sampling is not here. It stays one node, which an exporter turns into a loop.
"""

import torch
from torch import Tensor

from expt.ops import reference


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    is_inside = reference.squared_distances(centres, points) < radius * radius
    hits = torch.where(is_inside, torch.arange(points.shape[1], dtype=torch.float32), torch.inf)
    first = torch.nn.functional.pad(hits, (0, count), value=torch.inf).topk(count, dim=2, largest=False).values
    first = torch.where(first == torch.inf, first[..., :1], first)
    return torch.where(first == torch.inf, 0, first).long()


def top_k(scores: Tensor, count: int) -> Tensor:
    """Find the highest along the last axis, padded with the first if it is too short. In ONNX, ties go to the lower."""
    best, found = torch.nn.functional.pad(scores, (0, count), value=-torch.inf).topk(count)
    return torch.where(best == -torch.inf, found[..., :1], found)


def knn(points: Tensor, queries: Tensor, count: int) -> Tensor:
    return top_k(-reference.squared_distances(queries, points), count)
