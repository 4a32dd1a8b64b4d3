"""Runs the fused layers on torch's own OpenMP threads.

Those spin for some milliseconds after each of torch's operators, and would take a core from the pool in `threads.py`.
The searches stay on the pool, since OpenMP hangs in a forked process, and a network in one would hang in torch anyway.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from expt._base.compat import openmp_parallel
from expt.ops.cpu.threads import as_arrays, run_parallel, shares

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_on_team(function: Callable[..., None], items: int, *arguments: Any) -> None:
    """As `run_parallel`."""
    waiting, arrays = shares(items), as_arrays(*arguments)
    if len(waiting) == 1 or (start_team := openmp_parallel()) is None:
        run_parallel(function, items, *arrays)
        return
    function(0, 0, *arrays)  # compiles it here, where an error or Ctrl-C can be raised
    taken, errors = iter(waiting), []

    def work(_: object) -> None:
        try:
            for share in taken:  # OpenMP may grant fewer threads than it is asked for
                function(*share, *arrays)
        except BaseException as error:  # noqa: BLE001  ctypes would print it and go on
            errors.append(error)

    start_team(_WORK(work), None, torch.get_num_threads(), 0)
    work(None)  # nothing is left, unless a signal's exception struck before the `try`
    if errors:
        raise errors[0]
