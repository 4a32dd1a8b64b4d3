"""Loader processes, which last as long as the run and never outlive it."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from expt._base.compat import forget_being_a_worker, shut_down_workers
from expt._base.limits import LONGEST_WAIT
from expt._base.processes import init_worker_process, stop_signals_blocked
from expt.data.hangs import HangWatch, timed_out
from expt.data.mapped_arrays import MappedArrays
from expt.errors import ConfigError, ExptError

_SECONDS_TO_END = 2  # for all workers together; torch would wait five for each one that hangs


class _ErrorsAsValues(Dataset[Any]):
    """torch would bury the one message of an ExptError in a traceback."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher, self._arrays = fetcher, MappedArrays()

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._fetcher[key]
        except ExptError as error:
            return error
        except RuntimeError as error:
            if "CUDA in forked subprocess" not in str(error):
                raise
            return ConfigError("The data uses the GPU, which a loader worker cannot. Set engine.workers=0.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Only for a worker that is spawned, as on a Mac. A forked one shares this process's memory."""
        return _unpacked, (self._arrays.pickled(self._fetcher),)


def _unpacked(pickled: bytes) -> _ErrorsAsValues:
    return _ErrorsAsValues(pickle.loads(pickled))


class _Keys:
    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        # A generator, because torch asks for iterators that it then does not use.
        yield from self.current


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(parent_pid: int, is_hidden: bool, worker: int) -> None:
    init_worker_process(parent_pid)
    if is_hidden:
        forget_being_a_worker()


class Workers:
    """Gives `fetcher[key]` for each key, in order, in `count` processes or, for 0, in this one.

    If they are `hidden`, torch's `get_worker_info` does not tell of them.
    """

    def __init__(
        self, fetcher: Any, count: int, pin_memory: bool, timeout: float, watch: HangWatch, hidden: bool = False
    ) -> None:
        self._fetcher, self._count, self._pin_memory, self._timeout = fetcher, count, pin_memory, timeout
        self._keys, self._watch, self._hidden = _Keys(), watch, hidden
        self._iterator: Any = None
        self._processes: set[Any] = set()

    @functools.cached_property
    def _loader(self) -> DataLoader[Any]:
        return DataLoader(
            _ErrorsAsValues(self._fetcher),
            batch_size=None,
            sampler=self._keys,
            collate_fn=_unchanged,
            num_workers=self._count,
            persistent_workers=True,
            pin_memory=self._pin_memory,
            timeout=0 if self._watch.can_break else min(self._timeout, LONGEST_WAIT),
            worker_init_fn=functools.partial(_start_worker, os.getpid(), self._hidden),
        )

    def read(self, keys: Iterable[Any]) -> Iterator[Any]:
        if not self._count:
            for key in keys:
                yield self._watch.call(functools.partial(self._fetcher.__getitem__, key), None)
            return
        if self._iterator is None:  # they start without work, since asking for a key may hang too
            self._keys.current = ()
            others = set(multiprocessing.active_children())
            with stop_signals_blocked():
                self._iterator = iter(self._loader)
            self._processes |= set(multiprocessing.active_children()) - others
        self._keys.current = self._watch.unwatched(keys)
        self._wait_for(lambda: iter(self._loader))  # the same iterator, once each worker has answered
        while (fetched := self._wait_for(lambda: next(self._iterator, None))) is not None:
            if isinstance(fetched, ExptError):
                raise fetched
            yield fetched

    def _wait_for(self, answer: Callable[[], Any]) -> Any:
        try:
            return self._watch.call(answer, self._timeout)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
            raise timed_out(self._timeout) from error

    def _kill(self) -> None:
        for process in self._processes:  # a busy worker ignores the SIGTERM that torch ends on
            process.kill()

    def close(self) -> None:
        if self._iterator is not None:
            timer = threading.Timer(_SECONDS_TO_END, self._kill)
            timer.start()
            with contextlib.suppress(RuntimeError):  # torch's report of that kill
                shut_down_workers(self._iterator)  # a traceback can put garbage collection off until exit
            timer.cancel()
            timer.join()
            self._iterator = None
            del self._loader
        self._kill()
        for process in self._processes:
            process.join()
