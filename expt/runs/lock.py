"""One process at a time in a run folder, which also tells a live run from a dead one."""

import errno
import fcntl
import os
import socket
import time
from pathlib import Path
from typing import Any

from expt.errors import ConfigError
from expt.runs.records import read_result

LOCK_FILE = ".lock"
_held: set[Path] = set()  # a POSIX lock does not exclude its own process


class RunLock:
    """A POSIX record lock. The system drops it when its holder dies, and, unlike the `flock` behind
    the filelock package, forked loader workers do not inherit it and so cannot keep it alive.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / LOCK_FILE
        if self._path in _held:
            raise ConfigError(f"{folder} is in use by another run in this process. Give each its own folder.")
        self._descriptor = self._acquire(folder)
        _held.add(self._path)

    def _acquire(self, folder: Path) -> int:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                holder = os.read(descriptor, 4096).decode(errors="replace").strip() or "a process that just began"
                os.close(descriptor)
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise ConfigError(
                        f"{folder} is in use by {holder}. Wait for it or stop it; for a second run beside it, "
                        "add name=LABEL."
                    ) from None
                raise ConfigError(
                    f"Cannot lock {folder}: {error.strerror}. Put the run on a file system with POSIX locks."
                ) from error
            if self._path.exists() and os.path.samestat(os.fstat(descriptor), self._path.stat()):
                break
            os.close(descriptor)  # its last holder removed the file while we were opening it
        job = f" (SLURM job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{job} since {time.ctime()}".encode())
        return descriptor

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        _held.discard(self._path)


def is_held(folder: Path) -> bool:
    """Only looks, so it never keeps a run from starting."""
    path = folder.resolve() / LOCK_FILE
    if path in _held:  # closing the file here would drop the lock
        return True
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(descriptor)
    return False


def state_of(folder: Path, record: dict[str, Any]) -> str:
    """Its recorded status, or `died` if that is `running` and no process holds the folder."""
    if record["status"] != "running" or is_held(folder):
        return str(record["status"])
    status = (read_result(folder) or record)["status"]  # it may have ended since the record was read
    return "died" if status == "running" else str(status)
