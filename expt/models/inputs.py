"""What the networks ask of their input."""

import torch
from torch import Tensor

from expt.errors import DataError


def point_inputs(pos: Tensor, x: Tensor | None, in_channels: int, offsets: Tensor | None = None) -> Tensor:
    """Check coordinates and features, and put them side by side. Features may also be further columns of `pos`."""
    inputs = pos if x is None else torch.cat([pos, x], dim=-1)
    if inputs.ndim != (3 if offsets is None else 2) or inputs.shape[-1] != in_channels:
        shape = f"(clouds, points, {in_channels})" if offsets is None else f"(points, {in_channels}) with offsets"
        raise DataError(
            f"This point network takes batches of shape {shape}, but the data gives "
            f"{tuple(inputs.shape)}. Choose a model that fits the data, or set model.in_channels."
        )
    return inputs if offsets is None else inputs[None]


def check_images(x: Tensor, in_channels: int) -> None:
    if x.ndim != 4 or x.shape[1] != in_channels:
        raise DataError(
            f"This image network takes batches of shape (images, {in_channels}, height, width), but the data gives "
            f"{tuple(x.shape)}. Choose a model that fits the data, or set model.in_channels."
        )


def channels_last(maps: Tensor) -> Tensor:
    """Give images the layout in which convolutions are fastest, but on Apple's GPUs, where it is reported to fail."""
    return maps if maps.device.type == "mps" else maps.contiguous(memory_format=torch.channels_last)
