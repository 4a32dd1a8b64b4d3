"""Progress of work that precedes training: a bar on a terminal, a line now and then in a pipe."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from expt._base.terminal import console, is_interactive

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show the progress of a block, which gets a function to call with each amount of work done."""
    log.info("%s", description)
    if is_interactive():
        columns = TextColumn(" "), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info("  %d%% done", 100 * done // max(total, done))
            last_line = time.monotonic()

    yield advance
