"""Contenders that take turns, each in a process of its own, and the rows of the table that they make."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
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
    """`ours` and `theirs` are paired by round. A row has a floor on theirs / ours, or a ceiling on ours / theirs."""

    work: str
    beside: str
    ours: list[float]
    theirs: list[float]
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "s"

    def cells(self) -> list[str]:
        is_gain = self.at_least is not None
        ratios = [b / a if is_gain else a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        ratio, bound = statistics.median(ratios), self.at_least if is_gain else self.at_most
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        missed = bound is not None and (ratio < bound if is_gain else ratio > bound)
        return [
            self.work,
            self.beside,
            *(_amount(statistics.median(side), self.unit) for side in (self.ours, self.theirs)),
            f"{ratio:.2f}x {'as fast' if is_gain else 'as much'}{spread}",
            "" if bound is None else f"{'≥' if is_gain else '≤'} {bound:g}{', **missed**' if missed else ''}",
        ]


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


def resident_bytes(field: str) -> int:
    """VmRSS is now, and VmHWM the peak. getrusage's peak would include that of the parent process."""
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
                found[name].seconds += [seconds] * (number >= warm_up)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return found
