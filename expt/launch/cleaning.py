"""`expt clean`: what can be deleted among the runs, what must stay and why, and the deleting."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from expt._base.files import cache_root
from expt.dist import slurm
from expt.errors import ConfigError
from expt.launch.freezing import JOB_PREFIX, LAUNCH_PREFIX
from expt.launch.sweep.submissions import waiting_in
from expt.runs.code import CODE_FOLDER
from expt.runs.compare.reading import distinct_runs, find_runs, read_runs
from expt.runs.identity import starting_points
from expt.runs.lock import InUse, RunLock, is_any_held, is_held
from expt.runs.previous import CONTENTS
from expt.runs.records import CONFIG_FILE, RESULT_FILE, RunRecord, config_as_written, read_record, status_of

KINDS = {
    "failed": "failed runs",
    "displaced": "earlier attempts, in previous/",
    "pruned": "the checkpoints of pruned runs",
    "checkpoints": "spare checkpoints of finished runs",
    "code": "copies of code that no run needs",
    "caches": "prepared data, of all your projects",
}
_DOOMED = ".deleting-"  # renamed first, so that a kill leaves no half of a run


@dataclass
class Item:
    kind: str
    paths: list[Path]
    run: Path | None = None  # whose lock is taken, and whose record must not have changed
    record: RunRecord | None = None
    kept_because: str | None = None

    @property
    def bytes(self) -> int:
        """The space that deleting it frees. A file that has another name elsewhere frees none."""
        files = (each for path in self.paths for each in (path.rglob("*") if path.is_dir() else [path]))
        links: dict[int, list[os.stat_result]] = {}
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                if not file.is_dir():
                    links.setdefault((status := file.lstat()).st_ino, []).append(status)
        return sum(names[0].st_size for names in links.values() if len(names) >= names[0].st_nlink)


@dataclass
class _Census:
    """The runs that are looked at, and all that are known to depend on one."""

    records: dict[Path, RunRecord] = field(default_factory=dict)
    live: set[Path] = field(default_factory=set)
    needed: dict[str, str] = field(default_factory=dict)  # by a folder's name, which outlasts a move: who needs it
    unreadable: Path | None = None  # a config, which may name any run

    def why_kept(self, run: Path) -> str | None:
        if run in self.live:
            return "it is running or queued"
        if run.name in self.needed:
            return f"{self.needed[run.name]} starts from it"
        if self.unreadable:
            return f"{self.unreadable} cannot be read, and may start from it"
        if self.records[run].status != "finished" and any(map(_may_be_finished, run.glob("previous/*"))):
            return "an earlier attempt is its only finished one"
        return None


def _may_be_finished(attempt: Path) -> bool:
    try:
        return status_of(attempt) == "finished"
    except ConfigError:
        return True


def _take_census(runs: Sequence[Path], parents: Iterable[Path], warn: Callable[[str], None]) -> _Census:
    census = _Census()
    starts: dict[Path, list[str]] = {}
    for stored in read_runs(runs, warn):
        census.records[stored.folder] = stored.record
    for run in (run for run in runs if (run / CONFIG_FILE).exists()):  # also one whose other files are damaged
        try:
            starts[run] = starting_points(config_as_written(run))
        except (AttributeError, ConfigError):
            census.unreadable = run / CONFIG_FILE
    census.live = {run for run in runs if is_held(run)}
    for parent in parents:
        waiting = waiting_in(parent)
        census.live |= waiting.keys()
        starts |= {run: [*starts.get(run, ()), *paths] for run, paths in waiting.items()}
    for run, paths in starts.items():
        others = [path for path in map(Path, paths) if run not in path.resolve().parents]
        census.needed |= {part: run.name for path in others for part in path.parts}
    return census


def _spare_checkpoints(record: RunRecord) -> list[Path]:
    """The numbered and damaged checkpoints, if the run's result has its own name. Milestones were asked for."""
    folder = record.folder / "checkpoints"
    if not (folder / "last.pt").is_file() or (record.best_step and not (folder / "best.pt").is_file()):
        return []
    results = [each for each in (folder / "best.pt", folder / "last.pt") if each.is_file()]
    spare = [*folder.glob("step-*.pt"), *folder.glob("*.damaged"), *folder.glob(".*.partial")]
    return sorted(path for path in spare if not any(map(path.samefile, results)))


