"""A connection between rank 0 and another rank. It closes when either dies, which is how a death is noticed."""

import contextlib
import json
import os
import socket
import threading
import weakref
from multiprocessing.connection import wait
from typing import Any

Message = dict[str, Any]
_SECONDS_TO_ANSWER = 5
_LONGEST_MESSAGE = 2**22
_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """Carries one JSON object a line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SECONDS_TO_ANSWER)
        # A last message that waited to be joined with the next would be lost: closing with unread data drops it.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = connection.getsockname()[0]
        self._connection, self._unread = connection, b""
        self._sending = threading.Lock()
        _links.add(self)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, **message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` reports a closed link
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, no_timeout: bool = False) -> Message | None:
        """None if the other side has gone, or does not speak this language. Reads nothing beyond the message."""
        try:
            if no_timeout:
                wait([self._connection])
            while not self._unread.endswith(b"\n"):
                waiting = self._connection.recv(65536, socket.MSG_PEEK)
                if not waiting or len(self._unread) > _LONGEST_MESSAGE:
                    return None
                self._unread += self._connection.recv(waiting.find(b"\n") + 1 or len(waiting))
            line, self._unread = self._unread, b""
            message = json.loads(line)
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        self._connection.close()


def _close_all() -> None:
    for link in list(_links):
        link.close()


os.register_at_fork(after_in_child=_close_all)  # or a loader worker would keep a dead rank's link open
