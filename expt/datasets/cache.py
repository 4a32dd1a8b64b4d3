"""Where data sets live, and prepared arrays: built once under a lock, published by a rename, then memory-mapped."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expt._base.files import cache_root, expanded, flush_to_disk
from expt._base.locks import exclusively
from expt.errors import DataError

log = logging.getLogger(__name__)
CACHE_ELSEWHERE = "set EXPT_CACHE to a folder on another one"


def data_root(root: str | Path | None) -> Path:
    return expanded(root or os.environ.get("EXPT_DATA") or cache_root() / "data").absolute()


_MANIFEST = "sizes.json"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _MANIFEST}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_text()) == _sizes(folder))
    except (OSError, ValueError):
        return False


def _place(label: str, recipe: Any, sources: Any) -> Path:
    return cache_root() / "prepared" / f"{label}-{_digest(recipe)}" / _digest(sources)


def is_cached(label: str, recipe: Any, sources: Any) -> bool:
    return _is_whole(_place(label, recipe, sources))


class CacheError(DataError):
    """No fault of the file that was being prepared."""


def cached_folder(label: str, recipe: Any, sources: Any, build: Callable[[Path], None]) -> Path:
    """A folder filled by `build`. Each `recipe` has one, which is rebuilt when `sources` change."""
    home = (folder := _place(label, recipe, sources)).parent
    if _is_whole(folder):
        return folder
    try:
        with exclusively(home / "lock", f"preparing {label}", CACHE_ELSEWHERE):
            if not _is_whole(folder):
                _rebuild(folder, build)
    except OSError as error:
        raise CacheError(
            f"Cannot write the prepared data in {home}: {error.strerror or error}. "
            "Free some space, or set EXPT_CACHE to another folder."
        ) from error
    return folder


def _rebuild(folder: Path, build: Callable[[Path], None]) -> None:
    staging = folder.with_name("building")
    shutil.rmtree(staging, ignore_errors=True)  # a killed builder's
    staging.mkdir()
    try:
        build(staging)
        (staging / _MANIFEST).write_text(json.dumps(_sizes(staging)))
        for path in staging.iterdir():
            flush_to_disk(path)
        # Runs that still map an outdated cache keep their data: POSIX frees it when they end.
        for outdated in [path for path in folder.parent.iterdir() if path.is_dir() and path != staging]:
            log.info("Replacing prepared data that is outdated or damaged: %s", outdated)
            shutil.rmtree(outdated, ignore_errors=True)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
