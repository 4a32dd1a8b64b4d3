"""Reading many files on all cores, and saying in one message which of them cannot be used."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from expt._base.processes import init_worker_process, stop_signals_blocked, usable_cores
from expt.data.progress import progress
from expt.errors import DataError
from expt.formats.limits import within_memory
from expt.formats.tree import FileTree

File = TypeVar("File")
Content = TypeVar("Content")


def _become_reader(parent_pid: int) -> None:
    init_worker_process(parent_pid, [signal.SIGINT])
    gc.freeze()  # collecting would touch, and so copy, every object that the fork inherited


def _content_or_error(read: Callable[[FileTree, File], Content], tree: FileTree, file: File) -> Content | DataError:
    try:
        with within_memory():
            return read(tree, file)
    except DataError as error:
        return error


@contextlib.contextmanager
def reading(
    tree: FileTree, files: Sequence[File], read: Callable[[FileTree, File], Content]
) -> Iterator[Iterator[tuple[File, Content | DataError]]]:
    """Each file with what `read` made of it, in order."""
    workers = min(usable_cores(), len(files), 16)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _become_reader, (os.getpid(),))

    def counted(advance: Callable[[int], None]) -> Iterator[tuple[File, Content | DataError]]:
        for pair in zip(files, results, strict=True):
            advance(1)
            yield pair

    try:
        with stop_signals_blocked():
            at_once = min(16, 1 + len(files) // (8 * workers))
            results = pool.map(functools.partial(_content_or_error, read, tree), files, chunksize=at_once)
        with progress(f"Preparing {len(files):,} files of {tree.path} (once)", len(files)) as advance:
            yield counted(advance)
    except BrokenProcessPool as error:
        raise DataError(
            f"A process that was reading the files of {tree.path} died, perhaps for lack of memory: {workers} files "
            "are read at once, and text takes about eight times its size. Split the largest, or run with more memory."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def bad_files_error(tree: FileTree, causes: Sequence[str], alternative: str = "") -> DataError:
    listed = "".join(f"  {cause}\n" for cause in causes)
    advice = "Do as their lines say, or else mend" if any("; " in cause for cause in causes) else "Mend"
    return DataError(
        f"{len(causes)} file(s) in {tree.path} cannot be used:\n{listed}{advice}, replace or remove them{alternative}."
    )
