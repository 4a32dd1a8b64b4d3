"""A segmenter for airborne LiDAR, which labels every point from its heights above surfaces fitted to the scan."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, PositiveAmount, Size
from expt.errors import ConfigError, DataError
from expt.models.inputs import channels_last, point_inputs
from expt.models.terrain import BLOCK, ENVELOPES, Raster, envelopes, fit_planes, is_supported
from expt.nn.points import PointChannels, for_each_point

_MOST_CELLS = 1024  # along an edge
_HIGHEST = 1e4  # metres from the window's middle; only strays lie beyond


class _PointLinear(nn.Linear):
    """A linear layer on (channels, points), where each channel is contiguous for the raster."""

    has_channels_first = True  # which embeddings need to know

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias[:, None], self.weight, x)


def _point_mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for pair in itertools.pairwise(widths) for m in (_PointLinear(*pair), nn.ReLU(True))))


def _convolutions(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for pair in pairs for m in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU(True))))


def _doubled(maps: Tensor) -> Tensor:
    doubled: Tensor = functional.interpolate(maps, scale_factor=2.0, mode="bilinear")
    return doubled


def _halved(maps: Tensor) -> Tensor:
    """Halve maps by overlapping means, which change less than maxima or strides when points move against the grid."""
    return functional.avg_pool2d(maps, 4, stride=2, padding=1)


class _Context(nn.Module):
    """Pools the points' features in pillars, as PointPillars does (Lang et al., 2019), and runs a U-Net over those."""

    prefers_cpu_to_mps = True

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList([_convolutions(channels + 1, widths[0])])
        self.down.extend(_convolutions(fine, coarse, coarse) for fine, coarse in itertools.pairwise(widths))
        self.across = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in itertools.pairwise(widths))
        self.up = nn.ModuleList(_convolutions(width, width) for width in widths[:-1])
        self.out = nn.Conv2d(widths[0], channels, 1)

    def forward(self, raster: Raster, features: Tensor, weight: Tensor) -> Tensor:
        sums = raster.sum(torch.cat([features * weight, weight[None]]))
        maps = _halved(channels_last(sums))
        levels = [self.down[0](maps / (maps[:, -1:] + 0.03))]
        for down in self.down[1:]:
            levels.append(down(_halved(levels[-1])))
        maps = levels.pop()
        for across, up in zip(self.across[::-1], self.up[::-1], strict=True):
            maps = levels.pop() + _doubled(across(maps))
            maps = maps + up(maps)
        return raster.coarser().bilinear(self.out(maps))


def _squashed(heights: Tensor) -> Tensor:
    """Compress heights so that centimetres count near a surface, and nothing counts beyond 60 m."""
    return 0.4 * heights.sign() * (1 + 20 * heights.abs().clamp(max=60)).log()


def _heights(raster: Raster, z: Tensor, planes: Sequence[Tensor]) -> Tensor:
    return z - raster.bilinear(torch.cat([plane[:, :1] for plane in planes], dim=1))


def _shape(plane: Tensor) -> Tensor:
    """Describe a plane by its slope, roughness and support, each of about unit size."""
    _, slope, variance, support = plane.unbind(1)
    logarithms = [0.4 * (slope + 0.01).log() + 1, 0.3 * (variance + 2e-3).log() + 1, 0.4 * (support + 0.1).log() - 0.5]
    return torch.stack(logarithms, dim=1)


