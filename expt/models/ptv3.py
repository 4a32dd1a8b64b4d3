"""Point Transformer V3 (Wu et al., CVPR 2024)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import (
    ClassCount,
    Fraction,
    FractionBelowOne,
    LayerCount,
    PointChannels,
    PositiveAmount,
    Size,
    check_value,
)
from expt.errors import ConfigError
from expt.models.ptv3_layers import Backbone, Variant
from expt.models.voxel_segmenter import Coordinates, FeatureNumber, VoxelSegmenter
from expt.nn import Voxels


@records_arguments
class PointTransformerV3(VoxelSegmenter):
    """Scores for each point: (clouds, points, classes), or (points, classes) with `offsets`.

    Args:
        num_classes: How many scores each point gets.
        in_channels: Three coordinates, and any features.
        voxel_size: In the clouds' units. None is a 256th of `window`, or without one 0.03.
        window: The edge of a survey's windows.
        coordinates: The first three inputs: a point's place within its voxel, its coordinates, or none.
        feature_order: Which features follow those, by their numbers from 0. None is all.
        variant: Pointcept's `m1` of today, that of its `v1.5.1`, or the `m2` of Sonata and Concerto. The first two have
            equal keys. None computes as `m1`, and refuses to load a file that does not say which it is.
        widths: Channels of the encoder's levels, the finest first.
        depths: Blocks in each of those.
        decoder_widths: Channels of the decoder's levels, the finest first. It has one fewer.
        decoder_depths: Blocks in each of those.
        head_width: Channels of each head of attention.
        patch_size: How many voxels attend to each other.
        relative_positions: Whether attention has a learned bias by the voxels' distances.
        drop_path: How often the deepest blocks' branches are left out for a voxel.
        norm_momentum: Of the batch norms' running statistics. Pointcept's 0.01 lags in a short run.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: PointChannels = 3,
        voxel_size: PositiveAmount | None = None,
        window: PositiveAmount | None = None,
        coordinates: Coordinates = "within_voxel",
        feature_order: Sequence[FeatureNumber] | None = None,
        variant: Variant | None = None,
        widths: Sequence[Size] = (32, 64, 128, 256, 512),
        depths: Sequence[LayerCount] = (2, 2, 2, 6, 2),
        decoder_widths: Sequence[Size] = (64, 64, 128, 256),
        decoder_depths: Sequence[LayerCount] = (2, 2, 2, 2),
        head_width: Size = 16,
        patch_size: Size = 1024,
        relative_positions: bool = False,
        drop_path: FractionBelowOne = 0.3,
        norm_momentum: Fraction = 0.1,
    ) -> None:
        super().__init__(in_channels, voxel_size, window, coordinates, feature_order)
        check_value("variant", variant, Variant | None)
        if not len(widths) - 1 == len(depths) - 1 == len(decoder_widths) == len(decoder_depths) > 0:
            raise ConfigError(
                "model.widths and depths need an entry for each level, of at least two, and model.decoder_widths and "
                "decoder_depths one fewer."
            )
        if odd := [width for width in (*widths, *decoder_widths) if width % head_width]:
            raise ConfigError(f"A width of {odd[0]} does not divide into heads of model.head_width={head_width}.")
        self.variant, self.relative_positions = variant, relative_positions
        sizes = widths, depths, decoder_widths, decoder_depths, head_width, patch_size
        self.backbone = Backbone(
            self.voxel_channels, variant or "m1", *sizes, relative_positions, drop_path, norm_momentum
        )
        self.seg_head = nn.Linear(decoder_widths[0], num_classes)

    def score(self, x: Tensor, voxels: Voxels, to_points: Callable[[Tensor], Tensor]) -> Tensor:
        scores: Tensor = self.seg_head(to_points(self.backbone(x, voxels)))
        return scores

    def check_pretrained(self, keys: Collection[str], trained_as: Mapping[str, Any] | None) -> list[str]:
        """Refuses weights that would fit, but might have been trained for other arithmetic."""
        is_m2, own = "backbone.embedding.stem.linear.weight" in keys, self.backbone.variant
        theirs = (trained_as.get("variant") or "m1") if trained_as is not None else "m2" if is_m2 else None
        if theirs not in (None, own):
            raise ConfigError(f"The weights are of PTv3's variant {theirs}, not {own}. Set model.variant={theirs}.")
        if theirs is None and (self.variant is None or (own == "m2" and "backbone.embedding.stem.conv.weight" in keys)):
            raise ConfigError(
                "The weights fit two variants of Point Transformer V3, which have equal keys and compute different "
                "things. Set model.variant=v1.5.1 for Pointcept's released weights and others from up to that version, "
                "or model.variant=m1 for those trained with today's Pointcept or with expt's default."
            )
        if not self.relative_positions and any(key.endswith(".rpe_table") for key in keys):
            raise ConfigError(
                "The weights have relative positions. Set model.relative_positions=true, and the model.patch_size that "
                "they were trained with: 128 for the released S3DIS model."
            )
        return super().check_pretrained(keys, trained_as)
