"""Ends a wait for data that will not end by itself: at the time-out, or once a signal has asked for a stop.

torch's own time-out misses a worker that froze while handing over a batch, and a signal's flag is read only between
steps. So a thread times each wait, and breaks it off with a signal to the main thread.
"""

import contextlib
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from expt._base.processes import stop_signals_blocked
from expt.dist.group import exit_now
from expt.dist.signals import StopSignals, asks_for_stop
from expt.errors import Failure, Interrupted, TrainingError

Item = TypeVar("Item")

_TICK = 0.25
_GRACE = 5.0  # seconds; well within the 30 that SLURM leaves a job by default
_TIMES_THE_LONGEST = 3  # data that has always been slow is not taken to hang
_BREAK = signal.SIGURG  # which nothing else uses, and which is ignored without a handler


class ReadAbandoned(Interrupted):
    """A signal has asked for a stop, and the data did not come."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.signal = signal.Signals(signal_number)

    @classmethod
    def by(cls, number: int) -> "ReadAbandoned":
        return cls(
            f"Interrupted by {signal.Signals(number).name} while the data hung, so this step could not be saved. "
            "To go on from the last checkpoint, run the same command again.",
            number,
        )


def timed_out(timeout: float) -> TrainingError:
    return TrainingError(
        f"A loader worker gave no batch in {timeout:g} seconds. Raise dist.timeout if the data is "
        "that slow, or look for the hang with engine.workers=0."
    )


class _Break(BaseException):
    """Breaks off a read, also in a data set that catches every Exception and tries again."""


@dataclass
class _Wait:
    timeout: float | None
    seconds: float = 0.0  # without the time for which the process was suspended
    error: Interrupted | TrainingError | None = None
    broken_at: float = 0.0


class HangWatch:
    """Watches the reads of one loader, from the first until `close`. Only the main thread's can be broken off."""

    def __init__(self) -> None:
        self._wait: _Wait | None = None
        self._longest = 0.0
        self._undo: contextlib.ExitStack | None = None

    @property
    def can_break(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def call(self, read: Callable[[], Item], timeout: float | None) -> Item:
        if self._undo is None:
            self._undo = self._start() if self.can_break else contextlib.ExitStack()
        wait, outer = _Wait(timeout), self._wait
        try:
            try:
                self._wait = wait
                return read()
            finally:
                self._wait = outer
        except _Break as at:
            assert wait.error is not None
            if timeout is None:  # the read was in this process
                place = traceback.extract_tb(at.__traceback__)[-2]
                wait.error.add_note(f"It hung in {place.name}, at {place.filename}, line {place.lineno}.")
            raise wait.error from None
        finally:
            self._longest = max(self._longest, wait.seconds)

    def unwatched(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items` without timing the wait for them, which may be one for a sampler or for other ranks."""
        outer, self._wait = self._wait, None
        for item in items:
            self._wait = outer
            yield item
            outer, self._wait = self._wait, None
        self._wait = outer

    def close(self) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None

    def _start(self) -> contextlib.ExitStack:
        undo, (heard, told) = contextlib.ExitStack(), os.pipe()
        undo.callback(os.close, heard)
        undo.callback(signal.signal, _BREAK, signal.signal(_BREAK, self._break_off) or signal.SIG_DFL)
        thread = threading.Thread(target=self._watch, args=(heard,), name="expt-hangs", daemon=True)
        with stop_signals_blocked():
            thread.start()
        undo.callback(os.close, told)
        undo.callback(thread.join)
        undo.callback(os.write, told, b"\0")  # workers hold the pipe open, so closing it would not end the thread
        # Python runs a handler only when compiled code returns, but it writes the signal's number here at once.
        os.set_blocking(told, False)
        if (taken := signal.set_wakeup_fd(told)) == -1:
            undo.callback(signal.set_wakeup_fd, -1)
        else:
            signal.set_wakeup_fd(taken)
        return undo

    def _break_off(self, number: int, frame: FrameType | None) -> None:
        if self._wait is not None and self._wait.error is not None:
            raise _Break

    def _watch(self, heard: int) -> None:
        poll = select.poll()
        poll.register(heard, select.POLLIN)
        while True:
            wait, before = self._wait, time.monotonic()
            numbers = os.read(heard, 256) if poll.poll(1000 * _TICK) else b""
            if 0 in numbers:
                return
            for number in filter(asks_for_stop, numbers):
                StopSignals.requested = StopSignals.requested or number
            if wait is not None and wait is self._wait:
                wait.seconds += min(time.monotonic() - before, 4 * _TICK)
                self._check(wait)

    def _check(self, wait: _Wait) -> None:
        if wait.error is not None:
            if wait.seconds - wait.broken_at > _GRACE:  # it is in compiled code, or has caught even _Break
                exit_now(Failure.of(wait.error))
            return
        if StopSignals.requested and wait.seconds > max(_GRACE, _TIMES_THE_LONGEST * self._longest):
            error: Interrupted | TrainingError = ReadAbandoned.by(StopSignals.requested)
        elif wait.timeout is not None and wait.seconds > wait.timeout:
            error = timed_out(wait.timeout)
        else:
            return
        wait.error, wait.broken_at = error, wait.seconds
        signal.pthread_kill(threading.main_thread().ident or 0, _BREAK)
