"""The checkpoints of one run: zip archives of tensors and plain data, with a format version.

Each save writes one `step-N.pt`. `best.pt`, a milestone and `last.pt` then become further names of
that file, in this order, and only after that are old files removed.
"""

import copy
import errno
import itertools
import logging
import os
import pickle
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expt._base.files import PARTIAL_SUFFIX, atomic_writer, expanded, link_atomically
from expt.ckpt.frozen import LEFT_OUT
from expt.ckpt.sharded import SHARDS, DamagedCheckpoint, is_index, remove_shards, verify_shards, with_tensors
from expt.errors import ConfigError, DataError
from expt.upgrades import FORMAT, check_format, upgraded_checkpoint

log = logging.getLogger(__name__)

LAST, BEST = "last.pt", "best.pt"
_ESSENTIALS = {"format": int, "step": int, "class_names": list, "config": dict, "model": dict, "scored_with": dict}
_SIGNS_OF_DAMAGE = zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, OSError, EOFError, OverflowError


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    with atomic_writer(path) as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # torch hides a failed write behind its own failure to close the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _verify(path: Path) -> None:
    # torch stores a CRC for each record but does not check it when loading.
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # torch would read a record that is marked as a folder as uninitialised memory.
            if member.external_attr or member.compress_size != member.file_size:
                raise zipfile.BadZipFile(f"the directory entry of {member.filename} is wrong")
        if (record := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"the checksum of {record} is wrong")


def _is_damaged(path: Path) -> bool:
    try:
        _verify(path)
    except _SIGNS_OF_DAMAGE as error:
        return not isinstance(error, OSError) or error.errno == errno.EINVAL  # a seek to before the file's start
    return False


