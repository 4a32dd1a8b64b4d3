"""Numba kernels for float32 tensors on the CPU. Imported on first use, as Numba is slow to load."""

from expt._base.compat import load_numba

numba_internals = load_numba()
