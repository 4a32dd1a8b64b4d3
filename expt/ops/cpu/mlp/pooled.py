"""A shared MLP and its maximum over ball neighbourhoods or whole clouds, built from the fused layers."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from expt.ops.cpu.mlp.linear import Linear
from expt.ops.cpu.mlp.linear_max import LinearMax
from expt.ops.cpu.mlp.maximum import Maximum
from expt.ops.cpu.mlp.rows import Rows, from_ball_query, from_whole_clouds
from expt.ops.cpu.mlp.vectors import LANES
from expt.ops.dispatch import Function, not_compiled

Layers = Sequence[tuple[Tensor, nn.BatchNorm1d]]  # each a linear map's weight and the norm after it


def _in_float32(function: Function) -> Function:
    """The kernels have no other precision, so autocast is off around them."""
    return not_compiled(cast(Function, torch.autocast("cpu", enabled=False)(function)))


def _padded(tensor: Tensor, axes: int = 1) -> Tensor:
    """With zeros, until the last `axes` axes hold whole vectors."""
    amounts = [amount for size in tensor.shape[::-1][:axes] for amount in (0, -size % LANES)]
    return (nn.functional.pad(tensor, amounts) if any(amounts) else tensor).contiguous()


def _finish(rows: Rows, values: Tensor, shifts: Tensor | None, norm: nn.BatchNorm1d | None, layers: Layers) -> Tensor:
    """(groups, channels), from the input of `norm` and the layers after that."""
    channels, values = values.shape[1], _padded(values)
    if norm is None:
        affine = values.new_ones(values.shape[1]), values.new_zeros(values.shape[1])
    else:
        affine = _padded(norm.weight), _padded(norm.bias)
    inputs = values, values.new_zeros((rows.groups, values.shape[1])) if shifts is None else _padded(shifts), *affine
    if not layers:
        return cast(Tensor, Maximum.apply(rows, norm, *inputs)[:, :channels])
    weight, next_norm = _padded(layers[0][0], axes=2), layers[0][1]
    if len(layers) > 1:
        return _finish(rows.in_order(), Linear.apply(rows, norm, weight, *inputs), None, next_norm, layers[1:])
    pooled = LinearMax.apply(rows, norm, next_norm, weight, _padded(next_norm.weight), _padded(next_norm.bias), *inputs)
    return cast(Tensor, pooled if len(weight) == next_norm.num_features else pooled[:, : next_norm.num_features])


@_in_float32
def over_balls(
    points: Tensor, features: Tensor | None, centres: Tensor, found: Tensor, unit: float, layers: Layers
) -> Tensor:
    """(clouds, centres, channels). The inputs are ((point - centre) / unit, the point's features).

    A single layer is followed by a ReLU; the last of several is not.
    """
    weight, norm = layers[0]
    # The first linear map commutes with the gather, so it runs on each point once. Measuring from the
    # cloud's first point keeps the difference accurate for clouds far from the origin.
    origin = points[:, :1].detach()
    inputs = ((points - origin) / unit).float()
    if features is not None:
        inputs = torch.cat([inputs, features.float()], dim=2)
    values = inputs.flatten(0, 1) @ weight.T
    shifts = ((centres - origin) / unit).float().flatten(0, 1) @ weight[:, :3].T
    rows = from_ball_query(found.contiguous().numpy(), points.shape[1])
    return _finish(rows, values, shifts, norm, layers[1:]).unflatten(0, centres.shape[:2])


@_in_float32
def over_clouds(x: Tensor, sizes: Sequence[int], layers: Layers) -> Tensor:
    """(clouds, channels) from (points, inputs), of which each cloud has its entry of `sizes`."""
    (rows, groups), (weight, norm), x = from_whole_clouds(sizes), layers[0], x.float()
    if x.shape[1] != weight.shape[1]:  # padding would hide it
        raise ValueError(f"expected {weight.shape[1]} input channels, got {x.shape[1]}")
    if len(layers) > 1:
        pooled = _finish(rows, x @ weight.T, None, norm, layers[1:])
    else:
        pooled = _finish(rows, x, None, None, layers)
    if len(set(groups)) == 1:
        return pooled.unflatten(0, (len(groups), -1)).max(dim=1).values
    return torch.stack([cloud.max(dim=0).values for cloud in torch.split(pooled, groups)])
