"""Numba kernels for float32 tensors on the CPU. Imported on first use, as Numba is slow to load."""

import logging
from types import SimpleNamespace
from typing import Any

log = logging.getLogger(__name__)


def _load_numba() -> Any:
    """Load the internals that the kernels' vector instructions need, or return None if Numba cannot be used."""
    try:
        from numba.core import base, cgutils, registry

        return SimpleNamespace(
            cast=base.BaseContext.cast,
            make_array=base.BaseContext.make_array,
            unpack_tuple=cgutils.unpack_tuple,
            get_item_pointer=cgutils.get_item_pointer,
            get_or_insert_function=cgutils.get_or_insert_function,
            cpu_features=registry.cpu_target.target_context.codegen().magic_tuple()[2],
        )
    except Exception as error:  # noqa: BLE001 (beside the wrong NumPy or LLVM, importing it can raise anything)
        log.warning(
            "Numba cannot be used (%s: %s), so point networks run on the PyTorch reference, several times more slowly "
            "and with other rounding. Install a Numba that suits this NumPy: pip install --upgrade numba",
            type(error).__name__,
            error,
        )
        return None


numba_internals = _load_numba()
