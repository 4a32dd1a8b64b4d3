"""What a run draws on the console: its progress bar and its result."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import ClassVar, Self

from rich import box
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from expt._base.files import short_path
from expt._base.terminal import console, is_interactive, print_line
from expt.dist.environment import rank
from expt.log.messages import FILE_ONLY
from expt.runs.folder import Result
from expt.runs.records import is_summary

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_DRAWS = 0.25


class Bar:
    """It is false once it has been hidden."""

    shown: ClassVar["Bar | None"] = None

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._losses: deque[float] = deque(maxlen=20)
        self._drawn, self._is_hidden = 0.0, False
        # No refresh thread: it could hold a lock at the moment a loader worker is forked.
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=os.isatty(2))

    def __enter__(self) -> Self:
        self._live.start()
        Bar.shown = self
        return self

    def __exit__(self, *exception: object) -> None:
        self.hide()

    def __bool__(self) -> bool:
        return not self._is_hidden

    def hide(self) -> None:
        """For good."""
        self._live.stop()
        self._is_hidden, Bar.shown = True, None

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


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e5 else f"{value:.3g}"


def show_result(result: Result, heading: str) -> None:
    scored = "the last step" if result.best_step is None else f"best.pt (step {result.best_step})"
    heading = f"{heading} after {result.step} steps." + (f" Scores of {scored}:" if result.metrics else "")
    scores = {key: number(value) for key, value in result.metrics.items() if is_summary(key, result.metrics)}
    lines = "\n".join([heading, *(f"  {key} {value}" for key, value in scores.items())])
    log.info("%s", lines, extra=FILE_ONLY)
    if rank():
        return
    if is_interactive() and scores:
        splits, names = (list(dict.fromkeys(key.rpartition("/")[part] for key in scores)) for part in (0, 2))
        table = Table("", *(Column(Text(split), justify="right") for split in splits), box=box.ROUNDED)
        for name in names:
            table.add_row(Text(name), *(scores.get(f"{split}/{name}", "") for split in splits))
        print_line(heading)
        console.print(table)
    else:
        print_line(lines)
    print_line(f"Run folder: {short_path(result.folder)}")
