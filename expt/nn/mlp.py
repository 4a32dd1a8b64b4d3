"""Layers that are applied to each point, and the maxima over them that the CPU kernels fuse."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from expt._base.compat import may_have_hooks
from expt.errors import ConfigError, DataError
from expt.nn.points import for_each_point, max_of_each
from expt.ops import ball_query, packed
from expt.ops.dispatch import use_cpu_kernels, use_gpu_kernels
from expt.ops.offsets import sizes_of
from expt.ops.reference import gather_points


class SharedMLP(nn.Module):
    """Layers of Linear, BatchNorm and ReLU that are applied to every point alike. The last has no ReLU.

    Args:
        widths: The channels of the input, and then those of each layer.

    Raises:
        ConfigError: There are fewer than two widths, or one is below 1.
    """

    prefers_cpu_to_mps = True

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        if len(widths) < 2 or min(widths) < 1:
            raise ConfigError(f"An MLP's widths are its input's and one or more layers', but they are {list(widths)}.")
        self.linears = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layers to each point.

        Args:
            x: Features, as (..., widths[0]).

        Returns:
            A tensor (..., widths[-1]).

        Raises:
            DataError: `x` has another number of channels.
        """
        first = self.linears[0]
        if type(first) is nn.Linear and x.shape[-1] != first.weight.shape[1]:
            raise DataError(
                f"This {type(self).__name__} takes {first.weight.shape[1]} channels, but got {x.shape[-1]}."
            )
        return self._after_first_linear(first(x.flatten(0, -2))).view(*x.shape[:-1], -1)

    def _after_first_linear(self, rows: Tensor) -> Tensor:
        for depth, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            rows = norm(linear(rows.relu_()) if depth else rows)
        return rows

    def norms_of_layers(self) -> dict[str, str]:
        """Name the norm that directly follows each linear layer, into which a stored bias can be folded."""
        return {f"linears.{depth}": f"norms.{depth}" for depth in range(len(self.linears))}

    def max_over_clouds(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Apply the layers to (clouds, points, inputs), and take each cloud's maximum, as (clouds, channels)."""
        if layers := self._fusable_layers(x.shape[0] * x.shape[1]):
            from expt.ops.cpu.mlp.pooled import over_clouds

            sizes = [x.shape[1]] * len(x) if offsets is None else sizes_of(offsets, x.shape[1])
            return over_clouds(x.flatten(0, 1), sizes, layers)
        return max_of_each(SharedMLP.forward(self, x), offsets)

    def max_over_balls(
        self,
        pos: Tensor,
        features: Tensor | None,
        centres: Tensor,
        radius: float,
        count: int,
        unit: float,
        offsets: Tensor | None = None,
        centre_offsets: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Pool each ball to (clouds, centres, channels), from each neighbour's offset, in `unit`s, and features."""
        if offsets is None or centre_offsets is None:
            found = ball_query(pos, centres, radius, count)
        else:
            found = packed.ball_query(pos[0], offsets, centres[0], centre_offsets, radius, count)[None]
            # Each cloud is measured from its own first point, so that a distant batch mate costs no precision.
            origins = pos[0, torch.cat([offsets.new_zeros(1), offsets[:-1]])].detach()
            pos = pos - for_each_point(origins, pos.shape[1], offsets)
            centres = centres - for_each_point(origins, centres.shape[1], centre_offsets)
        if len(layers := self._fusable_layers(found.numel())) > (0 if relu else 1):
            from expt.ops.cpu.mlp.pooled import over_balls

            pooled = over_balls(pos, features, centres, found, unit, layers)
        else:
            to_neighbours = (gather_points(pos, found) - centres[:, :, None]) / unit
            pooled = torch.max(self._of_neighbours(to_neighbours, features, found), dim=2).values
        return pooled.relu() if relu else pooled

    def _of_neighbours(self, to_neighbours: Tensor, features: Tensor | None, found: Tensor) -> Tensor:
        """Apply the layers to each neighbour, as (clouds, centres, neighbours, channels).

        On a GPU, offsets and features are never joined: that tensor is float32 under autocast, and 35 or 67 wide, which
        tensor cores cannot use. The features go through the first layer before they are gathered.
        """
        first = self.linears[0]
        is_plain = type(first) is nn.Linear and first.bias is None and type(self).forward is SharedMLP.forward
        fits = is_plain and first.in_features == 3 + (0 if features is None else features.shape[-1])
        if not (fits and use_gpu_kernels(to_neighbours)) or may_have_hooks(first) or may_have_hooks(self):
            given = [] if features is None else [gather_points(features, found)]
            return cast(Tensor, self(torch.cat([to_neighbours, *given], dim=3)))
        weight = cast(Tensor, first.weight)
        rows, of_offsets = (nn.functional.pad(each, (0, 5)) for each in (to_neighbours.flatten(0, 2), weight[:, :3]))
        if features is None:
            rows = rows @ of_offsets.T
        else:
            of_points = nn.functional.linear(features, weight[:, 3:].contiguous())
            rows = torch.addmm(gather_points(of_points, found).flatten(0, 2), rows, of_offsets.T)
        return self._after_first_linear(rows).view(*found.shape, -1)

    def _fusable_layers(self, rows: int) -> list[tuple[Tensor, nn.BatchNorm1d]]:
        """List the layers if all suit the fused kernels, which call no module and check no bounds. Else list none."""
        layers: list[tuple[Tensor, nn.BatchNorm1d]] = []
        for linear, norm in zip(self.linears, self.norms, strict=True):
            if not (type(linear) is nn.Linear and type(norm) is nn.BatchNorm1d and _is_ordinary(linear, norm)):
                return []
            if any(map(may_have_hooks, (linear, norm, self))):
                return []
            if layers and linear.weight.shape[1] != len(layers[-1][0]):
                return []
            layers.append((linear.weight, norm))
        return layers if rows > 1 else []


def _is_ordinary(linear: nn.Linear, norm: nn.BatchNorm1d) -> bool:
    width = (len(linear.weight),)
    of_norm = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return (
        use_cpu_kernels(linear.weight)
        and linear.bias is None
        and norm.track_running_stats
        and (norm.num_features,) == width
        and all(each is not None and each.shape == width and each.dtype == torch.float32 for each in of_norm)
    )


def dense_head(
    widths: Sequence[int], outputs: int, dropout: float, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Sequential:
    """Build the last layers of a classifier.

    Args:
        widths: The channels of the input, and then those of each hidden layer. Each of these is Linear, BatchNorm,
            `activation` and dropout.
        outputs: The channels of the final Linear layer, such as the number of classes.
        dropout: The share of each hidden layer's channels that is dropped in training.
        activation: Makes the activation module.

    Returns:
        A module that maps (samples, widths[0]) to (samples, outputs).
    """
    layers: list[nn.Module] = []
    for a, b in pairwise(widths):
        layers += [nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), activation(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
