"""The switch by which the framework asks layers with kernels of their own to compute in plain PyTorch."""

import contextlib
from collections.abc import Iterator

_reference_only = False


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Use plain PyTorch in place of expt's fast kernels within a `with` block. Gradients of gradients need this.

    Returns:
        A context manager.
    """
    global _reference_only
    previous, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = previous


def uses_reference_only() -> bool:
    """Whether a layer must leave its own kernel aside, as for second derivatives, FSDP, counting FLOPs or export."""
    return _reference_only
