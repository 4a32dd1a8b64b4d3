"""The progress bar, on a terminal."""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from expt.terminal import console

_SECONDS_BETWEEN_DRAWS = 0.25


class Bar:
    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._losses: deque[float] = deque(maxlen=20)
        self._drawn = 0.0
        # No refresh thread: it could hold a lock at the moment a loader worker is forked.
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=os.isatty(2))

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def add_loss(self, loss: float) -> None:
        self._losses.append(loss)

    def draw(self, step: int, title: str, details: Callable[[], list[str]]) -> None:
        """At most a few times a second."""
        if time.monotonic() - self._drawn < _SECONDS_BETWEEN_DRAWS:
            return
        self._drawn = time.monotonic()
        loss = [f"loss {sum(self._losses) / len(self._losses):.4f}"] if self._losses else []
        top = Table.grid(padding=(0, 1), expand=True)
        top.add_column(no_wrap=True)
        top.add_column(ratio=1)
        top.add_column(no_wrap=True)
        top.add_row(Text(title, "bold"), ProgressBar(self._total_steps, step), f"{step / self._total_steps:.0%}")
        self._live.update(Group(top, Text("  ".join(loss + details()))), refresh=True)
