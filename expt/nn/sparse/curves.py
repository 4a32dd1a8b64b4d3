"""Space-filling curves, which put voxels in an order that keeps most neighbours close."""

from torch import Tensor

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")  # "trans" swaps x and y
# Each step moves the upper half of every run of bits away from the lower, until two zeros follow each bit.
_SPREADS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def _interleaved(axes: Tensor) -> Tensor:
    for shift, mask in _SPREADS:
        axes = (axes | axes << shift) & mask
    return axes[0] << 2 | axes[1] << 1 | axes[2]


def _hilbert(axes: Tensor, depth: Tensor) -> Tensor:
    """Skilling, "Programming the Hilbert curve", 2004."""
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
    """How far along one of CURVES each row of `grid` lies. Each row's curve fills a cube of `2 ** depth`."""
    axes = grid.T[[1, 0, 2] if curve.endswith("-trans") else [0, 1, 2]].contiguous()
    return _hilbert(axes, depth) if curve.startswith("hilbert") else _interleaved(axes)
