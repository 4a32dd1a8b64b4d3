"""A shared MLP and its maximum over ball neighbourhoods or whole clouds, built from the fused layers."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from expt.ops.cpu.mlp.layers import Linear, LinearMax, Maximum
from expt.ops.cpu.mlp.rows import Rows, Statistics, from_ball_query, from_whole_clouds
from expt.ops.cpu.vectors import LANES
from expt.ops.dispatch import Function, not_compiled

Layers = Sequence[tuple[Tensor, nn.BatchNorm1d]]  # each a linear map's weight and the norm after it


def _in_float32(function: Function) -> Function:
    """Turn autocast off around a function, as the kernels have no other precision."""
    return not_compiled(cast(Function, torch.autocast("cpu", enabled=False)(function)))


def _padded(tensor: Tensor, axes: int = 1) -> Tensor:
    """Pad with zeros until the last `axes` axes hold whole vectors."""
    amounts = [amount for size in tensor.shape[::-1][:axes] for amount in (0, -size % LANES)]
    return (nn.functional.pad(tensor, amounts) if any(amounts) else tensor).contiguous()


def _apply(function: Any, *arguments: Any) -> Any:
    return function.apply(*arguments)  # which torch leaves without types


def _terms(norm: nn.BatchNorm1d, statistics: Tensor | None, total: int) -> Tensor:
    """Compute an activation's terms from a norm. In training, its running statistics move as they do in torch."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        assert statistics is not None
        mean, variance = statistics[:, : norm.num_features]
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach(), momentum)
        norm.running_var.lerp_(variance.detach() * (total / (total - 1)), momentum)
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return _padded(torch.stack([mean, scale, norm.bias, torch.zeros_like(mean)]))


def _linear_norm_max(rows: Rows, activation: Sequence[Tensor], weight: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """Apply a last layer and pool it.

    BatchNorm is monotonic, so only each group's extreme is normalised. With a negative gain, that is the least.
    """
    gain = _padded(norm.weight)
    sign = torch.ones_like(gain).masked_fill_(gain < 0, -1)
    top, statistics = _apply(LinearMax, rows, *activation, _padded(weight, axes=2) * sign[:, None], norm.training)
    if statistics is not None:
        statistics = torch.stack([statistics[0] * sign, statistics[1]])
    mean, scale, bias, _ = _terms(norm, statistics, rows.total)
    return torch.addcmul(bias, top - mean * sign, scale * sign)


def _finish(rows: Rows, values: Tensor, shifts: Tensor | None, norm: nn.BatchNorm1d | None, layers: Layers) -> Tensor:
    """Pool the input of `norm` through `layers`, to (groups, channels). Without a norm there is no first ReLU."""
    channels, values = len(layers[-1][0]) if layers else values.shape[1], _padded(values)
    shifts = values.new_zeros((rows.groups, values.shape[1])) if shifts is None else _padded(shifts)
    if norm is None:
        terms = values.new_tensor([[0], [1], [0], [-torch.inf]]).repeat(1, values.shape[1])
    else:
        terms = _terms(norm, _apply(Statistics, rows, values, shifts) if norm.training else None, rows.total)
    for weight, norm in layers[:-1]:
        values, statistics = _apply(Linear, rows, values, shifts, terms, _padded(weight, axes=2))
        rows, terms = rows.in_order(), _terms(norm, statistics, rows.total)
        shifts = values.new_zeros((rows.groups, values.shape[1]))
    activation = values, shifts, terms
    pooled: Tensor = _linear_norm_max(rows, activation, *layers[-1]) if layers else _apply(Maximum, rows, *activation)
    return pooled if pooled.shape[1] == channels else pooled[:, :channels]


@_in_float32
def over_balls(
    points: Tensor, features: Tensor | None, centres: Tensor, found: Tensor, unit: float, layers: Layers
) -> Tensor:
    """Pool each ball through `layers`, to (clouds, centres, channels).

    The inputs are ((point - centre) / unit, the point's features). A single layer is followed by a ReLU; the last of
    several is not.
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
    return _finish(rows, values, shifts, norm, layers[1:]).view(*centres.shape[:2], -1)


@_in_float32
def over_clouds(x: Tensor, sizes: Sequence[int], layers: Layers) -> Tensor:
    """Pool the rows (points, inputs) of clouds of these `sizes` through `layers`, to (clouds, channels)."""
    (rows, groups), (weight, norm), x = from_whole_clouds(sizes), layers[0], x.float()
    if x.shape[1] != weight.shape[1]:  # padding would hide it
        raise ValueError(f"expected {weight.shape[1]} input channels, got {x.shape[1]}")
    if len(layers) > 1:
        pooled = _finish(rows, x @ weight.T, None, norm, layers[1:])
    else:
        pooled = _finish(rows, x, None, None, layers)
    if len(set(groups)) == 1:
        return torch.max(pooled.view(len(groups), groups[0], -1), dim=1).values
    return torch.stack([cloud.max(dim=0).values for cloud in torch.split(pooled, groups)])
