"""The files of a folder, and what their paths say about their split."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from expt.errors import DataError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def splits_in_path(file: str) -> set[str]:
    """The splits that the folders above a file are named after."""
    folders = (part.lower() for part in PurePosixPath(file).parts[:-1])
    return {SPLIT_NAMES[folder] for folder in folders if folder in SPLIT_NAMES}


def is_litter(part: str) -> bool:
    return part.startswith(".") or part.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _walk(folder: str, prefix: str, parents: frozenset[str], top_only: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    real = os.path.realpath(folder)
    if real in parents:  # a link to a folder above
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                status = entry.stat(follow_symlinks=entry.is_file())  # a broken link fails when it is read
                # The change time also moves when a tool replaces a file but keeps its modification time.
                yield prefix + entry.name, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            elif not top_only:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real}, top_only)


def file_stamps(folder: Path, top_only: bool = False) -> dict[str, tuple[int, ...]]:
    """Each file's relative name, with its size and other numbers that change when its content does."""
    try:
        return dict(sorted(_walk(str(folder), "", frozenset(), top_only)))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
