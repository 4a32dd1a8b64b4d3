"""DGCNN (Wang et al., ACM Transactions on Graphics 2019)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, PointChannels, Size
from expt.errors import ConfigError
from expt.models.inputs import each_cloud, point_inputs
from expt.models.layers import SharedMLP, dense_head
from expt.ops import gather_points, traced

_SLOPE = 0.2
_QUERIES_AT_ONCE = 1024


@torch.no_grad()
def _similar(features: Tensor, count: int, offsets: Tensor | None) -> Tensor:
    """Indices (clouds, points, count) of the nearest points in feature space; in a smaller cloud, repeated."""
    if offsets is not None:
        starts = [0, *offsets[:-1].tolist()]
        clouds = zip(each_cloud(features, offsets), starts, strict=True)
        return torch.cat([_similar(cloud, count, None) + start for cloud, start in clouds], dim=1)
    with torch.autocast(features.device.type, enabled=False):  # half precision cannot tell neighbours apart
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        features = features - features[:, :1]
        half_norms, size = features.square().sum(dim=2)[:, None] / 2, features.shape[1]
        if torch.compiler.is_exporting():  # a graph serves clouds of any size
            return traced.top_k(features @ features.transpose(1, 2) - half_norms, count)
        parts = [
            (part @ features.transpose(1, 2) - half_norms).topk(min(count, size), dim=2).indices
            for part in torch.split(features, _QUERIES_AT_ONCE, dim=1)
        ]
    found = torch.cat(parts, dim=1)
    return found if count <= size else found[..., torch.arange(count) % size]


class _EdgeConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.linear = nn.Linear(2 * inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, features: Tensor, offsets: Tensor | None) -> Tensor:
        # The map of an edge, (neighbour - point, point), is a sum of two maps that run once for each point.
        zeros = torch.zeros_like(features)
        of_neighbour = self.linear(torch.cat([features, zeros], dim=2))
        of_point = self.linear(torch.cat([-features, features], dim=2))
        edges = gather_points(of_neighbour, _similar(features, self.neighbours, offsets)) + of_point[:, :, None]
        normalised = self.norm(edges.flatten(0, 2)).view_as(edges)
        return nn.functional.leaky_relu(torch.max(normalised, dim=2).values, _SLOPE)


@records_arguments
class DGCNN(nn.Module):
    """Each layer compares all pairs of a cloud's points, so its time grows with the square of their number."""

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        widths: Sequence[Size] = (64, 64, 128, 256),
        global_width: Size = 1024,
        neighbours: Size = 20,
        dropout: FractionBelowOne = 0.5,
    ) -> None:
        super().__init__()
        if not widths:
            raise ConfigError("widths needs at least one width.")
        self.in_channels = in_channels
        self.blocks = nn.ModuleList(_EdgeConvolution(a, b, neighbours) for a, b in pairwise([in_channels, *widths]))
        self.embedding = SharedMLP([sum(widths), global_width])
        self.head = dense_head([2 * global_width, 512, 256], num_classes, dropout, lambda: nn.LeakyReLU(_SLOPE))

    def forward(self, pos: Tensor, x: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        layers = [point_inputs(pos, x, self.in_channels, offsets)]
        for block in self.blocks:
            layers.append(block(layers[-1], offsets))
        features = nn.functional.leaky_relu(self.embedding(torch.cat(layers[1:], dim=2)), _SLOPE)
        clouds = [features] if offsets is None else each_cloud(features, offsets)
        pooled = torch.cat([torch.cat([torch.max(cloud, dim=1).values, cloud.mean(dim=1)], dim=1) for cloud in clouds])
        logits: Tensor = self.head(pooled)
        return logits
