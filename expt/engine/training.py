"""One attempt at a run: plan it, run the loop, and record how it ended."""

import contextlib
import logging
from collections.abc import Iterator

from torch import nn

from expt.data.splits import Splits, is_stream, length_of
from expt.dist.collectives import all_gather_objects, barrier
from expt.engine.assembly import Assembly
from expt.engine.backend import algorithms, keep_freed_memory
from expt.engine.callbacks import EarlyStopping
from expt.engine.failures import explaining_exhaustion, logging_failure
from expt.engine.flops import flops_per_sample
from expt.engine.forward import Forward
from expt.engine.initial import initialise
from expt.engine.loop import Loop, StopRequested
from expt.engine.parts import Parts
from expt.engine.profiler import WARM_UP_STEPS
from expt.engine.step import Stepper
from expt.errors import ConfigError, DataError, Interrupted
from expt.log.messages import FILE_ONLY
from expt.log.summary import show_result
from expt.runs.attempt import command_to_go_on
from expt.runs.folder import Result, RunFolder
from expt.timeline import Timeline, count_cuts

log = logging.getLogger(__name__)


def plan_timeline(data: Splits, parts: Parts) -> Timeline:
    """A stream without a length is one epoch, as long as the run."""
    sizes = all_gather_objects({split: length_of(each) for split, each in data.datasets.items()})
    for split, dataset in data.datasets.items():
        if not is_stream(dataset) and len({each.get(split) for each in sizes}) > 1:
            raise DataError(
                f"The {split} split has other sizes on other ranks: {[each.get(split) for each in sizes]}. "
                "Give every rank the whole data set; expt shares it out."
            )
    settings, lengths = parts.settings, [each["train"] for each in sizes]
    samples = lengths[0] if len(set(lengths)) == 1 else sum(filter(None, lengths))  # of a stream that splits itself
    if samples is None:
        if settings.max_steps is None:
            raise ConfigError(
                "The train split is a stream without a length, so it has no epochs. Set engine.max_steps."
            )
        samples = settings.max_steps * settings.batch_size
    steps = settings.max_steps or (settings.epochs or 0) * count_cuts(samples, settings.batch_size)
    return Timeline(samples, settings.batch_size, steps)


@contextlib.contextmanager
def _assembling(data: Splits, parts: Parts, timeline: Timeline, run: RunFolder) -> Iterator[Assembly]:
    if parts.device.type == "cpu":
        keep_freed_memory()
    with algorithms(parts.settings.deterministic), contextlib.ExitStack() as stack:
        yield Assembly(data, parts, timeline, run, stack)


def train(model: nn.Module, data: Splits, parts: Parts, timeline: Timeline, run: RunFolder) -> Result:
    watchers = hasattr(parts.sched, "observe") or any(isinstance(c, EarlyStopping) for c in parts.callbacks.values())
    if watchers and "val" not in data.datasets:
        raise ConfigError("Early stopping and the plateau schedule need a val split, which this data does not have.")
    with _assembling(data, parts, timeline, run) as assembly:
        with explaining_exhaustion(run, parts):
            loop = assembly.loop(model)
        with logging_failure(), explaining_exhaustion(run, parts):
            _fit(loop, run)
        show_result(run.result, "Finished")
    return run.result


def _fit(loop: Loop, run: RunFolder) -> None:
    progress = loop.progress
    run.position = lambda: {"step": progress.step, "skipped_steps": progress.skipped_steps}
    try:
        with loop.reporter:
            metrics = loop.fit()
            barrier()  # a rank can still fail in its last callback
    except StopRequested as request:
        number = request.signal
        loop.saver.wait()
        run.update(status="interrupted")
        message = f"Interrupted by {number.name}, and saved at step {progress.step}. To go on, run it again:"
        log.info("%s", message, extra=FILE_ONLY)
        barrier()  # no rank exits before the checkpoint is safe
        raise Interrupted(f"{message}\n  {command_to_go_on()}", number) from None
    run.update(status="finished", step=progress.step, best_step=progress.best_step, metrics=metrics)


def profile_finished(model: nn.Module, data: Splits, parts: Parts, timeline: Timeline, run: RunFolder) -> None:
    """Take the run's first steps again, only to profile them. Nothing is recorded, and no callback is called."""
    steps = min(timeline.total_steps, WARM_UP_STEPS + (parts.log.profile_steps or 0))
    with _assembling(data, parts, timeline, run) as assembly, explaining_exhaustion(run, parts):
        initialise(model, parts, timeline, is_resuming=True)
        profiler = assembly.profiler(steps, flops_per_sample(model, data, parts))
        state, batches = assembly.state(model, None, None), assembly.loader().training(timeline, 1)
        stepper = Stepper(state, parts, Forward(model, parts, state.precision, state.strategy), run.seed, profiler)
        for step in range(1, steps + 1):
            profiler.begin_step()
            stepper(batch := next(batches), step, float(parts.sched(state.optimizer.peak_rate, step, timeline)))
            profiler.end_step(batch.size)
