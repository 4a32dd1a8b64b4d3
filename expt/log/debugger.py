"""`breakpoint()` in a run."""

import bdb
import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from expt.dist.environment import environment
from expt.dist.group import no_timeout
from expt.errors import TrainingError
from expt.log.console import Bar

log = logging.getLogger(__name__)


def _reopen_input() -> None:
    """multiprocessing gives a rank that expt starts no input, though the terminal is still there."""
    if getattr(sys.stdin, "name", 0) != "<stdin>" and environment().launcher == "expt":
        sys.stdin = os.fdopen(0, closefd=False)


@contextlib.contextmanager
def usable_breakpoints() -> Iterator[None]:
    """The progress bar gives way to the prompt, and other ranks wait for as long as it takes. Only rank 0 stops."""
    earlier, owner, passed = sys.breakpointhook, os.getpid(), set()

    def stop(*arguments: Any, **named: Any) -> Any:
        caller, choice = inspect.stack(0)[1].frame, os.environ.get("PYTHONBREAKPOINT")
        if choice == "0":
            return None
        if environment().rank or os.getpid() != owner:
            if (place := (caller.f_code.co_filename, caller.f_lineno)) not in passed:
                passed.add(place)
                cause = (
                    "only rank 0 stops" if os.getpid() == owner else "a loader worker cannot stop: set engine.workers=0"
                )
                log.warning("Passing the breakpoint at %s:%d, as %s.", *place, cause)
            return None
        if Bar.shown:
            Bar.shown.hide()
        _reopen_input()
        stack.enter_context(no_timeout())
        if choice or earlier is not sys.__breakpointhook__:  # the user's own debugger
            return earlier(*arguments, **named)
        import pdb

        return pdb.Pdb(nosigint=True).set_trace(caller)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "breakpointhook", earlier)
        sys.breakpointhook = stop
        try:
            yield
        except bdb.BdbQuit:
            raise TrainingError("The debugger was quit. The same command goes on from the last checkpoint.") from None
