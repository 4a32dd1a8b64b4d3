"""Which files a command may replace: only expt's own outputs, unchanged, that no run depends on.

Many formats have no room for a signature, so the outputs' hashes are noted in the user's state folder. An output is
known under any name, and no longer once someone has changed it.
"""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from expt._base.files import atomic_writer, short_path
from expt.errors import ConfigError
from expt.runs.dependants import paths_needed, runs_around
from expt.runs.records import CONFIG_FILE, RESULT_FILE
from expt.upgrades import EARLIER_OUTPUT_NOTES

log = logging.getLogger(__name__)


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _page_of(key: str) -> Path:
    """The file in which a key is noted. There are 4,096, so that a million outputs make neither many nor long ones."""
    return platformdirs.user_state_path("expt") / "outputs" / hashlib.sha256(key.encode()).hexdigest()[:3]


def _is_noted(key: str) -> bool:
    page = _page_of(key)
    with contextlib.suppress(OSError):  # what cannot be read is not known
        if key.encode() in page.read_bytes().split():
            return True
    return os.path.exists(page.parent.with_name(EARLIER_OUTPUT_NOTES) / key)  # noqa: PTH110


def _place_key(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]


def note_output(draft: Path, path: Path) -> None:
    """Note that `draft` is about to become the output `path`. Its size is noted too, so that few files need be read."""
    size = draft.stat().st_size
    keys = str(size), f"{size}/{_digest_of(draft)}", _place_key(path)
    try:
        for key in (key for key in keys if not _is_noted(key)):
            _page_of(key).parent.mkdir(parents=True, exist_ok=True)
            with _page_of(key).open("a") as page:
                page.write(f"\n{key}\n")
    except OSError as error:
        log.warning("Cannot note %s as expt's output (%s), so it may not be replaced later.", path, error.strerror)


def is_output(path: Path) -> bool:
    """Whether a file has the content of one that expt wrote for this user."""
    try:
        return (
            path.is_file() and _is_noted(size := str(path.stat().st_size)) and _is_noted(f"{size}/{_digest_of(path)}")
        )
    except OSError:  # what cannot be read is not known
        return False


def was_noted_before(path: Path) -> bool:
    """Whether an output's content was noted before this file came to its place, so that it may be a copy of that."""
    page = _page_of(f"{path.stat().st_size}/{_digest_of(path)}")
    return not page.exists() or page.stat().st_mtime_ns <= path.stat().st_ctime_ns


@contextlib.contextmanager
def output_writer(path: Path) -> Iterator[BinaryIO]:
    """An `atomic_writer` whose file is noted as an output."""
    with atomic_writer(path) as file:
        yield file
        file.flush()
        note_output(Path(file.name), path)


class OutputGuard:
    """Says, before a command's work, whether its files may be written.

    `source` is the checkpoint that the command uses, beside whose run others are looked for. If a run names `folder`,
    or a folder within it, that run depends on the files that were there when it began.
    """

    def __init__(self, source: Path | None = None, folder: Path | None = None) -> None:
        self._source, self._folder = source, folder and Path(os.path.realpath(folder))

    @functools.cached_property
    def _named(self) -> dict[str, list[tuple[Path, Path]]]:
        """The paths that runs name, each with its run, by their last parts."""
        named: dict[str, list[tuple[Path, Path]]] = {}
        known: dict[str, set[Path]] = {}
        for run in runs_around(self._source.absolute().parents[2:3] if self._source else ()):
            with contextlib.suppress(ConfigError):  # a run whose config is damaged cannot be taken up
                for path in paths_needed(run, known):
                    named.setdefault(path.name, []).append((path, run))
        return named

    def _counts(self, folder: Path) -> bool:
        """Whether naming a folder means its files. That of a project or of a run is named for other reasons."""
        is_within = self._folder is not None and folder.is_relative_to(self._folder)
        return is_within and not Path.cwd().is_relative_to(folder) and not (folder / RESULT_FILE).exists()

    def _dependant(self, file: Path) -> Path | None:
        file = file.resolve()
        for place in (file, *filter(self._counts, file.parents)):
            for path, run in self._named.get(place.name, ()):
                was_there = file.stat().st_mtime <= (run / CONFIG_FILE).stat().st_mtime
                has_moved = not os.path.exists(path)  # noqa: PTH110 (with its project, maybe)
                if path == file or (was_there and (path == place or has_moved)):
                    return run
        return None

    def objection(self, path: Path, *, looks_own: bool = False, overwrite: bool = False) -> str | None:
        """Why `path` must not be written, as the end of a sentence that begins with it; None if it may be.

        `looks_own` says that its place or content shows it to be expt's. That decides only where nothing was noted, as
        for the output of another user or machine. `overwrite` gives up any file that no run depends on.
        """
        if not os.path.lexists(path):
            return None
        if not path.is_file():  # the new file would take the place of a device or a pipe, not go into it
            return "is a folder" if path.is_dir() else "is no ordinary file"
        if run := self._dependant(path):
            return f"is an input of the run {short_path(run)}"
        if path.is_symlink() and not overwrite:
            return "is a link"
        if overwrite or not path.stat().st_size or is_output(path):
            return None
        if _is_noted(_place_key(path)):
            return "has been changed since expt wrote it"
        return None if looks_own else "exists, and is not known as an earlier output of expt"

    def check(self, path: Path, option: str = "--out", *, looks_own: bool = False) -> None:
        """Refuse a file that must not be written. `option` is what chose its place."""
        if objection := self.objection(path, looks_own=looks_own):
            raise ConfigError(f"{short_path(path)} {objection}. Choose another {option}, or remove it if unneeded.")
