"""Signals only ask for a stop; the loop grants it where its state is whole."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from expt._base.processes import STOP_SIGNALS
from expt.dist.environment import rank
from expt.errors import Interrupted

# Wrappers such as `timeout` signal both the process and its group, which is one request, not two.
_ECHO_SECONDS = 0.02
_UNWIND_SECONDS = 15  # within the 30 that SLURM leaves a job by default


class StopSignals:
    """Notes the stop signals that come within a block. `on_abort` runs before a second Ctrl-C ends the process."""

    # In a process that expt started, Ctrl-C comes from both the terminal and the parent, which does the counting.
    counts_interrupts = True
    may_exit = True  # not under `expt.train`, where the process may be a notebook's
    is_stopping = False  # a signal has come, and the process is on its way out
    requested = 0  # the signal that has come to this rank or to another, also before its handler could run

    def __init__(self, on_abort: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self._on_abort = on_abort
        self._first_interrupt: float | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        StopSignals.requested = 0
        if threading.current_thread() is threading.main_thread():  # only it can receive signals
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        StopSignals.requested = 0
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, StopSignals.is_stopping, StopSignals.requested = signal.Signals(number), True, number
        if number != signal.SIGINT or not self.counts_interrupts:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
            if rank() == 0:
                # Not print or logging: the interrupted code may be inside either.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nStopping after this step. Press Ctrl-C again to exit at once.\n")
        elif time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
            try:
                self._on_abort()
            finally:
                if not self.may_exit:
                    raise KeyboardInterrupt
                os._exit(128 + number)


def asks_for_stop(number: int) -> bool:
    """Whether a signal asks for a stop, which it does not if the user's program has its own handler for it."""
    return number in STOP_SIGNALS and getattr(signal.getsignal(number), "__module__", None) == __name__


@contextlib.contextmanager
def stopping_outside_training(force: Callable[[Interrupted], None]) -> Iterator[None]:
    """Raise Interrupted at the first signal, as there is nothing to save. Those that were held back are let in.

    If the block goes on all the same, as a loop that catches every exception does, another thread calls `force`.
    """
    owner, StopSignals.is_stopping, StopSignals.requested = os.getpid(), False, 0
    timers: list[threading.Timer] = []

    def handle(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a process that the user's code has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not StopSignals.is_stopping:
            StopSignals.is_stopping = True
            name = signal.Signals(number).name
            stop = Interrupted(f"Interrupted by {name} outside training. To go on, run the same command again.", number)
            timers.append(threading.Timer(_UNWIND_SECONDS, force, [stop]))
            timers[0].daemon = True
            timers[0].start()
            raise stop

    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if number != signal.SIGINT or not StopSignals.counts_interrupts:
                signal.signal(number, handle)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
    finally:
        for timer in timers:
            timer.cancel()