def _items_in(run: Path, record: RunRecord) -> Iterator[tuple[str, list[Path]]]:
    earlier = sorted(each for each in run.glob("previous/*") if each.name.isdecimal())
    yield "displaced", earlier
    if record.status == "failed":  # only what expt wrote: hydra.run.dir may have named a folder of the user's
        own = [run / name for name in reversed(CONTENTS) if name != "logs" and (run / name).exists()]
        yield "failed", [*own, *run.glob("logs/rank[0-9]*.log*")]
    elif record.status == "pruned":  # its record stays, or its sweep would train it again
        yield "pruned", list(run.glob("checkpoints"))
    elif record.status == "finished":
        yield "checkpoints", _spare_checkpoints(record)


def _unused_code(store: Path, doomed: set[Path], census: _Census) -> Item:
    """The copies of code that no run beside the store or below those needs, whichever were named."""
    used: set[str] = set()
    runs = find_runs(store.parent) if store.is_dir() else ()
    for path in (path for run in runs for path in (run / RESULT_FILE, *run.glob(f"previous/*/{RESULT_FILE}"))):
        if not doomed & {path, path.parent}:
            try:
                if record := read_record(path.parent):
                    used |= set(record.code["files"].values())
            except ConfigError:
                return Item("code", list(store.glob("*.py")), kept_because=f"{path} cannot be read")
    notes = list(store.glob(f"{JOB_PREFIX}*.json"))
    queue = slurm.queue() if notes and shutil.which("squeue") else None
    waiting = [note for note in notes if queue is None or note.name.split("-")[1] in queue]
    used |= {digest for note in waiting for digest in json.loads(note.read_bytes())["files"].values()}
    launches = list(store.glob(f"{LAUNCH_PREFIX}*"))
    is_busy = any(map(is_held, launches)) or any(run.parent == store.parent for run in census.live)
    unused = [*(path for path in store.glob("*.py") if path.stem not in used), *set(notes) - set(waiting), *launches]
    return Item("code", unused, kept_because="a sweep or a run is live or queued" if is_busy else None)


def find_items(folders: Sequence[Path], kinds: Sequence[str], warn: Callable[[str], None]) -> list[Item]:
    named = [run.resolve() for run in distinct_runs(folders)]
    parents = {run.parent for run in named} | {folder.resolve() for folder in folders if folder.resolve() not in named}
    around = [each for each in (*parents, Path("outputs")) if each.is_dir()]
    beside = [run.resolve() for parent in around for run in parent.iterdir() if (run / RESULT_FILE).is_file()]
    census = _take_census(list(dict.fromkeys([*named, *beside])), parents, warn)
    items = [
        Item(kind, paths, run, record, census.why_kept(run))
        for run in named
        if (record := census.records.get(run))
        for kind, paths in _items_in(run, record)
        if kind in kinds
    ]
    if "code" in kinds:
        doomed = {path for item in items if not item.kept_because for path in item.paths}
        items += [_unused_code(parent / CODE_FOLDER, doomed, census) for parent in sorted(parents)]
    if "caches" in kinds:
        is_busy = census.live or is_any_held()
        paths = sorted(cache_root().glob("prepared/*"))
        items.append(Item("caches", paths, kept_because="a run is live or queued" if is_busy else None))
    if "failed" in kinds:
        items.append(Item("failed", [path for parent in parents for path in parent.glob(f"{_DOOMED}*")]))
    return [item for item in items if item.paths]


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def delete(item: Item) -> bool:
    """Delete an item, and return whether that was done: its run may have been taken up since it was looked at."""
    if (run := item.run) is None:
        for path in item.paths:
            _remove(path)
        return True
    try:
        lock = RunLock(run)
    except InUse:
        return False
    with contextlib.closing(lock):
        if read_record(run) != item.record:
            return False
        (doomed := run.with_name(f"{_DOOMED}{secrets.token_hex(4)}")).mkdir()
        for number, path in enumerate(reversed(item.paths)):  # a record goes last
            path.rename(doomed / str(number))
    _remove(doomed)
    for folder in (run / "previous", run / "logs", run):
        with contextlib.suppress(OSError):  # not empty
            folder.rmdir()
    if (latest := run.with_name("latest")).is_symlink() and not latest.exists():
        latest.unlink()
    return True
