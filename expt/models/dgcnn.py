"""DGCNN (Wang et al., ACM Transactions on Graphics 2019)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, Size
from expt.errors import ConfigError
from expt.models.inputs import point_inputs
from expt.nn import EdgeConvolution, Points, SharedMLP, dense_head
from expt.nn.edges import SLOPE
from expt.nn.points import PointChannels, each_cloud


@records_arguments
class DGCNN(nn.Module):
    """DGCNN, a classifier of point clouds that convolves over each point's most similar points (Wang et al., 2019).

    Each layer compares all pairs of a cloud's points, so its time grows with the square of their number.

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        widths: The channels of each edge convolution.
        global_width: The channels of each point before the cloud is pooled.
        neighbours: How many nearest points in feature space each point is joined with.
        dropout: The share of the head's hidden channels that is dropped in training.

    Raises:
        ConfigError: `widths` is empty.
    """

    onnx_tolerance = 2e-2  # rounding decides which of two equally near features is a neighbour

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
        self.blocks = nn.ModuleList(EdgeConvolution(a, b, neighbours) for a, b in pairwise([in_channels, *widths]))
        self.embedding = SharedMLP([sum(widths), global_width])
        self.head = dense_head([2 * global_width, 512, 256], num_classes, dropout, lambda: nn.LeakyReLU(SLOPE))

    def forward(self, pos: Tensor, x: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """Score each cloud.

        Args:
            pos: The coordinates, as (clouds, points, 3). With `offsets`, the points of all clouds as (points, 3).
            x: The features, shaped like `pos` but with `in_channels - 3` columns. None if there are none.
            offsets: For clouds of varying size, where each one ends in `pos`, as (clouds,).

        Returns:
            Logits of shape (clouds, num_classes).

        Raises:
            DataError: The input does not have that shape.
        """
        inputs = point_inputs(pos, x, self.in_channels, offsets)
        levels = [Points(inputs[..., :3], inputs, offsets)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        features = self.embedding(torch.cat([level.features for level in levels[1:]], dim=2))
        features = nn.functional.leaky_relu(features, SLOPE)
        clouds = [features] if offsets is None else each_cloud(features, offsets)
        pooled = torch.cat([torch.cat([torch.max(cloud, dim=1).values, cloud.mean(dim=1)], dim=1) for cloud in clouds])
        logits: Tensor = self.head(pooled)
        return logits
