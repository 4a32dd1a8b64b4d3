"""The layers on voxels: sparse convolutions, and attention within patches along a curve (Wu et al., CVPR 2024).

The convolutions' weights are spconv 2's: (out, k, k, k, in), with the middle axes along x, y and z.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from expt._base.validation import Range, Size, check_value
from expt.errors import ConfigError, DataError
from expt.nn.sparse.voxels import LARGEST_KERNEL, MOST_BITS, KernelMap, Voxels
from expt.ops.dispatch import not_compiled, use_cpu_kernels

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")  # "trans" swaps x and y
# Each step moves the upper half of every run of bits away from the lower, until two zeros follow each bit.
_SPREADS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def _is_for_kernels(x: Tensor) -> bool:
    """Tell whether the CPU kernels may run. A backward pass that is itself differentiated needs torch's operators."""
    return use_cpu_kernels(x) and not torch.is_grad_enabled()


def _convolve(x: Tensor, weight: Tensor, pairs: KernelMap, transposed: bool = False) -> Tensor:
    """Convolve `x` with a `weight` of (outputs, taps, inputs), or the other way round if `transposed`."""
    if _is_for_kernels(x):
        from expt.ops.cpu.sparse import convolve

        return convolve(x, weight, transposed, pairs.sources, pairs.targets, pairs.bounds, pairs.outputs)
    matrices = weight.permute(1, 0, 2) if transposed else weight.permute(1, 2, 0)
    out = x.new_zeros((pairs.outputs, matrices.shape[2]), dtype=torch.promote_types(x.dtype, torch.float32))
    for matrix, (sources, targets) in zip(matrices, pairs.taps(), strict=True):
        out.index_add_(0, targets.long(), (x.index_select(0, sources) @ matrix).to(out.dtype))
    return out.to(x.dtype)


def _weight_gradient(x: Tensor, gradient: Tensor, pairs: KernelMap) -> Tensor:
    if _is_for_kernels(x):
        from expt.ops.cpu.sparse import weight_gradient

        return weight_gradient(x, gradient, pairs.sources, pairs.targets, pairs.bounds)
    return torch.stack([gradient.index_select(0, to).T @ x.index_select(0, of) for of, to in pairs.taps()], dim=1)


class _Convolution(torch.autograd.Function):
    """A sparse convolution that keeps only its input, where autograd would keep a gathered copy for every tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pairs: KernelMap) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.pairs = pairs
        out = pairs.as_given(_convolve(pairs.in_order(x), weight, pairs))
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), pairs = ctx.saved_tensors, ctx.pairs
        gradient = pairs.in_order(gradient)
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        return (
            pairs.as_given(_convolve(gradient, weight, pairs.transposed(), transposed=True)) if of_x else None,
            _weight_gradient(pairs.in_order(x), gradient, pairs) if of_weight else None,
            gradient.sum(0) if of_bias else None,
            None,
        )


class SparseConvolution(nn.Module):
    """The base of the sparse convolutions, whose weights start as those of torch's convolutions do.

    Args:
        in_channels: Features of each input row.
        out_channels: Features of each output row.
        kernel_size: The edge of the kernel, which is also the stride.
        bias: Whether to add a learned bias.
    """

    prefers_cpu_to_mps = True
    input_axis: int | None = -1  # of the weight, for `ckpt.init`

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 2, bias: bool = True) -> None:
        super().__init__()
        check_value("in_channels", in_channels, Size)
        check_value("out_channels", out_channels, Size)
        check_value("kernel_size", kernel_size, Annotated[int, Range(at_least=1, at_most=LARGEST_KERNEL)])
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        self.weight = nn.Parameter(torch.empty(out_channels, *[kernel_size] * 3, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * self.kernel_size**3)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, bias={self.bias is not None}"

    def _pairs(self, voxels: Voxels) -> KernelMap:
        raise NotImplementedError

    def forward(self, x: Tensor, voxels: Voxels) -> Tensor:
        """Convolve the features.

        Args:
            x: Features, as (input rows, in_channels).
            voxels: Where the rows lie. Between voxels and their parents it is the fine voxels, in either direction.

        Returns:
            A tensor (output rows, out_channels).

        Raises:
            DataError: `x` does not have that shape, or differs from the weights in dtype or device.
        """
        return self.convolve(x, self._pairs(voxels))

    @not_compiled
    def convolve(self, x: Tensor, pairs: KernelMap) -> Tensor:
        weight, device = self.weight.flatten(1, 3), x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            is_kept = use_cpu_kernels(weight) or weight.dtype == torch.float64
            weight = weight if is_kept else weight.to(torch.get_autocast_dtype(device))
            x = x.to(weight.dtype)
        self._check(x, weight, pairs)  # the kernels check nothing
        return cast(Tensor, _Convolution.apply(x, weight, self.bias, pairs))  # type: ignore[no-untyped-call]

    def _check(self, x: Tensor, weight: Tensor, pairs: KernelMap) -> None:
        name, shape = type(self).__name__, (pairs.inputs, weight.shape[2])
        if x.shape != shape:
            raise DataError(f"{name} takes features of shape {shape} with these voxels, got {tuple(x.shape)}.")
        if weight.shape[1] != len(pairs.bounds):
            raise ConfigError(f"{name}'s weight must be (out, k, k, k, in), but it is {tuple(self.weight.shape)}.")
        if x.dtype != weight.dtype or not x.device == weight.device == pairs.sources.device:
            raise DataError(
                f"{name} has {weight.dtype} weights on {weight.device}, but got {x.dtype} features on {x.device} and "
                f"voxels on {pairs.sources.device}. Give them one device, and the features the weights' dtype."
            )


class SubmanifoldConv3d(SparseConvolution):
    """A convolution whose outputs lie on its input's voxels (Graham et al., 2018).

    It is `conv3d` with the weight `weight.permute(0, 4, 1, 2, 3)` and the padding `kernel_size // 2`, read at the
    occupied voxels. spconv departs from that for a kernel of 1: its weights for those belong in `SpconvLinear`.

    Args:
        kernel_size: The edge of the kernel, an odd number up to 15.

    Raises:
        ConfigError: `kernel_size` is even.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias)
        if kernel_size % 2 == 0:
            raise ConfigError(f"A submanifold convolution needs a middle, so an odd kernel_size, not {kernel_size}.")

    def _pairs(self, voxels: Voxels) -> KernelMap:
        return voxels.submanifold_map(self.kernel_size)


