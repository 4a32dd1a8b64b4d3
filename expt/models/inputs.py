"""What the networks ask of their input. A batch of clouds is (clouds, points, channels).

Clouds of varying size are held as one long cloud, (1, points, channels), with `offsets` that say where each ends.
"""

import torch
from torch import Tensor

from expt.errors import DataError
from expt.ops import farthest_point_sample, interpolate, packed
from expt.ops.dispatch import operator
from expt.ops.offsets import offsets_of, sizes_of


def point_inputs(pos: Tensor, x: Tensor | None, in_channels: int, offsets: Tensor | None = None) -> Tensor:
    """Coordinates and features side by side. Features may also come as further columns of `pos`."""
    inputs = pos if x is None else torch.cat([pos, x], dim=-1)
    if inputs.ndim != (3 if offsets is None else 2) or inputs.shape[-1] != in_channels:
        shape = f"(clouds, points, {in_channels})" if offsets is None else f"(points, {in_channels}) with offsets"
        raise DataError(
            f"This point network takes batches of shape {shape}, but the data gives "
            f"{tuple(inputs.shape)}. Choose a model that fits the data, or set model.in_channels."
        )
    return inputs if offsets is None else inputs[None]


def each_cloud(x: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return torch.split(x, sizes_of(offsets, x.shape[1]), dim=1)


@operator("rows_of_maxima", lambda x, offsets: x.new_empty((offsets.shape[0], x.shape[2]), dtype=torch.long))
def _rows_of_maxima(x: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.cat([torch.max(cloud, dim=1).indices for cloud in each_cloud(x, offsets)])
    rows[1:] += offsets[:-1, None].to(rows.device)
    return rows


def max_of_each(x: Tensor, offsets: Tensor | None) -> Tensor:
    """(clouds, channels)."""
    if offsets is None:
        return torch.max(x, dim=1).values
    return x[0].gather(0, _rows_of_maxima(x.detach(), offsets))


def for_each_point(of_clouds: Tensor, points: int, offsets: Tensor | None) -> Tensor:
    """Repeats each row of (clouds, channels) for the points of its cloud."""
    if offsets is None:
        return of_clouds[:, None].expand(-1, points, -1)
    return of_clouds.repeat_interleave(offsets.diff(prepend=offsets.new_zeros(1)), dim=0, output_size=points)[None]


def _thinned(size: int, stride: int, most: int | None) -> int:
    count = max(1, size // stride)
    return count if most is None else min(count, most)


@operator("thinned_offsets", lambda offsets, stride, most: offsets.new_empty(offsets.shape, dtype=torch.long))
def _thinned_offsets(offsets: Tensor, stride: int, most: int | None) -> Tensor:
    return offsets_of([_thinned(size, stride, most) for size in sizes_of(offsets)], offsets.device)


def sample_centres(
    pos: Tensor, offsets: Tensor | None, stride: int = 1, most: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """The indices of each cloud's farthest points, one for every `stride` and up to `most`, and their offsets."""
    if offsets is None:
        return farthest_point_sample(pos, _thinned(pos.shape[1], stride, most)), None
    ends = _thinned_offsets(offsets, stride, most)
    return packed.farthest_point_sample(pos[0], offsets, ends)[None], ends


def carry_over(
    values: Tensor, pos: Tensor, offsets: Tensor | None, queries: Tensor, query_offsets: Tensor | None
) -> Tensor:
    """Three-neighbour interpolation."""
    if offsets is None or query_offsets is None:
        return interpolate(values, pos, queries)
    return packed.interpolate(values[0], pos[0], offsets, queries[0], query_offsets)[None]


def check_images(x: Tensor, in_channels: int) -> None:
    if x.ndim != 4 or x.shape[1] != in_channels:
        raise DataError(
            f"This image network takes batches of shape (images, {in_channels}, height, width), but the data gives "
            f"{tuple(x.shape)}. Choose a model that fits the data, or set model.in_channels."
        )
