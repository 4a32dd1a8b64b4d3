"""PointNeXt (Qian et al., NeurIPS 2022), for classification and for segmentation."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.limits import MOST_FACTOR, MOST_LAYERS, MOST_STAGES
from expt._base.validation import ClassCount, FractionBelowOne, PositiveAmount, Range, Size
from expt.errors import ConfigError
from expt.models.bases import point_inputs
from expt.nn import FeaturePropagation, GlobalPooling, InvertedResidual, Points, SetAbstraction, SharedMLP, dense_head
from expt.nn.points import PointChannels, max_of_each


class _Stage(SetAbstraction):
    """Thins the points by `stride` and doubles the width. Residual blocks, if there are any, follow."""

    def __init__(self, width: int, stride: int, radii: Sequence[float], neighbours: int, is_deep: bool) -> None:
        widths = [width, 2 * width] if is_deep else [width, width, 2 * width]
        super().__init__(widths, radii[0], neighbours, stride=stride, residual=not is_deep)
        self.residuals = nn.ModuleList(InvertedResidual(2 * width, radius, neighbours) for radius in radii[1:])

    def forward(self, points: Points) -> Points:
        points = super().forward(points)
        for residual in self.residuals:
            points = residual(points)
        return points


def _encoder(
    width: int, stages: int, depths: Sequence[int] | None, stride: int, radius: float, growth: float, neighbours: int
) -> nn.ModuleList:
    if depths is not None and len(depths) != stages:
        raise ConfigError(f"depths has {len(depths)} entries. Give one for each of the {stages} stages.")
    blocks = nn.ModuleList()
    for stage, depth in enumerate(depths or [0] * stages):
        radii = [radius * growth**stage] + [radius * growth ** (stage + 1)] * depth
        blocks.append(_Stage(width * 2**stage, stride, radii, neighbours, is_deep=depths is not None))
    return blocks


@records_arguments
class PointNeXt(nn.Module):
    """PointNeXt, a classifier of point clouds (Qian et al., 2022). By default it is PointNeXt-S.

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        width: The channels before the first stage. Each stage doubles them.
        stages: How many times the points are thinned.
        radius: The radius of the first stage's balls, in the clouds' units.
        radius_growth: What each further stage multiplies the radius by.
        neighbours: The most points that are taken from a ball.
        dropout: The share of the head's hidden channels that is dropped in training.
        depths: The number of inverted-residual blocks in each stage. None gives the blocks of the S size instead.
        stride: Each stage keeps one point in so many.
        initial_values: How the S size's weights start. `geometric` learns faster, and `torch` is the paper's way. The
            other sizes always start as in the paper.

    Raises:
        ConfigError: `depths` does not have one entry for each stage.

    Example:
        logits = expt.models.PointNeXt(num_classes=10)(torch.rand(2, 256, 3))  # (2, 10)
    """

    unchecked_arguments = ("initial_values",)  # loaded weights replace them

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        width: Size = 32,
        stages: Annotated[int, Range(at_least=0, limit=MOST_STAGES)] = 4,
        radius: PositiveAmount = 0.15,
        radius_growth: Annotated[float, Range(at_least=1 / MOST_FACTOR, limit=MOST_FACTOR)] = 1.5,
        neighbours: Size = 32,
        dropout: FractionBelowOne = 0.5,
        depths: Sequence[Annotated[int, Range(at_least=0, limit=MOST_LAYERS)]] | None = None,
        stride: Size = 2,
        initial_values: Literal["geometric", "torch"] = "geometric",
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.stem = nn.Linear(in_channels, width)
        self.blocks = _encoder(width, stages, depths, stride, radius, radius_growth, neighbours)
        width *= 2**stages
        self.pool = GlobalPooling([width, width, width], with_pos=True)
        self.head = dense_head([width, 512, 256], num_classes, dropout)
        if depths is None and initial_values == "geometric":
            self._start_from_geometry()

    @torch.no_grad()
    def _start_from_geometry(self) -> None:
        """Strengthen the coordinates, which under torch's initial values the features drown for hundreds of steps."""
        for mlp in self.modules():
            if isinstance(mlp, SharedMLP):
                weight = mlp.get_parameter("linears.0.weight")
                weight[:, :3] *= math.sqrt((weight.shape[1] - 3) / 3)
        for block in self.blocks:
            # The skip path has no norm, and would carry the maxima's large mean from block to block.
            block.get_parameter("skip.weight").zero_()
            block.get_parameter("skip.bias").zero_()
            block.get_parameter("mlp.norms.1.bias").fill_(-1.0)
            block.get_buffer("mlp.norms.1.running_mean").fill_(-1.0)  # or, untrained, it would evaluate to all zeros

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
        level = Points(inputs[..., :3], self.stem(inputs), offsets)
        for block in self.blocks:
            level = block(level)
        logits: Tensor = self.head(self.pool(level))
        return logits


