"""PointNet++ with single-scale grouping (Qi et al., NeurIPS 2017)."""

from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, PointChannels, PositiveAmount, Size
from expt.models.inputs import point_inputs
from expt.nn import GlobalPooling, Points, SetAbstraction, dense_head


@records_arguments
class PointNet2(nn.Module):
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
        inputs = point_inputs(pos, x, self.in_channels, offsets)
        points = self.blocks[1](self.blocks[0](Points(inputs[..., :3], inputs[..., 3:], offsets)))
        logits: Tensor = self.head(self.pool(points))
        return logits
