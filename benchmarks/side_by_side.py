"""Contenders that take turns, each in a process of its own, and the rows of the table that they make."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

# Called once in the contender's process. What it returns is called with the number of each round, and is timed,
# unless it returns the seconds itself.
Contender = Callable[[], Callable[[int], float | None]]
_SETTLE_SECONDS = 0.05  # OpenMP's threads spin for a while after their last work


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0


@dataclass
class Row:
    """A row of the table. `ours` and `theirs` are paired by round."""

    work: str
    beside: str
    ours: list[float]
    theirs: list[float]
    as_speed_up: bool = False  # the ratio is theirs / ours, and not ours / theirs
    unit: str = "s"

    def cells(self) -> list[str]:
        ratios = [b / a if self.as_speed_up else a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        return [
            self.work,
            self.beside,
            *(_amount(statistics.median(side), self.unit) for side in (self.ours, self.theirs)),
            f"{statistics.median(ratios):.2f}x {'as fast' if self.as_speed_up else 'as much'}{spread}",
        ]


def print_table(rows: Iterable[Row]) -> None:
    """Prints Markdown, each row as soon as it is measured."""
    print("| Work | Beside | expt | The other | Ratio: median (range) |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row.cells())} |", flush=True)


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


def resident_bytes(field: str) -> int:
    """Reads this process's resident memory: VmRSS for the present size, or VmHWM for the peak.

    getrusage's peak would include that of the parent process.
    """
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _serve(contender: Contender, connection) -> None:
    work = contender()
    connection.send(None)
    while (number := connection.recv()) is not None:
        start = time.perf_counter()
        own = work(number)
        seconds = time.perf_counter() - start if own is None else own
        connection.send((seconds, resident_bytes("VmHWM")))


def take_turns(contenders: dict[str, Contender], rounds: int, warm_up: int = 1) -> dict[str, Measured]:
    context = multiprocessing.get_context("spawn")
    ends, processes, found = {}, [], {name: Measured() for name in contenders}
    try:
        for name, contender in contenders.items():
            ends[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(contender, theirs)))
            processes[-1].start()
            theirs.close()  # so that a contender's death ends the wait for it
        for end in ends.values():
            end.recv()
        for number in range(warm_up + rounds):
            for name, end in ends.items():
                time.sleep(_SETTLE_SECONDS)
                end.send(number)
                seconds, found[name].peak_bytes = end.recv()
                if number >= warm_up:
                    found[name].seconds.append(seconds)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return found
