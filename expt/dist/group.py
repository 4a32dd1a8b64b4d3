"""The process group, which is made once for the life of the process, and how its ranks fail together."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as c10d

from expt._base.compat import collectives_begun
from expt._base.limits import LONGEST_WAIT
from expt._base.processes import usable_cores
from expt.dist.environment import Environment, environment
from expt.dist.rendezvous import is_loopback, rendezvous
from expt.dist.settings import Dist
from expt.dist.watchdog import PeerWatchdog, RankZeroWatchdog, Watchdog, exit_process
from expt.errors import Failure

_LEAST_SECONDS_TO_CONNECT = 120  # ranks start at different times, whatever dist.timeout says
_FOREVER = timedelta(seconds=LONGEST_WAIT)


@dataclass
class Group:
    control: Any  # a gloo group for small values and objects, beside the default one for gradients
    watchdog: Watchdog
    made_default: bool


class AlreadyReported(SystemExit):
    """The job has failed or was interrupted, and that has been reported."""


_group: Group | None = None
_calls = 0  # of `init_group`, which each of expt's collectives makes
_listeners: list[Callable[[Failure], None]] = []


def _report(failure: Failure) -> None:
    if environment().rank:  # it speaks for a rank 0 that cannot
        sys.stderr = sys.__stderr__
    for listener in _listeners[::-1] or [Failure.show]:
        listener(failure)


def _choose_interface(address: str, on_one_machine: bool) -> None:
    """Have gloo use `address`. It would take what the host's name resolves to, which others often cannot reach."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ("127.0.0.1" if is_loopback(address) else address) for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if on_one_machine:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


@contextlib.contextmanager
def _without_greetings() -> Iterator[None]:
    """Hide gloo's announcements of its connections from standard output, where a command may be writing JSON."""
    output = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def cores_for_each(here: Environment) -> int:
    granted, physical = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)), psutil.cpu_count(logical=False) or 1
    if here.launcher in ("expt", "torchrun"):  # these start all their ranks within what one process was granted
        return min(granted or physical, usable_cores()) // here.local_size
    return granted or physical // here.local_size


def init_group(settings: Dist | None = None, key: str = "", folder: Path = Path()) -> Group | None:
    """The process group, which the first call makes. A single process has none."""
    global _group, _calls
    here = environment()
    if here.size == 1:
        return None
    _calls += 1
    if _group is None:
        _group = _create_group(here, settings or Dist(), key, folder)
        atexit.register(destroy_group)
    elif settings is not None:
        _group.watchdog.timeout = settings.timeout
    return _group


def _create_group(here: Environment, settings: Dist, key: str, folder: Path) -> Group:
    peers = rendezvous(here, key, folder, min(max(settings.timeout, _LEAST_SECONDS_TO_CONNECT), LONGEST_WAIT))
    groups: list[Any] = []

    def count() -> list[int]:
        return [collectives_begun(group, _calls) for group in groups] or [0, 0]

    watchdog = (PeerWatchdog if here.rank else RankZeroWatchdog)(peers.links, count, _report, settings.timeout)
    watchdog.start()
    _choose_interface(peers.own_address, here.on_one_machine)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores_for_each(here))))
    made_default = not c10d.is_initialized()
    if made_default:
        on_gpus = settings.device in ("auto", "cuda") and torch.cuda.is_available()
        if on_gpus:
            torch.cuda.set_device(here.local_rank % torch.cuda.device_count())
        # The watchdog enforces dist.timeout. torch's own limit is for the deadlocks that the watchdog cannot see.
        limit = timedelta(seconds=min(2 * settings.timeout + 600, LONGEST_WAIT))
        backend = "nccl" if on_gpus else "gloo"
        with _without_greetings():
            c10d.init_process_group(backend, store=peers.store, rank=here.rank, world_size=here.size, timeout=limit)
    with _without_greetings():
        control = c10d.new_group(backend="gloo", timeout=_FOREVER)
    groups += [c10d.group.WORLD, control]
    return Group(control, watchdog, made_default)


def destroy_group() -> None:
    global _group
    group, _group = _group, None
    if group is not None:
        group.watchdog.stop()
        if group.made_default and c10d.is_initialized():
            c10d.destroy_process_group()


def no_timeout() -> contextlib.AbstractContextManager[None]:
    """Suspend dist.timeout for a block of any length, such as one that prepares data."""
    return contextlib.nullcontext() if _group is None else _group.watchdog.no_timeout()


@contextlib.contextmanager
def on_failure(listener: Callable[[Failure], None]) -> Iterator[None]:
    """Tell `listener` if the job fails during the block. On several ranks, one of them is told, and all exit."""
    global _group
    _listeners.append(listener)
    try:
        yield
    except AlreadyReported:
        raise
    except BaseException as error:
        if _group is None:
            listener(Failure.of(error))
            raise
        status = _group.watchdog.fail(Failure.of(error))
        _group = None  # with the others gone, it cannot be destroyed
        raise AlreadyReported(status) from None
    finally:
        _listeners.remove(listener)


def exit_now(failure: Failure) -> NoReturn:
    """Show and record a failure and exit, from another thread, when the main one will never come back."""
    try:
        if _group is None:
            _report(failure)
        else:
            _group.watchdog.fail(failure)
    finally:
        exit_process(failure.status)


def failing_together() -> contextlib.AbstractContextManager[None]:
    """On several ranks, a failure within the block is shown once and ends them all, unless a caller sees to that."""
    return on_failure(Failure.show) if _group is not None and not _listeners else contextlib.nullcontext()
