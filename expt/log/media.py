"""Images, histograms and text from callbacks, as plain data that a checkpoint can hold until they are written."""

import io
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from expt.dist.shards import unsharded
from expt.errors import ConfigError

Media = dict[str, Any]  # with one of the keys `pixels`, `counts` and `text`
_BINS = 64
_CHANNELS = (1, 3, 4)


def _as_tensor(values: Any) -> Tensor:
    return unsharded(values).detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _as_grid(images: Tensor) -> Tensor:
    """Lay (images, height, width, channels) out as one picture."""
    across = math.ceil(math.sqrt(len(images)))
    tiles: Tensor = torch.nn.functional.pad(images, (0, 0, 0, 1, 0, 1, 0, -len(images) % across))
    return tiles.reshape(-1, across, *tiles.shape[1:]).transpose(1, 2).flatten(0, 1).flatten(1, 2)[:-1, :-1]


def image(name: str, value: Any) -> Media:
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = Image.open(png)
    given = _as_tensor(value.convert("RGB") if isinstance(value, Image.Image) else value)
    images = given[(None,) * (4 - given.ndim)] if given.ndim > 1 else given
    if images.ndim != 4 or not images.numel() or not {images.shape[1], images.shape[3]} & set(_CHANNELS):
        raise ConfigError(
            f"The image {name!r} has shape {tuple(given.shape)}. Give (height, width), (channels, height, width) or a "
            "batch of those, with 1, 3 or 4 channels."
        )
    if images.shape[1] in _CHANNELS and not (isinstance(value, Image.Image) and images.shape[3] == 3):
        images = images.movedim(1, 3)
    if images.dtype != torch.uint8:
        images = images.double().nan_to_num(0, 0, 0)
        if (low := images.min()) < 0 or images.max() > 1:
            images = (images - low) / (images.max() - low).clamp(min=1e-30)
        images = (255 * images).round().byte()
    grid = _as_grid(images)
    return {"pixels": (grid.expand(-1, -1, 3) if grid.shape[2] == 1 else grid[..., :3]).contiguous()}


def histogram(values: Any) -> Media:
    """The histogram of the finite values."""
    numbers = _as_tensor(values).double().flatten().numpy()
    numbers = numbers[np.isfinite(numbers)]
    counts, edges = np.histogram(numbers, _BINS)
    sums = {"sum": float(numbers.sum()), "sum_squares": float(np.square(numbers).sum())}
    return {"counts": counts.tolist(), "edges": edges.tolist(), **sums}


def picture_of(media: Media) -> Image.Image:
    return Image.fromarray(media["pixels"].numpy())
