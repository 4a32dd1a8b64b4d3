"""`log.profile_steps`: where the time of a few steps goes."""

import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from expt._base.compat import record_operators
from expt._base.files import short_path
from expt._base.tables import aligned
from expt._base.terminal import print_line
from expt.data.loader import Batch
from expt.dist.collectives import all_gather_objects
from expt.dist.environment import rank
from expt.dist.group import no_timeout
from expt.log.messages import FILE_ONLY

log = logging.getLogger(__name__)

Stage = Literal["data", "forward", "backward", "optimizer", "communication", "callbacks"]
_OPERATORS_SHOWN = 5
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


@dataclass
class Profile:
    """Sums over `steps`."""

    steps: int
    seconds: Sequence[Mapping[Stage, float]]  # of each rank
    operators: Mapping[str, float]  # seconds in each, less those in the operators that it calls
    flops: float | None  # of all ranks
    trace: Path


def _flops(count: float) -> str:
    size, prefix = next((size, prefix) for size, prefix in _PREFIXES if count >= size or size == 1)
    return f"{count / size:.4g} {prefix}FLOP"


def _show_profile(profile: Profile) -> None:
    ranks = profile.seconds
    whole = sum(sum(own.values()) for own in ranks) / len(ranks)

    def cells(name: str, seconds: Sequence[float]) -> list[str]:
        mean, slowest = sum(seconds) / len(seconds), max(seconds)
        worst = [f"{1000 * slowest / profile.steps:.2f} (rank {seconds.index(slowest)})"] * (len(seconds) > 1)
        return [name, f"{1000 * mean / profile.steps:9.2f}", f"{mean / whole:5.0%}", *worst]

    stages = [cells(stage, [own.get(stage, 0.0) for own in ranks]) for stage in get_args(Stage)]
    stages.append(cells("whole step", [sum(own.values()) for own in ranks]))
    busiest = sorted(profile.operators.items(), key=lambda item: -item[1])[:_OPERATORS_SHOWN]
    lines = [
        f"\nProfile of {profile.steps} steps" + (f", as the mean of {len(ranks)} ranks:" if len(ranks) > 1 else ":"),
        aligned(["phase", "ms a step", "share", *["longest"] * (len(ranks) > 1)], stages) + "\n",
        aligned(["operator", "ms a step", "share"], [cells(name[:60], [seconds]) for name, seconds in busiest]) + "\n",
    ]
    if profile.flops is not None:
        lines.append(
            f"Work: {_flops(profile.flops / profile.steps)} a step, {_flops(profile.flops / whole)}/s "
            "(nominal: the matrix products and convolutions of plain PyTorch)"
        )
    lines.append(f"Trace: {short_path(profile.trace)}, for Perfetto or chrome://tracing\n")
    log.info("%s", "\n".join(lines), extra=FILE_ONLY)
    if rank() == 0:  # it was asked for, so log.level does not hide it
        print_line("\n".join(lines))


WARM_UP_STEPS = 3  # they start workers, compile kernels and fill caches
_NOT_OPERATORS = ("expt::", "FSDP::", "gloo:", "nccl:", "DistributedDataParallel")


class Profiler:
    """Times the stages of `wanted` steps and traces them, through wrappers around the functions that it is given."""

    def __init__(self, wanted: int, steps_left: int, device: torch.device, folder: Path, flops: float | None) -> None:
        self._wanted = min(wanted, max(1, steps_left - 1))
        self._warm_up = min(WARM_UP_STEPS, steps_left - self._wanted)
        self._device, self._flops_per_sample = device, flops
        self._path = folder / "profile" / f"rank{rank()}.json"
        self._steps = self._samples = 0
        self._seconds: defaultdict[Stage, float] = defaultdict(float)
        self._trace: Any = None
        self._stage: Stage | None = None
        self._since, self._span, self._undo = 0.0, contextlib.ExitStack(), contextlib.ExitStack()
        self.on_close = self._undo.callback

    def timing(self, function: Callable[..., Any], stage: Stage, then: Stage) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self.enter(stage)
            result = function(*arguments)
            self.enter(then)
            return result

        return timed

    def enter(self, stage: Stage) -> None:
        """Does nothing outside the profiled steps."""
        if self._stage is not None and stage != self._stage:
            self._switch(stage)

    def stepping(self, step: Callable[..., Batch]) -> Callable[..., Batch]:
        """`step` fetches a batch, trains on it and returns it."""

        def profiled(*arguments: Any) -> Batch:
            if not self._wanted or self._warm_up:
                self._warm_up = max(0, self._warm_up - 1)
                return step(*arguments)
            self._collect(True)
            self._switch("data")
            batch = step(*arguments)
            self._switch(None)
            self._steps, self._samples = self._steps + 1, self._samples + len(batch.indices)
            if self._steps == self._wanted:
                self.report()
            else:  # an evaluation may come between two steps, and the workers that it forks would trace for ever
                self._collect(False)
            return batch

        return profiled

    def _collect(self, enable: bool) -> None:
        if self._trace is not None:
            record_operators(self._trace, enable)
            return
        if self._device.type == "cpu":  # on a GPU, the tracing library's messages may matter
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._trace = torch.profiler.profile(acc_events=True)
        self._trace.start()

    def _switch(self, stage: Stage | None) -> None:
        if self._device.type == "cuda":  # not NCCL's stream, which runs beside the backward pass
            torch.cuda.current_stream(self._device).synchronize()
        elif self._device.type == "mps":
            torch.mps.synchronize()
        if self._stage is not None:
            self._seconds[self._stage] += time.perf_counter() - self._since
        self._span.close()
        if stage is not None:
            self._span.enter_context(torch.profiler.record_function(f"expt::{stage}"))
        self._stage, self._since = stage, time.perf_counter()

    def report(self) -> None:
        """Of the steps so far, unless that is done. All ranks must call it."""
        if (trace := self._trace) is None:
            return
        with no_timeout():  # a long trace takes a while
            self.close()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(self._path))
            on_cpu = self._device.type != "cuda"  # torch traces no other device
            if on_cpu:
                self._move_collectives(trace.events())
            operators = {
                event.key: (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
                for event in trace.key_averages()
                if event.device_type.name == "CPU" and not event.key.startswith(_NOT_OPERATORS)
            }
            flops = None if self._flops_per_sample is None else self._flops_per_sample * self._samples
            _show_profile(Profile(self._steps, all_gather_objects(self._seconds), operators, flops, self._path))

    def _move_collectives(self, events: Iterable[Any]) -> None:
        """FSDP, SyncBatchNorm and a task's own collectives wait for the other ranks within another stage."""
        for event in (event for event in events if event.name.startswith("c10d::")):
            span = event
            while span is not None and not span.name.startswith("expt::"):
                span = span.cpu_parent
            if span is not None:
                self._seconds[span.name.removeprefix("expt::")] -= event.cpu_time_total / 1e6
                self._seconds["communication"] += event.cpu_time_total / 1e6

    def close(self) -> None:
        trace, self._trace, self._wanted, self._stage = self._trace, None, 0, None
        self._span.close()
        self._undo.close()
        if trace is not None:
            record_operators(trace, True)
            trace.stop()
