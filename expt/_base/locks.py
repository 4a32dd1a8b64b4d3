"""Taking turns through a lock file, and what to say where the file system has no locks."""

import contextlib
import errno
import fcntl
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from expt.errors import ConfigError

log = logging.getLogger(__name__)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
RUNS_ELSEWHERE = "keep the runs on another one, by making ./outputs a link to a folder there"


def no_locks(folder: Path, error: Exception, remedy: str) -> ConfigError:
    cause = error.strerror if isinstance(error, OSError) else "it has no flock"
    return ConfigError(
        f"The file system of {folder} has no working locks ({cause}), so two processes could overwrite each other's "
        f"files there. Have it mounted with locks (Lustre: flock; NFS: without nolock), or {remedy}."
    )


@contextlib.contextmanager
def exclusively(lock_file: Path, work: str, remedy: str) -> Iterator[None]:
    """Hold a lock within the block. A wait for another holder is announced as one for `work`."""
    import filelock  # which takes a while, and most commands take no such lock

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file)
    try:
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:  # which its older releases also raise where the file system refuses the lock
            with tempfile.TemporaryFile(dir=lock_file.parent) as trial:
                fcntl.flock(trial, fcntl.LOCK_EX)
            log.info("Waiting for another process that is %s", work)
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        raise no_locks(lock_file.parent, error, remedy) from error
    try:
        yield
    finally:
        lock.release()