class StridedConv3d(SparseConvolution):
    """A convolution from voxels to the larger voxels that hold them, their parents.

    Its output has a row for each voxel of `voxels.coarser(kernel_size)[0]`.
    """

    def _pairs(self, voxels: Voxels) -> KernelMap:
        return voxels.strided_map(self.kernel_size)


class InverseConv3d(SparseConvolution):
    """The way back from a `StridedConv3d`: a transposed convolution, read at the voxels that it came from.

    Its input has a row for each voxel of `voxels.coarser(kernel_size)[0]`, and its output one for each of `voxels`.
    """

    def _pairs(self, voxels: Voxels) -> KernelMap:
        return voxels.strided_map(self.kernel_size).transposed()


class SpconvLinear(SparseConvolution):
    """A linear layer that takes the weights of spconv's convolution with a kernel of 1.

    The weight's shape is (out, 1, 1, 1, in), but spconv reads its memory as (in, out), and so does this layer.
    """

    input_axis = None  # no axis of the weight runs along the inputs

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Apply the layer to each row.

        Args:
            x: Features, as (rows, in_channels).

        Returns:
            A tensor (rows, out_channels).
        """
        return functional.linear(x, self.weight.reshape(self.in_channels, self.out_channels).T, self.bias)


def _interleaved(axes: Tensor) -> Tensor:
    for shift, mask in _SPREADS:
        axes = (axes | axes << shift) & mask
    return axes[0] << 2 | axes[1] << 1 | axes[2]


def _hilbert(axes: Tensor, depth: Tensor) -> Tensor:
    """Find places on the Hilbert curve (Skilling, "Programming the Hilbert curve", 2004)."""
    turned = axes.clone()
    for bit in range(int(depth.max()) - 1 if depth.numel() else 0, 0, -1):
        low = (depth > bit) * (2**bit - 1)
        for axis in turned:
            inverted = low * (axis >> bit & 1)
            exchanged = (turned[0] ^ axis) & (low ^ inverted)
            turned[0] ^= inverted | exchanged
            axis ^= exchanged
    code = _interleaved(turned)
    for shift in (1, 2, 4, 8, 16, 32):  # from a Gray code
        code ^= code >> shift
    return code


def places_on_curve(grid: Tensor, curve: str, depth: Tensor) -> Tensor:
    """Find how far along one of CURVES each row of `grid` lies. Each row's curve fills a cube of `2 ** depth`."""
    axes = grid.T[[1, 0, 2] if curve.endswith("-trans") else [0, 1, 2]].contiguous()
    return _hilbert(axes, depth) if curve.startswith("hilbert") else _interleaved(axes)


