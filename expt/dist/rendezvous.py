"""How ranks find each other: rank 0 listens on a free port and posts an invitation, which the others answer.

The invitation holds a random token, so a stale one leads nowhere, and its readers look again.
"""

import ipaddress
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as c10d

from expt.dist.boards import Board, choose_board
from expt.dist.launchers import Place
from expt.dist.link import Link, Message
from expt.dist.slurm import node_address
from expt.errors import ConfigError, TrainingError

LOOPBACK = "127.0.0.1"


@dataclass
class Meeting:
    links: dict[int, Link]  # by the rank at the other end
    store: c10d.Store
    own_address: str  # at which the other ranks reach this one


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host if is_loopback(host) else "", port), backlog=1024)
    except OSError as error:
        raise ConfigError(f"Rank 0 cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from error


def _host(place: Place, board: Board, wait: timedelta) -> Meeting:
    if place.on_one_machine and not board.port:
        host = LOOPBACK
    else:
        host = board.host or os.environ.get("MASTER_ADDR") or node_address() or socket.gethostname()
    links: dict[int, Link] = {}
    deadline = time.monotonic() + wait.total_seconds()
    with (
        _listen(host, board.port) as door,
        board.posted({"host": host, "port": door.getsockname()[1], "token": board.token}),
    ):
        while missing := [rank for rank in range(1, place.size) if rank not in links]:
            door.settimeout(max(0.01, deadline - time.monotonic()))
            try:
                link = Link(door.accept()[0])
            except TimeoutError:
                raise TrainingError(
                    f"Ranks {missing} did not reach rank 0 at {host} in {wait.total_seconds():g} seconds. Check "
                    f"their output, {board.where}. MASTER_ADDR sets the address, and dist.timeout the wait."
                ) from None
            greeting = link.receive() or {}
            if greeting.get("token") == board.token and greeting.get("rank") in missing:
                links[greeting["rank"]] = link
                link.send(token=board.token)
            else:
                link.close()
    # A host's own name often resolves to loopback on that host. The other machines' links show its real address.
    own_address = min((link.own_address for link in links.values()), key=is_loopback)
    store_door = _listen(host, 0)
    port = store_door.getsockname()[1]
    store = c10d.TCPStore(
        own_address, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=store_door.detach()
    )
    for link in links.values():
        link.send(address=own_address, port=port)
    return Meeting(links, store, own_address)


def _knock(invitation: Message, rank: int) -> Link | None:
    try:
        link = Link(socket.create_connection((invitation["host"], invitation["port"]), timeout=2))
    except OSError:
        return None
    link.send(token=invitation["token"], rank=rank)
    if link.receive() == {"token": invitation["token"]}:
        return link
    link.close()
    return None


def _visit(place: Place, board: Board, wait: timedelta) -> Meeting:
    deadline = time.monotonic() + wait.total_seconds()
    while (invitation := board.read()) is None or (link := _knock(invitation, place.rank)) is None:
        if time.monotonic() > deadline:
            raise TrainingError(
                f"Rank {place.rank} did not reach rank 0 in {wait.total_seconds():g} seconds. Check its output, "
                f"{board.where}. MASTER_ADDR sets the address, and dist.timeout the wait."
            )
        time.sleep(0.05)
    welcome = link.receive(patiently=True)
    if welcome is None:
        raise TrainingError(f"Rank 0 gave up before all ranks had met. Its own message says why (rank {place.rank}).")
    store = c10d.TCPStore(welcome["address"], welcome["port"], timeout=wait)
    return Meeting({0: link}, store, welcome["address"] if is_loopback(link.own_address) else link.own_address)


def meet(place: Place, occasion: str, folder: Path, seconds: float) -> Meeting:
    """`occasion` tells apart the meetings of one launch, such as a sweep's jobs. `folder` is the working one."""
    wait = timedelta(seconds=seconds)
    return (_visit if place.rank else _host)(place, choose_board(place, occasion, folder, wait), wait)
