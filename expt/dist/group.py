"""Joining the other ranks, once for the life of the process, and ending together."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as c10d

from expt.dist.launchers import Place, place
from expt.dist.rendezvous import is_loopback, meet
from expt.dist.settings import Dist
from expt.dist.watch import FirstWatch, OtherWatch, Watch
from expt.failure import Failure
from expt.processes import usable_cores

_LEAST_SECONDS_TO_MEET = 120  # ranks start at different times, whatever dist.timeout says
_FOREVER = timedelta(days=20)


@dataclass
class Group:
    control: Any  # a gloo group for small values and objects, beside the default one for gradients
    watch: Watch
    made_default: bool


class Ended(SystemExit):
    """The job has failed or was interrupted, and that has been reported."""


_group: Group | None = None
_listeners: list[Callable[[Failure], None]] = []


def _report(failure: Failure) -> None:
    if place().rank:  # it speaks for a rank 0 that cannot
        sys.stderr = sys.__stderr__
    for listener in _listeners[::-1] or [Failure.show]:
        listener(failure)


def _choose_interface(address: str, on_one_machine: bool) -> None:
    """gloo would use whatever the host's name resolves to, which other machines often cannot reach."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ("127.0.0.1" if is_loopback(address) else address) for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if on_one_machine:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def cores_for_each(here: Place) -> int:
    granted, physical = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)), psutil.cpu_count(logical=False) or 1
    if here.launcher in ("expt", "torchrun"):  # these start all their ranks within what one process was granted
        return min(granted or physical, usable_cores()) // here.local_size
    return granted or physical // here.local_size


def join(settings: Dist | None = None, occasion: str = "", folder: Path = Path()) -> Group | None:
    """None in a single process."""
    global _group
    here = place()
    if here.size == 1:
        return None
    if _group is None:
        _group = _form(here, settings or Dist(), occasion, folder)
        atexit.register(leave)
    elif settings is not None:
        _group.watch.timeout = settings.timeout
    return _group


def _form(here: Place, settings: Dist, occasion: str, folder: Path) -> Group:
    meeting = meet(here, occasion, folder, max(settings.timeout, _LEAST_SECONDS_TO_MEET))
    groups: list[Any] = []

    def count() -> list[int]:
        return [group._get_sequence_number_for_group() for group in groups] or [0, 0]

    watch = (OtherWatch if here.rank else FirstWatch)(meeting.links, count, _report, settings.timeout)
    watch.start()
    _choose_interface(meeting.own_address, here.on_one_machine)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores_for_each(here))))
    made_default = not c10d.is_initialized()
    if made_default:
        on_gpus = settings.device in ("auto", "cuda") and torch.cuda.is_available()
        if on_gpus:
            torch.cuda.set_device(here.local_rank % torch.cuda.device_count())
        # The watch enforces dist.timeout. torch's own limit is for the deadlocks that the watch cannot see.
        limit = min(timedelta(seconds=2 * settings.timeout + 600), _FOREVER)
        backend = "nccl" if on_gpus else "gloo"
        c10d.init_process_group(backend, store=meeting.store, rank=here.rank, world_size=here.size, timeout=limit)
    control = c10d.new_group(backend="gloo", timeout=_FOREVER)
    groups += [c10d.group.WORLD, control]
    return Group(control, watch, made_default)


def leave() -> None:
    global _group
    group, _group = _group, None
    if group is not None:
        group.watch.leave()
        if group.made_default and c10d.is_initialized():
            c10d.destroy_process_group()


def patient() -> contextlib.AbstractContextManager[None]:
    """For work of any length, such as preparing data, which dist.timeout is not to cut short."""
    return contextlib.nullcontext() if _group is None else _group.watch.patient()


@contextlib.contextmanager
def on_failure(listener: Callable[[Failure], None]) -> Iterator[None]:
    """Tell `listener` if the job fails during the block. On several ranks, one of them is told, and all exit."""
    global _group
    _listeners.append(listener)
    try:
        yield
    except Ended:
        raise
    except BaseException as error:
        if _group is None:
            listener(Failure.of(error))
            raise
        status = _group.watch.fail(Failure.of(error))
        _group = None  # with the others gone, there is nobody to take leave of
        raise Ended(status) from None
    finally:
        _listeners.remove(listener)
