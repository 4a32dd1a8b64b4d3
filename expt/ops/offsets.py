"""Offsets, which say where each cloud of a concatenated batch ends, and the clouds' sizes on the host.

Reading a GPU's tensor waits for all its queued work. So sizes are remembered for as long as their offsets live
unchanged, and a network waits at most once for a batch, not in every layer.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from expt._base.compat import version_of
from expt._base.transfers import on_host

_known = WeakIdKeyDictionary()  # offsets: (their count of changes in place, sizes)


def _is_worth_remembering(offsets: Tensor) -> bool:
    return not offsets.is_cpu and not offsets.is_inference()  # inference mode counts no changes


@contextlib.contextmanager
def read_afresh() -> Iterator[None]:
    """Forget all sizes around a call from compiled code, which refills a tensor without counting that as a change."""
    _known.clear()
    try:
        yield
    finally:
        _known.clear()


def offsets_of(sizes: Sequence[int], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        offsets = torch.tensor(list(itertools.accumulate(sizes)), device="cpu").to(device, non_blocking=True)
    if _is_worth_remembering(offsets):
        _known[offsets] = version_of(offsets), list(sizes)
    return offsets


def _read(offsets: Tensor) -> list[int]:
    ends = offsets.tolist() if offsets.ndim == 1 and not offsets.is_floating_point() else []
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def sizes_of(offsets: Tensor, total: int | None = None) -> list[int]:
    """Read how many points each cloud has. `total` is the number of rows that the offsets must cover."""
    if torch.compiler.is_compiling() or not _is_worth_remembering(offsets):
        sizes = _read(offsets)
    else:
        if offsets not in _known or _known[offsets][0] != version_of(offsets):
            _known[offsets] = version_of(offsets), _read(on_host(offsets))
        sizes = list(_known[offsets][1])
    if not sizes or min(sizes) < 1 or total not in (None, sum(sizes)):
        end = "" if total is None else f", {total}"
        raise ValueError(f"expected offsets that rise from above 0 to the number of points{end}, got {offsets}")
    return sizes