def _as_written(path: Path) -> dict[str, Any]:
    try:
        path.open("rb").close()
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    try:
        _verify(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(f"{path} holds more than tensors and plain data, so expt did not write it.") from error
    except _SIGNS_OF_DAMAGE as error:
        raise DamagedCheckpoint(
            f"{path} is cut off or damaged ({str(error).splitlines()[0] if str(error) else 'no end'})"
        ) from error
    if not isinstance(state, dict) or "format" not in state:
        raise DataError(f"{path} is not a checkpoint of an expt run.")
    check_format(state["format"], path)
    if is_index(state):
        verify_shards(state, path)
    return state


def is_checkpoint(content: Any) -> bool:
    """Whether a file's content is that of a checkpoint of an expt run, and not anyone's weights."""
    return isinstance(content, dict) and all(isinstance(content.get(key), kind) for key, kind in _ESSENTIALS.items())


def in_current_format(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of the checkpoint at `path`, of whatever release, as today's would have written it."""
    check_format(checkpoint["format"], path)
    try:
        return upgraded_checkpoint(checkpoint)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is not a whole checkpoint of an expt run ({error!r:.80}).") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint that expt wrote. Its shards are checked, but not read.

    Raises DamagedCheckpoint unless every byte of content is as it was written.
    """
    return in_current_format(_as_written(path), path)


def weights_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The part of a checkpoint that holds the model's and the task's weights."""
    wanted = "model", "ema", "task", "task.parameters", LEFT_OUT, SHARDS
    return {name: value for name, value in checkpoint.items() if name in wanted}


_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


class Snapshots:
    """Frozen copies of training state, which can be written while training goes on.

    Each goes into the same CPU memory, as touching fresh pages costs more than the copy.
    So a snapshot is valid only until the next is taken.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def take(self, state: dict[str, Any]) -> dict[str, Any]:
        spare, self._buffers = self._buffers, {}
        copies: dict[Any, Tensor] = {}

        def copy_tensor(tensor: Tensor, key: str) -> Tensor:
            if tensor.is_meta:  # it stands for shards
                return tensor
            if tensor.layout != torch.strided:
                return tensor.to("cpu", copy=True)
            identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if identity not in copies:  # tied weights stay one tensor
                buffer = spare.pop(key, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty_like(tensor, device="cpu")
                copies[identity] = self._buffers[key] = buffer.copy_(tensor)
            return copies[identity]

        def freeze(value: Any, key: str) -> Any:
            if isinstance(value, Tensor):
                return copy_tensor(value.detach(), key)
            if type(value) in _PLAIN:
                return value
            if isinstance(value, np.generic):
                return value.item()
            if isinstance(value, Mapping):
                # A model's state dict carries its layers' versions as an attribute.
                frozen = copy.copy(value) if type(value) is OrderedDict else {}
                frozen.update({freeze(name, key): freeze(item, f"{key}/{name}") for name, item in value.items()})
                return frozen
            for kind in (list, tuple, set):
                if isinstance(value, kind):
                    return kind(freeze(item, f"{key}/{index}") for index, item in enumerate(value))
            raise ConfigError(
                f"The state at {key[1:]} is a {type(value).__name__}, but checkpoints hold only tensors, numbers, "
                "text, lists and dicts. Convert it in state_dict(), and back in load_state_dict()."
            )

        return dict(freeze(state, ""))


def milestone_name(epoch: int) -> str:
    return f"epoch-{epoch:04d}.pt"


class CheckpointStore:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self._snapshots = Snapshots()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="expt-save")
        self._saving: Future[None] | None = None
        self._shards: dict[tuple[int, int], str | None] = {}  # by a file's inode and time

    def save(
        self, state: dict[str, Any], names: Sequence[str] = (), before: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        """Copy `state` now, and write it in the background, also under `names`.

        `before` runs in the background too, on the copy. If it raises, nothing is written.
        """
        self.wait()
        snapshot = self._snapshots.take(state)

        def write() -> None:
            if before is not None:
                before(snapshot)
            self.folder.mkdir(exist_ok=True)
            path = self.folder / f"step-{snapshot['step']:08d}.pt"
            write_checkpoint(snapshot, path)
            self.publish(path, names)

        self._saving = self._writer.submit(write)

    def publish(self, path: Path, names: Sequence[str]) -> None:
        for name in (*names, LAST):
            if not ((self.folder / name).exists() and path.samefile(self.folder / name)):
                link_atomically(path, self.folder / name)
        for old in self._numbered("step")[self._keep :]:
            old.unlink()
        self._remove_unused_shards()

    def _shards_of(self, path: Path) -> str | None:
        """The folder of a checkpoint's shards, if it has any. A file that merely cannot be read now keeps them."""
        if (stamp := ((status := path.stat()).st_ino, status.st_mtime_ns)) not in self._shards:
            try:
                content = torch.load(path, map_location="meta", weights_only=True)
            except (pickle.UnpicklingError, *_SIGNS_OF_DAMAGE) as error:
                if not (isinstance(error, pickle.UnpicklingError) or _is_damaged(path)):
                    raise
                content = None
            self._shards[stamp] = content[SHARDS]["folder"] if is_index(content) else None
        return self._shards[stamp]

    def _sharded_files(self, pattern: str) -> dict[Path, str]:
        paths = self.folder.glob(pattern) if (self.folder / SHARDS).exists() else ()
        return {path: name for path in paths if (name := self._shards_of(path))}

    def _remove_unused_shards(self) -> None:
        """Remove the shards that no checkpoint names, as those of a killed save. A damaged checkpoint keeps its own."""
        if (self.folder / SHARDS).exists():
            remove_shards(self.folder, set(self._sharded_files("[!.]*.pt*").values()))

    def make_plain(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Replace each sharded checkpoint by a whole one, which goes through `change`. A kill leaves each as either."""
        files = self._sharded_files("*.pt")
        for shards in sorted(set(files.values())):
            first, *others = sorted(path for path, name in files.items() if name == shards)
            try:
                whole = with_tensors(_as_written(first), first)
            except DamagedCheckpoint as error:
                log.warning("%s, so it stays sharded.", error)
                continue
            write_checkpoint(change(whole), first)
            del whole
            for path in others:
                link_atomically(first, path)
            self._remove_unused_shards()  # now, so that the disk holds only one checkpoint twice
        self._remove_unused_shards()

    def wait(self) -> None:
        """Return when the save in progress is on disk, or raise its error."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def raise_if_failed(self) -> None:
        if self._saving is not None and self._saving.done():
            self.wait()

    def close(self) -> None:
        self._writer.shutdown()

    def _numbered(self, kind: str) -> list[Path]:
        """The checkpoints that are named for their step or epoch, the newest first."""
        paths = [path for path in self.folder.glob(f"{kind}-*.pt") if path.stem[len(kind) + 1 :].isdecimal()]
        return sorted(paths, key=lambda path: int(path.stem[len(kind) + 1 :]), reverse=True)

    def load_newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The furthest checkpoint that is whole. Damaged ones are named, and renamed to `*.damaged`."""
        for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        newest: tuple[Path, dict[str, Any]] | None = None
        whole: list[os.stat_result] = []
        damaged: dict[Path, DamagedCheckpoint] = {}
        # Within a series only the newest whole file matters.
        for series in (self._numbered("step"), [self.folder / LAST], [self.folder / BEST], self._numbered("epoch")):
            for path in filter(Path.exists, series):
                if not any(os.path.samestat(path.stat(), other) for other in whole):
                    try:
                        state = read_checkpoint(path)
                    except DamagedCheckpoint as error:
                        damaged[path] = error
                        continue
                    whole.append(path.stat())
                    if newest is None or state["step"] > newest[1]["step"]:
                        newest = path, state
                break
        if damaged and newest is None:
            raise DataError(
                "".join(f"{cause}\n" for cause in damaged.values()) + "No checkpoint of this run is whole. Restore one "
                "from a backup, or add ckpt.resume=never to start afresh (these files are kept)."
            )
        for path, cause in damaged.items():
            names = (path.with_name(f"{path.name}{f'.{n}' if n else ''}.damaged") for n in itertools.count())
            aside = path.rename(next(name for name in names if not name.exists()))
            log.warning("%s. It is kept as %s", cause, aside.name)
        return newest


# What a model's folder, or its repository on the hub, calls its weights, in order of preference.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def checkpoint_path(run_or_file: str | Path, names: Sequence[str], other_files: Sequence[str] = ()) -> Path:
    """One spelling for a file, or for the first of the checkpoints `names` and `other_files` that a folder holds."""
    path = expanded(run_or_file)
    # In the hub's cache an index is a link, and its shards lie beside the link.
    path = path.parent.resolve() / path.name if path.name.endswith(".index.json") else path.resolve()
    if not path.is_dir():
        return path
    checkpoints = [path / "checkpoints" / name for name in names]
    candidates = [*checkpoints, *(path / name for name in (*names, *other_files))]
    return next(filter(Path.exists, candidates), checkpoints[-1])
