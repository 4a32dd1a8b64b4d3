"""PointNet++ with single-scale grouping (Qi et al., NeurIPS 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, PointChannels, PositiveAmount, Size
from expt.models.inputs import point_inputs, sample_centres
from expt.models.layers import SharedMLP, dense_head
from expt.ops import gather_points


class _SetAbstraction(nn.Module):
    def __init__(self, centres: int, radius: float, neighbours: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.centres, self.radius, self.neighbours = centres, radius, neighbours
        self.mlp = SharedMLP(widths)

    def forward(
        self, pos: Tensor, features: Tensor | None, offsets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        chosen, ends = sample_centres(pos, offsets, most=self.centres)
        centres = gather_points(pos, chosen)
        pooled = self.mlp.max_over_balls(pos, features, centres, self.radius, self.neighbours, 1.0, offsets, ends)
        return centres, pooled.relu(), ends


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
        widths = [in_channels, 64, 64, 128], [3 + 128, 128, 128, 256]
        self.blocks = nn.ModuleList(map(_SetAbstraction, centres, radii, neighbours, widths))
        self.pool = SharedMLP([3 + 256, 256, 512, 1024])
        self.head = dense_head([1024, 512, 256], num_classes, dropout)

    def forward(self, pos: Tensor, x: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        inputs = point_inputs(pos, x, self.in_channels, offsets)
        features = inputs[..., 3:] if self.in_channels > 3 else None
        pos, pooled, offsets = self.blocks[1](*self.blocks[0](inputs[..., :3], features, offsets))
        logits: Tensor = self.head(self.pool.max_over_clouds(torch.cat([pos, pooled], dim=2), offsets).relu())
        return logits
