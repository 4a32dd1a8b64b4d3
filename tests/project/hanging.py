"""Data that hangs. HANG_AT=size:count:rank names a split by its size, and counts one process's reads of it."""

import ctypes
import os
import signal
import time
import traceback
from pathlib import Path

import mine

import expt


def _hang(how):
    Path("hanging").touch()
    if how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if how == "compiled":  # a lock that is taken twice, for which no signal returns to Python
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
    while True:
        try:
            time.sleep(200)
        except Exception:  # noqa: BLE001
            continue


class Blobs(mine.Blobs):
    reads = 0

    def __getitem__(self, index):
        self.reads += any(Path(frame.filename).name == "workers.py" for frame in traceback.extract_stack())
        place = ":".join(map(str, (self.size, self.reads, expt.dist.rank())))
        if os.environ.get("HANG_AT") in (place, "any read"):
            _hang(os.environ.get("HOW"))
        return super().__getitem__(index)


class Stream(mine.Stream):
    def __init__(self, size):
        self.blobs, self.position = Blobs(size), 0
