"""Numba kernels for float32 tensors on the CPU. Imported on first use, as Numba is slow to load."""

import logging
from typing import Any

from expt._base.compat import load_numba_internals

log = logging.getLogger(__name__)


def _load_numba() -> Any:
    """Load the internals that the kernels' vector instructions need, or return None if Numba cannot be used."""
    try:
        return load_numba_internals()
    except Exception as error:  # noqa: BLE001 (beside the wrong NumPy or LLVM, importing it can raise anything)
        log.warning(
            "Numba cannot be used (%s: %s), so point networks run on the PyTorch reference, several times more slowly "
            "and with other rounding. Install a Numba that suits this NumPy: pip install --upgrade numba",
            type(error).__name__,
            error,
        )
        return None


numba_internals = _load_numba()
