"""Point Transformer V3 (Wu et al., CVPR 2024)."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import (
    ClassCount,
    Fraction,
    FractionBelowOne,
    LayerCount,
    PositiveAmount,
    Size,
    check_value,
)
from expt.errors import ConfigError
from expt.models.ptv3_layers import Backbone, Variant
from expt.models.voxel_segmenter import Coordinates, FeatureNumber, VoxelSegmenter
from expt.nn import Voxels
from expt.nn.points import PointChannels


@records_arguments
class PointTransformerV3(VoxelSegmenter):
    """Point Transformer V3, which gives scores for each point by attention among voxels (Wu et al., 2024).

    A voxel's input is the mean of its points' inputs, and they all get its scores.

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The three coordinates plus the number of features. In a config, the data supplies it unless you do.
        voxel_size: The edge of a voxel, in the clouds' units. None is a 256th of `window`, or without one 0.03.
        window: The edge of a survey's windows. It only sets the default of `voxel_size`.
        coordinates: What the first three inputs are. `within_voxel` is a point's place in its voxel, `absolute` its
            coordinates, and `none` leaves them out.
        feature_order: Which features follow the coordinates, by their numbers from 0. None is all of them.
        variant: Which of Pointcept's versions to compute: `m1`, the earlier `v1.5.1`, or the `m2` of Sonata and
            Concerto. The first two have equal keys. None computes as `m1`, and refuses to load a file that does not say
            which it is.
        widths: The channels of the encoder's levels, the finest first. The decoder has one level fewer.
        depths: The number of blocks in each level of the encoder.
        decoder_widths: The channels of the decoder's levels, the finest first.
        decoder_depths: The number of blocks in each level of the decoder.
        head_width: The channels of each head of attention.
        patch_size: How many voxels attend to each other.
        relative_positions: Whether attention has a learned bias by the voxels' distances.
        drop_path: How often, in training, a voxel skips a branch of the deepest blocks.
        norm_momentum: The momentum of the batch norms' running statistics. Pointcept's 0.01 lags in a short run.

    Raises:
        ConfigError: The lists disagree on the number of levels, or a width is no multiple of `head_width`.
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
        self.backbone = Backbone(self.voxel_channels, variant, *sizes, relative_positions, drop_path, norm_momentum)
        self.seg_head = nn.Linear(decoder_widths[0], num_classes)

    def score(self, x: Tensor, voxels: Voxels, to_points: Callable[[Tensor], Tensor]) -> Tensor:
        scores: Tensor = self.seg_head(to_points(self.backbone(x, voxels)))
        return scores
