"""Loader processes, which last as long as the run and never outlive it."""

import functools
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from expt._base.compat import forget_being_a_worker, shut_down_workers
from expt._base.processes import init_worker_process, stop_signals_blocked
from expt.errors import ExptError, TrainingError


class _ErrorsAsValues(Dataset[Any]):
    """torch would bury the one message of an ExptError in a traceback."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._fetcher[key]
        except ExptError as error:
            return error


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

    def __init__(self, fetcher: Any, count: int, pin_memory: bool, timeout: float, hidden: bool = False) -> None:
        self._fetcher, self._count, self._pin_memory, self._timeout = fetcher, count, pin_memory, timeout
        self._keys, self._hidden = _Keys(), hidden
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
            timeout=self._timeout,
            worker_init_fn=functools.partial(_start_worker, os.getpid(), self._hidden),
        )

    def read(self, keys: Iterable[Any]) -> Iterator[Any]:
        if not self._count:
            yield from map(self._fetcher.__getitem__, keys)
            return
        self._keys.current = keys
        others = set(multiprocessing.active_children())
        with stop_signals_blocked():
            self._iterator = iter(self._loader)
        self._processes |= set(multiprocessing.active_children()) - others
        while (fetched := self._next()) is not None:
            if isinstance(fetched, ExptError):
                raise fetched
            yield fetched

    def _next(self) -> Any:
        try:
            return next(self._iterator, None)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
            raise TrainingError(
                f"A loader worker gave no batch in {self._timeout:g} seconds. Raise dist.timeout if the data is "
                "that slow, or look for the hang with engine.workers=0."
            ) from error

    def close(self) -> None:
        if self._iterator is not None:
            shut_down_workers(self._iterator)  # a traceback can put garbage collection off until exit
            self._iterator = None
            del self._loader
        for process in self._processes:  # a busy worker ignores the SIGTERM that torch ends on
            process.kill()
            process.join()
