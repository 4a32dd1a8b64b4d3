"""Convolution over the edges between similar points."""

import torch
from torch import Tensor, nn

from expt._base.validation import Size, check_value
from expt.nn.points import Points, check_channels, each_cloud
from expt.ops import traced
from expt.ops.reference import gather_points

SLOPE = 0.2
_QUERIES_AT_ONCE = 1024


@torch.no_grad()
def _similar(features: Tensor, count: int, offsets: Tensor | None) -> Tensor:
    """Find the nearest points in feature space, as indices (clouds, points, count). A smaller cloud repeats them."""
    if offsets is not None:
        starts = [0, *offsets[:-1].tolist()]
        clouds = zip(each_cloud(features, offsets), starts, strict=True)
        return torch.cat([_similar(cloud, count, None) + start for cloud, start in clouds], dim=1)
    with torch.autocast(features.device.type, enabled=False):  # half precision cannot tell neighbours apart
        # Nor can TF32 among coordinates, and so few channels are cheap in float64.
        least = torch.float64 if features.is_cuda and features.shape[2] < 8 else torch.float32
        features = features.to(torch.promote_types(features.dtype, least))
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


class EdgeConvolution(nn.Module):
    """DGCNN's layer, which pools over the edges from each point to its most similar points (Wang et al., 2019).

    An edge is (neighbour - point, point), and neighbours are nearest in feature space. The layer takes the maximum of
    Linear, BatchNorm and LeakyReLU over a point's edges. All pairs of a cloud's points are compared, so its time grows
    with the square of their number.

    Args:
        in_channels: The channels of the input's features.
        out_channels: The channels of the output's features.
        neighbours: How many edges each point has.

    Raises:
        ConfigError: `neighbours` is not positive.
    """

    prefers_cpu_to_mps = True

    def __init__(self, in_channels: int, out_channels: int, neighbours: int = 20) -> None:
        super().__init__()
        check_value("neighbours", neighbours, Size)
        self.neighbours, self._channels = neighbours, in_channels
        self.linear = nn.Linear(2 * in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def norms_of_layers(self) -> dict[str, str]:
        return {"linear": "norm"}

    def forward(self, points: Points) -> Points:
        """Compute new features for each point.

        Args:
            points: The clouds, with features of the layer's input channels.

        Returns:
            The same `Points`, with features of `out_channels`.

        Raises:
            DataError: The features have another number of channels.
        """
        check_channels(self, points, self._channels)
        _, features, offsets = points
        # The map of an edge, (neighbour - point, point), is a sum of two maps that run once for each point.
        zeros = torch.zeros_like(features)
        of_neighbour = self.linear(torch.cat([features, zeros], dim=2))
        of_point = self.linear(torch.cat([-features, features], dim=2))
        edges = gather_points(of_neighbour, _similar(features, self.neighbours, offsets)) + of_point[:, :, None]
        normalised = self.norm(edges.flatten(0, 2)).view_as(edges)
        return points.with_features(nn.functional.leaky_relu(torch.max(normalised, dim=2).values, SLOPE))
