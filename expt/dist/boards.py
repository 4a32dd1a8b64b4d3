"""Where rank 0 posts its invitation: torchrun's store, or else a file."""

import contextlib
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as c10d

from expt.dist.launchers import Place
from expt.dist.link import Message
from expt.errors import ConfigError


class Board:
    """Without a store or a file, the ranks can only meet at MASTER_PORT."""

    def __init__(self, place: Place, name: str) -> None:
        self.host = os.environ.get("MASTER_ADDR", "") if place.launcher == "torchrun" else ""
        self.name, self.port, self.token = name, 0, secrets.token_hex(16)
        self.where = "the network"

    @contextlib.contextmanager
    def posted(self, invitation: Message) -> Iterator[None]:
        yield

    def read(self) -> Message | None:
        return {"host": self.host, "port": self.port, "token": self.token}


class _StoreBoard(Board):
    def __init__(self, place: Place, name: str, store: c10d.Store) -> None:
        super().__init__(place, name)
        self._store = store

    @contextlib.contextmanager
    def posted(self, invitation: Message) -> Iterator[None]:
        self._store.set(self.name, json.dumps(invitation))
        yield

    def read(self) -> Message | None:
        return dict(json.loads(self._store.get(self.name))) if self._store.check([self.name]) else None


class _FileBoard(Board):
    def __init__(self, place: Place, name: str, folder: Path) -> None:
        super().__init__(place, name)
        self._path = folder / name
        self.where = f"the network, and that all ranks see the same {folder}"

    @contextlib.contextmanager
    def posted(self, invitation: Message) -> Iterator[None]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            self._path.write_text(json.dumps(invitation))
        except OSError as error:
            raise ConfigError(
                f"The ranks meet through {self._path.parent}, which cannot be written: {error.strerror}. "
                "Start them in a folder that you may write to."
            ) from error
        try:
            yield
        finally:
            self._path.unlink(missing_ok=True)

    def read(self) -> Message | None:
        try:
            list(self._path.parent.iterdir())  # makes NFS forget that the file was missing
            invitation = json.loads(self._path.read_bytes())
        except (OSError, ValueError):  # not there yet, or half written
            return None
        return invitation if isinstance(invitation, dict) and invitation.keys() == {"host", "port", "token"} else None


def _launch_name(place: Place) -> object:
    """MPICH has no name for a launch. On one machine, all its ranks descend from one proxy."""
    if place.launcher in ("torchrun", "expt", "submitit", "srun"):
        return place.job
    ancestors = psutil.Process().parents() if place.on_one_machine else []
    return place.job, sys.argv, [each.pid for each in ancestors if each.name().startswith("hydra_pmi_proxy")]


def choose_board(place: Place, occasion: str, folder: Path, wait: timedelta) -> Board:
    name = "expt-" + hashlib.sha256(repr((_launch_name(place), place.size, occasion)).encode()).hexdigest()[:16]
    if c10d.is_initialized():
        return _StoreBoard(place, name, c10d.distributed_c10d._get_default_store())
    if place.launcher != "torchrun":
        return _FileBoard(place, name, Path(place.job) if place.launcher == "expt" else folder / "outputs/.rendezvous")
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise ConfigError("WORLD_SIZE is set, but MASTER_ADDR or MASTER_PORT is not. Set both, or start with torchrun.")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _StoreBoard(place, name, c10d.TCPStore(host, int(port), timeout=wait))
    board = Board(place, name)
    board.port, board.token = int(port), name
    return board
