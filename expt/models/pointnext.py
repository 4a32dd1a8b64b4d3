"""PointNeXt (Qian et al., NeurIPS 2022), for classification and for segmentation."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, cast

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.limits import MOST_FACTOR, MOST_LAYERS, MOST_STAGES
from expt._base.validation import ClassCount, FractionBelowOne, PositiveAmount, Range, Size
from expt.errors import ConfigError
from expt.models.bases import PointChannels, PointNetwork
from expt.nn import FeaturePropagation, GlobalPooling, InvertedResidual, Points, SetAbstraction, SharedMLP, dense_head
from expt.nn.points import max_of_each

Depths = Sequence[Annotated[int, Range(at_least=0, limit=MOST_LAYERS)]] | None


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


class _Encoder(PointNetwork):
    """The stem and the stages, which the classifier and the segmenter share.

    Args:
        width: The channels before the first stage. Each stage doubles them.
        stages: How many times the points are thinned.
        radius: The radius of the first stage's balls, in the clouds' units.
        radius_growth: What each further stage multiplies the radius by.
        neighbours: The most points that are taken from a ball.
        dropout: The share of the head's hidden channels that is dropped in training.
        depths: The number of inverted-residual blocks in each stage. None gives the blocks of the S size instead.
        stride: Each stage keeps one point in so many.

    Raises:
        ConfigError: `depths` does not have one entry for each stage.
    """

    def _add_encoder(
        self, width: int, stages: int, depths: Depths, stride: int, radius: float, growth: float, neighbours: int
    ) -> None:
        if depths is not None and len(depths) != stages:
            raise ConfigError(f"depths has {len(depths)} entries. Give one for each of the {stages} stages.")
        self.stem, self.blocks = nn.Linear(self.in_channels, width), nn.ModuleList()
        for stage, depth in enumerate(depths or [0] * stages):
            radii = [radius * growth**stage] + [radius * growth ** (stage + 1)] * depth
            self.blocks.append(_Stage(width * 2**stage, stride, radii, neighbours, is_deep=depths is not None))


@records_arguments
class PointNeXt(_Encoder):
    """PointNeXt, a classifier of point clouds (Qian et al., 2022). By default it is PointNeXt-S.

    Args:
        initial_values: How the S size's weights start. `geometric` learns faster, and `torch` is the paper's way. The
            other sizes always start as in the paper.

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
        depths: Depths = None,
        stride: Size = 2,
        initial_values: Literal["geometric", "torch"] = "geometric",
    ) -> None:
        super().__init__(in_channels)
        self._add_encoder(width, stages, depths, stride, radius, radius_growth, neighbours)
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

    def _score(self, points: Points) -> Tensor:
        points = points.with_features(self.stem(points.features))
        for block in self.blocks:
            points = block(points)
        return cast(Tensor, self.head(self.pool(points)))


@records_arguments
class PointNeXtSegmenter(_Encoder):
    """PointNeXt with a decoder, which gives scores for each point of a cloud (Qian et al., 2022).

    Args:
        global_context: Whether the decoder also sees the maximum over the whole cloud, which tells what object it is.
            It suits whole objects, not cropped scenes.
    """

    _is_segmenter = True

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
        depths: Depths = None,
        stride: Size = 4,
        global_context: bool = False,
    ) -> None:
        super().__init__(in_channels)
        self._add_encoder(width, stages, depths, stride, radius, radius_growth, neighbours)
        self.global_context, self.decoder = global_context, nn.ModuleList()
        for stage in reversed(range(stages)):
            own = width * 2**stage
            coarser = 4 * own if global_context and stage == stages - 1 else 2 * own
            self.decoder.append(FeaturePropagation([own + coarser, own, own]))
        self.head = dense_head([width, width], num_classes, dropout)

    def _score(self, points: Points) -> Tensor:
        levels = [points.with_features(self.stem(points.features))]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        coarse = levels.pop()
        if self.global_context:
            context = coarse.for_each_point(max_of_each(coarse.features, coarse.offsets))
            coarse = coarse.with_features(torch.cat([coarse.features, context], dim=2))
        for propagation, fine in zip(self.decoder, reversed(levels), strict=True):
            coarse = propagation(coarse, fine)
        return cast(Tensor, self.head(coarse.features.flatten(0, 1)))
