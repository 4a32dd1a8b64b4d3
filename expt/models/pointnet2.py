"""PointNet++ with single-scale grouping (Qi et al., NeurIPS 2017)."""

from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, PositiveAmount, Size
from expt.models.inputs import point_inputs
from expt.nn import GlobalPooling, Points, SetAbstraction, dense_head
from expt.nn.points import PointChannels


@records_arguments
class PointNet2(nn.Module):
    """PointNet++, a classifier of point clouds that pools balls of points at two levels (Qi et al., 2017).

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        centres: The most points that each of the two levels keeps.
        radii: The radius of the balls at each level, in the clouds' units.
        neighbours: The most points that are taken from a ball at each level.
        dropout: The share of the head's hidden channels that is dropped in training.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        centres: tuple[Size, Size] = (512, 128),
        radii: tuple[PositiveAmount, PositiveAmount] = (0.2, 0.4),
        neighbours: tuple[Size, Size] = (32, 64),
        dropout: FractionBelowOne = 0.5,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        widths = [in_channels - 3, 64, 64, 128], [128, 128, 128, 256]
        self.blocks = nn.ModuleList(
            SetAbstraction(widths[at], radii[at], neighbours[at], centres=centres[at], scale_offsets=False)
            for at in range(2)
        )
        self.pool = GlobalPooling([256, 256, 512, 1024], with_pos=True)
        self.head = dense_head([1024, 512, 256], num_classes, dropout)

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
        points = self.blocks[1](self.blocks[0](Points(inputs[..., :3], inputs[..., 3:], offsets)))
        logits: Tensor = self.head(self.pool(points))
        return logits