@records_arguments
class TerrainNet(nn.Module):
    """A network for airborne LiDAR, which gives scores for each point of a window in metres.

    Each point is described by its heights above the scan's envelopes, and a U-Net adds what lies around it. From that
    the network weighs how much the point counts as terrain, fits the terrain, and labels the point by its height above
    it. It sees only differences of height, and its cost is linear in the points.

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        window: The edge of the square around x = y = 0 that holds the points, in metres.
        cell: The edge of the finest grid's cells, in metres. The U-Net starts at twice that.
        width: The channels of each point.
        widths: Channels of the U-Net's levels, each with cells twice as wide as the one before.

    Raises:
        ConfigError: `widths` is empty, or the window needs more than 1,024 cells along its edge.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        window: PositiveAmount = 64.0,
        cell: PositiveAmount = 0.5,
        width: Size = 32,
        widths: Sequence[Size] = (24, 32, 48, 64),
    ) -> None:
        super().__init__()
        if not widths:
            raise ConfigError("model.widths needs a width for at least one level, such as [24,32,48,64].")
        coarsest = max(BLOCK, 2 ** len(widths))
        self.in_channels, self.cell, self.side = in_channels, cell, coarsest * math.ceil(window / cell / coarsest)
        if self.side > _MOST_CELLS:
            raise ConfigError(
                f"A window of {window:g} needs {self.side} cells of {cell:g} along its edge, and the most is "
                f"{_MOST_CELLS}. Lower data.window, raise model.cell, or give model.widths fewer levels."
            )
        self.pooled = (width + 1) // 2
        self.stem = _point_mlp(ENVELOPES + 8 + in_channels - 3, width, width)
        self.context = _Context(self.pooled, widths)
        self.mix = _point_mlp(width + self.pooled, width)
        self.terrain_weight, self.from_terrain = _PointLinear(width, 1), _PointLinear(9, width)
        self.head = nn.Sequential(*_point_mlp(width, width, width), _PointLinear(width, num_classes))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, a=0.6)
                nn.init.zeros_(layer.bias)
        with torch.no_grad():  # it starts from the terrain that the envelopes suggest, with no class preferred
            self.terrain_weight.weight.mul_(0.01)
            self.head[-1].get_parameter("weight").mul_(0.01)

    def forward(self, pos: Tensor, x: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """Score each point.

        Args:
            pos: The coordinates, as (clouds, points, 3). With `offsets`, the points of all clouds as (points, 3).
            x: The features, shaped like `pos` but with `in_channels - 3` columns. None if there are none.
            offsets: For clouds of varying size, where each one ends in `pos`, as (clouds,).

        Returns:
            Logits of shape (clouds, points, num_classes), or (points, num_classes) with `offsets`.

        Raises:
            DataError: The input does not have that shape, or a point is not finite or lies outside the window.
        """
        if torch.is_autocast_enabled(pos.device.type):  # half precision cannot hold centimetres across a window
            with torch.autocast(pos.device.type, enabled=False):
                return self.forward(pos.float(), None if x is None else x.float(), offsets)
        inputs = point_inputs(pos, x, self.in_channels, offsets)
        clouds = inputs.shape[0] if offsets is None else offsets.shape[0]
        cloud = for_each_point(torch.arange(clouds, device=pos.device)[:, None], inputs.shape[1], offsets).flatten()
        columns = inputs.flatten(0, 1).T.contiguous()
        self._check_fit(columns[:3])
        raster = Raster(columns[:2], cloud, clouds, self.side, self.cell)
        scores = self._scores(raster, torch.cat([columns[:2], columns[2:3].clamp(-_HIGHEST, _HIGHEST)]), columns[3:])
        return scores.T.contiguous().view(*pos.shape[:-1], -1)

    def _check_fit(self, pos: Tensor) -> None:
        if torch.compiler.is_compiling() or pos.is_meta or not pos.numel():
            return
        if not pos.isfinite().all():
            raise DataError("A point has a coordinate that is not finite. Remove such points.")
        if (reach := float(pos[:2].detach().abs().max())) > (self.side / 2 + 1) * self.cell:
            raise DataError(
                f"TerrainNet sees a square of {self.side * self.cell:g} around x = y = 0, but a point lies {reach:.4g} "
                "from its middle. Use data=lidar, end the transforms with CropWindow, or raise model.window."
            )

    def _scores(self, raster: Raster, pos: Tensor, x: Tensor) -> Tensor:
        z, kept = pos[2], is_supported(raster, pos[2])
        counted, heights = kept.to(z.dtype), z - raster.bilinear(envelopes(raster, z, kept))
        off_ground = 4 * heights[2].clamp(0, 3) + heights[4].clamp(0, 3)  # by a middling and a wide opening
        low = fit_planes(raster, pos, counted * (-off_ground).exp(), (6, 1.6))
        (middle,) = fit_planes(raster, pos, counted, (1,))
        shapes = raster.bilinear(torch.cat([_shape(middle), _shape(low[1])[:, :2]], dim=1))
        features = self.stem(torch.cat([_squashed(heights), _squashed(_heights(raster, z, [*low, middle])), shapes, x]))
        features = self.mix(torch.cat([features, self.context(raster, features[: self.pooled], counted)]))

        # As in robust interpolation (Kraus and Pfeifer, 1998), but the weights are learned, from the final loss alone.
        weight = (2 * self.terrain_weight(features)[0] - 0.5 * off_ground).clamp(min=-15)
        terrain = fit_planes(raster, pos, counted / (1 + (-weight).exp()), (6, 2.2, 0.9))
        heights = _heights(raster, z, terrain)
        near, shrubs = (6 * heights[1:]).tanh(), 2 * (2 * heights[1:2] - 3).tanh()
        described = torch.cat([_squashed(heights), near, shrubs, raster.bilinear(_shape(terrain[2]))])
        scores: Tensor = self.head(features + self.from_terrain(described))
        return scores
