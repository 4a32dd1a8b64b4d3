"""ResNet (He et al., CVPR 2016), with timm's parameter names."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from expt._base.constructors import records_arguments
from expt._base.validation import ClassCount, FractionBelowOne, LayerCount, Size
from expt.errors import ConfigError
from expt.models.bases import channels_last, check_images


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    """A residual block. `layers` holds the outputs, kernel size and stride of conv1, conv2 and so on."""

    def __init__(self, inputs: int, layers: Sequence[tuple[int, int, int]], stride: int) -> None:
        super().__init__()
        self.depth, self.outputs = len(layers), inputs
        for number, (outputs, size, own_stride) in enumerate(layers, 1):
            self.add_module(f"conv{number}", _convolution(self.outputs, outputs, size, own_stride))
            self.add_module(f"bn{number}", norm := nn.BatchNorm2d(outputs))
            self.outputs = outputs
        nn.init.zeros_(norm.weight)  # the block starts as its shortcut
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(_convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x)
        for number in range(1, self.depth + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x.relu() if number > 1 else x))
        return torch.relu(x + shortcut)


@records_arguments
class ResNet(nn.Module):
    """ResNet, a classifier of images, with timm's parameter names (He et al., 2016). By default it is ResNet-18.

    Args:
        num_classes: How many scores it gives. In a config, the data supplies it unless you do.
        in_channels: The channels of an image. In a config, the data supplies it unless you do.
        depths: The number of blocks in each stage.
        block: `basic` has two convolutions. `bottleneck` has three, as in ResNet-50.
        width: The channels of the first stage. Each further stage doubles them.
        stem: `imagenet` first shrinks the image fourfold. `small` keeps the resolution, for tiny images.
        dropout: The share of the channels that is dropped in training before the last layer.

    Raises:
        ConfigError: `depths` is empty.
    """

    def __init__(
        self,
        num_classes: ClassCount,
        in_channels: Size = 3,
        depths: Sequence[LayerCount] = (2, 2, 2, 2),
        block: Literal["basic", "bottleneck"] = "basic",
        width: Size = 64,
        stem: Literal["imagenet", "small"] = "imagenet",
        dropout: FractionBelowOne = 0.0,
    ) -> None:
        super().__init__()
        if not depths:
            raise ConfigError("depths needs at least one stage.")
        self.in_channels, self.stages = in_channels, len(depths)
        self.conv1 = _convolution(in_channels, width, *((7, 2) if stem == "imagenet" else (3, 1)))
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if stem == "imagenet" else nn.Identity()
        channels = width
        for stage, depth in enumerate(depths):
            blocks, inner = [], width * 2**stage
            for stride in [2 if stage else 1] + [1] * (depth - 1):
                basic = [(inner, 3, stride), (inner, 3, 1)]
                bottleneck = [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
                blocks.append(_Block(channels, basic if block == "basic" else bottleneck, stride))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Score each image.

        Args:
            x: Images, as (images, in_channels, height, width).

        Returns:
            Logits of shape (images, num_classes).

        Raises:
            DataError: The input does not have that shape.
        """
        check_images(x, self.in_channels)
        # Channels last is faster. It is set after the stem, because one input channel has no layout.
        x = self.maxpool(self.bn1(channels_last(self.conv1(x))).relu())
        for stage in range(self.stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        logits: Tensor = self.fc(self.dropout(x.mean(dim=(2, 3))))
        return logits