@records_arguments
class PointNeXtSegmenter(nn.Module):
    """PointNeXt with a decoder, which gives scores for each point of a cloud (Qian et al., 2022).

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        width: The channels before the first stage. Each stage doubles them.
        stages: How many times the points are thinned.
        radius: The radius of the first stage's balls, in the clouds' units.
        radius_growth: What each further stage multiplies the radius by.
        neighbours: The most points that are taken from a ball.
        dropout: The share of the head's hidden channels that is dropped in training.
        depths: The number of inverted-residual blocks in each stage. None gives the blocks of the S size instead.
        stride: Each stage keeps one point in so many.
        global_context: Whether the decoder also sees the maximum over the whole cloud, which tells what object it is.
            It suits whole objects, not cropped scenes.

    Raises:
        ConfigError: `depths` does not have one entry for each stage.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        width: Size = 32,
        stages: Annotated[int, Range(at_least=1, limit=MOST_STAGES)] = 4,
        radius: PositiveAmount = 0.1,
        radius_growth: Annotated[float, Range(at_least=1 / MOST_FACTOR, limit=MOST_FACTOR)] = 2.0,
        neighbours: Size = 32,
        dropout: FractionBelowOne = 0.5,
        depths: Sequence[Annotated[int, Range(at_least=0, limit=MOST_LAYERS)]] | None = None,
        stride: Size = 4,
        global_context: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.global_context = in_channels, global_context
        self.stem = nn.Linear(in_channels, width)
        self.blocks = _encoder(width, stages, depths, stride, radius, radius_growth, neighbours)
        self.decoder = nn.ModuleList()
        for stage in reversed(range(stages)):
            own = width * 2**stage
            coarser = 4 * own if global_context and stage == stages - 1 else 2 * own
            self.decoder.append(FeaturePropagation([own + coarser, own, own]))
        self.head = dense_head([width, width], num_classes, dropout)

    def forward(self, pos: Tensor, x: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """Score each point.

        Args:
            pos: The coordinates, as (clouds, points, 3). With `offsets`, the points of all clouds as (points, 3).
            x: The features, shaped like `pos` but with `in_channels - 3` columns. None if there are none.
            offsets: For clouds of varying size, where each one ends in `pos`, as (clouds,).

        Returns:
            Logits of shape (clouds, points, num_classes), or (points, num_classes) with `offsets`.

        Raises:
            DataError: The input does not have that shape.
        """
        inputs = point_inputs(pos, x, self.in_channels, offsets)
        levels = [Points(inputs[..., :3], self.stem(inputs), offsets)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        coarse = levels.pop()
        if self.global_context:
            context = coarse.for_each_point(max_of_each(coarse.features, coarse.offsets))
            coarse = coarse.with_features(torch.cat([coarse.features, context], dim=2))
        for propagation, fine in zip(self.decoder, reversed(levels), strict=True):
            coarse = propagation(coarse, fine)
        logits: Tensor = self.head(coarse.features.flatten(0, 1))
        return logits.view(*pos.shape[:-1], -1)
