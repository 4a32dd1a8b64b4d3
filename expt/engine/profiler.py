"""`log.profile_steps`: where the time of a few steps goes."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import DeviceType, _enable_record_function

from expt.dist.collectives import all_gather_objects
from expt.dist.group import patient
from expt.dist.launchers import rank, world_size
from expt.log.profile import Phase, Profile, show_profile

WARM_UP_STEPS = 3  # they start workers, compile kernels and fill caches
_NOT_OPERATORS = ("expt::", "FSDP::", "gloo:", "nccl:", "DistributedDataParallel")


class Profiler:
    """Times the phases of `wanted` steps and traces them. Outside those steps its methods do nothing."""

    def __init__(self, wanted: int, steps_left: int, device: torch.device, folder: Path, flops: float | None) -> None:
        self._wanted = min(wanted, max(1, steps_left - 1))
        self._warm_up = min(WARM_UP_STEPS, steps_left - self._wanted)
        self._device, self._flops_per_sample = device, flops
        self._path = folder / "profile" / f"rank{rank()}.json"
        self._steps = self._samples = 0
        self._seconds: defaultdict[Phase, float] = defaultdict(float)
        self._trace: Any = None
        self._phase: Phase | None = None
        self._since, self._span = 0.0, contextlib.ExitStack()

    def begin_step(self) -> None:
        if not self._wanted or self._warm_up:
            return
        if self._trace is None:
            if self._device.type == "cpu":  # on a GPU, the tracing library's messages may matter
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            self._trace = torch.profiler.profile(acc_events=True)
            self._trace.start()
        _enable_record_function(True)
        self._switch("data")

    def enter(self, phase: Phase) -> None:
        if self._phase is not None and (phase != "communication" or world_size() > 1):
            self._switch(phase)

    def enter_backward(self, loss: Tensor) -> None:
        """What follows the last gradient is the wait for those of the other ranks."""
        if self._phase is not None:
            self._switch("backward")
            if world_size() > 1:
                queue = torch.autograd.Variable._execution_engine.queue_callback
                loss.register_hook(lambda _: queue(lambda: self._switch("communication")))

    def _switch(self, phase: Phase | None) -> None:
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
        if self._phase is not None:
            self._seconds[self._phase] += time.perf_counter() - self._since
        self._span.close()
        if phase is not None:
            self._span.enter_context(torch.profiler.record_function(f"expt::{phase}"))
        self._phase, self._since = phase, time.perf_counter()

    def end_step(self, samples: int) -> None:
        if self._phase is None:
            self._warm_up = max(0, self._warm_up - 1)
            return
        self._switch(None)
        self._steps, self._samples = self._steps + 1, self._samples + samples
        if self._steps == self._wanted:
            self.report()
        else:  # an evaluation may come between two steps, and the workers that it forks would trace for ever
            _enable_record_function(False)

    def report(self) -> None:
        """Of the steps so far, unless that is done. All ranks must call it."""
        if (trace := self._trace) is None:
            return
        with patient():  # a long trace takes a while
            self.close()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(self._path))
            on_cpu = self._device.type == "cpu"
            if on_cpu:
                self._move_collectives(trace.events())
            operators = {
                event.key: (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
                for event in trace.key_averages()
                if event.device_type == DeviceType.CPU and not event.key.startswith(_NOT_OPERATORS)
            }
            flops = None if self._flops_per_sample is None else self._flops_per_sample * self._samples
            show_profile(Profile(self._steps, all_gather_objects(self._seconds), operators, flops, self._path))

    def _move_collectives(self, events: Iterable[Any]) -> None:
        """FSDP, SyncBatchNorm and a task's own collectives wait for the other ranks within another phase."""
        for event in (event for event in events if event.name.startswith("c10d::")):
            span = event
            while span is not None and not span.name.startswith("expt::"):
                span = span.cpu_parent
            if span is not None:
                self._seconds[span.name.removeprefix("expt::")] -= event.cpu_time_total / 1e6
                self._seconds["communication"] += event.cpu_time_total / 1e6

    def close(self) -> None:
        trace, self._trace, self._wanted, self._phase = self._trace, None, 0, None
        self._span.close()
        if trace is not None:
            _enable_record_function(True)
            trace.stop()