class Patches:
    """Groups voxels into patches for `PatchAttention`.

    Each cloud's voxels are put in the order of a space-filling curve, and cut into runs of `size`. A short last run
    also sees the voxels before it.

    Args:
        voxels: The voxels. Their coordinates must start at 0, as those of `voxelise` do.
        curve: `z`, `z-trans`, `hilbert` or `hilbert-trans`.
        size: The most voxels in a patch.
        depths: Each cloud's curve fills a cube of `2 ** depth` voxels. None takes the least that holds the cloud.

    Raises:
        ConfigError: There is no such curve.
        DataError: A coordinate is negative or too large.
    """

    @not_compiled
    def __init__(self, voxels: Voxels, curve: str, size: int, depths: Sequence[int] | None = None) -> None:
        check_value("size", size, Size)
        if curve not in CURVES:
            raise ConfigError(f"There is no curve {curve!r}. Choose from {', '.join(CURVES)}.")
        cloud, self.grid = voxels.cloud, voxels.grid
        if len(voxels) and not 0 <= self.grid.min() <= self.grid.max() < 2**MOST_BITS:
            raise DataError("The curves start at 0. Subtract each cloud's least coordinates.")
        if depths is None:
            depths = [int(own.max()).bit_length() if len(own) else 0 for own in self.grid.split(voxels.sizes)]
        order = places_on_curve(self.grid, curve, self.grid.new_tensor(depths)[cloud]).argsort()
        self.order = order[cloud[order].argsort(stable=True)] if len(depths) > 1 else order
        # Of each patch: where in the order its keys begin, where its queries begin, and where both end.
        self.spans = [
            (max(start, min(first, end - size)), first, min(first + size, end))
            for start, end in itertools.pairwise([0, *itertools.accumulate(voxels.sizes)])
            for first in range(start, end, size)
        ]

    @functools.cached_property
    def stacked(self) -> tuple[list[Tensor], Tensor]:
        """The voxels as a (patches, length) stack for each length, and where in all those each voxel is a query."""
        stacks, is_query = [], []
        for length, spans in itertools.groupby(sorted(self.spans, key=_length), key=_length):
            first_key, first_query, _ = self.order.new_tensor(list(spans)).T[..., None]
            places = first_key + torch.arange(length, device=self.order.device)
            stacks.append(self.order[places])
            is_query.append((places >= first_query).flatten())
        queries = torch.cat(is_query).nonzero()[:, 0]
        rows = torch.cat([stack.flatten() for stack in stacks])
        return stacks, torch.empty_like(self.order).scatter_(0, rows[queries], queries)


def _length(span: tuple[int, int, int]) -> int:
    return span[2] - span[0]


class _RelativePositions(nn.Module):
    """A bias for each head, summed over the axes, by how many voxels a query lies from a key."""

    def __init__(self, heads: int, patch_size: int) -> None:
        super().__init__()
        self.reach = int((4 * patch_size) ** (1 / 3) * 2)  # 15 for 128, by rounding, as in the published weights
        self.rpe_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(3 * (2 * self.reach + 1), heads), std=0.02))

    def forward(self, grid: Tensor) -> Tensor:
        """Compute the biases (patches, heads, queries, keys) from coordinates (patches, length, 3)."""
        apart = ((axis[:, :, None] - axis[:, None]).clamp(-self.reach, self.reach) for axis in grid.int().unbind(2))
        tables = zip(apart, self.rpe_table.chunk(3), strict=True)
        biases = (table.index_select(0, each.flatten() + self.reach) for each, table in tables)
        return functools.reduce(torch.add, biases).view(*grid.shape[:2], grid.shape[1], -1).movedim(3, 1)


class PatchAttention(nn.Module):
    """Multi-head self-attention among the voxels of each patch.

    Args:
        channels: The channels of the input and of the output.
        heads: The number of heads, into which the channels are divided.
        relative_positions: A patch size. It adds a learned bias by the voxels' distances, whose reach suits patches of
            that size. None adds no bias.

    Raises:
        ConfigError: `channels` is no multiple of `heads`.
    """

    def __init__(self, channels: int, heads: int, relative_positions: int | None = None) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ConfigError(f"{channels} channels do not divide into {heads} heads. Change either.")
        self.heads, self.qkv, self.proj = heads, nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self._channels = channels
        self.rpe = None if relative_positions is None else _RelativePositions(heads, relative_positions)

    def forward(self, x: Tensor, patches: Patches) -> Tensor:
        """Let each voxel attend to the others of its patch.

        Args:
            x: Features, as (voxels, channels).
            patches: The patches of those voxels.

        Returns:
            A tensor (voxels, channels), in the order of `x`.

        Raises:
            DataError: `x` does not have that shape.
        """
        if x.ndim != 2 or x.shape[1] != self._channels:
            raise DataError(f"PatchAttention takes features of shape (voxels, {self._channels}), got {tuple(x.shape)}.")
        return cast(Tensor, self.proj(self._attend(self.qkv(x).unflatten(1, (3, self.heads, -1)), patches).flatten(1)))

    @not_compiled
    def _attend(self, qkv: Tensor, patches: Patches) -> Tensor:
        if len(qkv) != len(patches.order):
            raise DataError(f"These patches have {len(patches.order)} voxels, but the features {len(qkv)} rows.")
        if not patches.spans:
            return qkv[:, 2]
        if use_cpu_kernels(qkv) and not qkv.requires_grad and self.rpe is None:
            from expt.ops.cpu.sparse import attend

            return attend(qkv, patches.order, torch.tensor(patches.spans))
        (stacks, queries), mixed = patches.stacked, []
        for stack in stacks:
            of_stack = qkv.index_select(0, stack.flatten()).unflatten(0, stack.shape)
            q, k, v = (each.transpose(1, 2) for each in of_stack.unbind(2))
            bias = None if self.rpe is None else self.rpe(patches.grid[stack]).to(q.dtype)
            mixed.append(functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(0, 1))
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).index_select(0, queries)
