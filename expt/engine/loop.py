"""The training loop."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from signal import Signals
from typing import Any

from expt.data.splits import Splits, is_stream
from expt.dist.collectives import highest
from expt.dist.signals import StopSignals
from expt.engine.batches import Loader
from expt.engine.callbacks import Run
from expt.engine.evaluation import Evaluator, Scores
from expt.engine.failures import count_skipped
from expt.engine.forward import Forward
from expt.engine.parts import Parts
from expt.engine.profiler import Profiler
from expt.engine.reader import Batch
from expt.engine.saving import Saver
from expt.engine.state import TrainState
from expt.engine.step import Stepper
from expt.log.reporter import Reporter
from expt.runs.folder import RunFolder
from expt.stateful import Stateful
from expt.timeline import Timeline

log = logging.getLogger(__name__)


class StopRequested(Exception):
    """A signal has asked for a stop, and the run's state has been handed to the store."""

    def __init__(self, signal: Signals) -> None:
        self.signal = signal


@dataclass
class Loop:
    parts: Parts
    data: Splits
    state: TrainState
    timeline: Timeline
    run: RunFolder
    loader: Loader
    saver: Saver
    reporter: Reporter
    profiler: Profiler
    signals: StopSignals

    def __post_init__(self) -> None:
        state, parts = self.state, self.parts
        forward = Forward(state.model, parts, state.precision, state.strategy)
        self.progress = state.progress
        self._stepper = Stepper(state, parts, forward, self.run.seed, self.profiler)
        self._evaluate = Evaluator(state.model, parts.task, forward, self.loader, self.data.class_names)
        self._view = Run(state.model, self.run.path, parts.monitor, self.timeline, state.progress)

    def fit(self) -> dict[str, float]:
        self._notify("on_start")
        self._agree()
        if self.progress.step == 1 and not (self.progress.reviewed or is_stream(self.data.datasets["train"])):
            self.reporter.show_samples(next(self.loader.training(self.timeline, 1)).parts)  # the records start anew
        batches = self.loader.training(self.timeline, self.progress.step + 1)
        if not self.progress.reviewed:  # a signal cut the last evaluation short
            self._review()
            self.saver.wait()  # before workers are forked
        while not self._is_last_step():
            if signal := self._agreed_signal():
                self._save()
                raise StopRequested(signal)
            self._train(batches)
            self._review()
        self.profiler.report()  # if a callback has stopped the run within the profiled steps
        return self._test()

    def _train(self, batches: Iterator[Batch]) -> None:
        progress, step = self.progress, self.progress.step + 1
        self.profiler.begin_step()
        batch = self.reporter.pace.timed(batches)
        if step == 1:
            self.reporter.show_samples(batch.parts)
        rate = self._rate(step)
        outcome = self._stepper(batch, step, rate)
        progress.step, progress.reviewed = step, False
        if outcome.applied:
            progress.bad_steps_in_a_row = 0
            for name, total, weight in outcome.terms:
                self.state.averages.add(f"train/{name}", total, weight)
        else:
            count_skipped(progress, batch, outcome, min(self.parts.settings.max_bad_steps, self.timeline.total_steps))
        self.reporter.step_done(step, batch.size, outcome.loss if outcome.applied else None, rate)
        self.profiler.enter("callbacks")
        self._notify("on_step")
        self.profiler.end_step(batch.size)

    def _review(self) -> None:
        """Evaluate, record and save, as far as each is due at this step."""
        step, settings = self.progress.step, self.parts.settings
        save_is_due = self._agree()
        every_epochs = None if settings.eval_every_steps else settings.eval_every_epochs
        evaluating = self._is_last_step() or self.timeline.is_due(step, settings.eval_every_steps, every_epochs)
        if evaluating or step % self.parts.log.every_steps == 0:
            rate = self._rate(step)  # before an evaluation can lower it
            scores = self._validate() if evaluating and "val" in self.data.datasets else Scores()
            self.reporter.record(step, self._training_values(rate) | scores.values, scores.matrices)
            self.reporter.pace.mention_slow_loader(settings.workers, is_stream(self.data.datasets["train"]))
        self.progress.reviewed = True
        self.saver.store.raise_if_failed()
        if self._is_last_step() or save_is_due or self.saver.is_due():
            self._save()

    def _validate(self) -> Scores:
        progress, monitor, task = self.progress, self.parts.monitor, self.parts.task
        self.saver.wait()  # evaluation may fork workers, which is not safe beside the writer thread
        task_state = copy.deepcopy(task.state_dict()) if isinstance(task, Stateful) else None
        try:
            scores = self._evaluate("val", self.state.ema, self._after_evaluation_batch)
        except StopRequested:
            if isinstance(task, Stateful) and task_state is not None:
                task.load_state_dict(task_state)  # the resume evaluates from the start
            self._save()
            raise
        progress.latest_scores, value = scores.values, scores.values[monitor.name]
        if monitor.improves(value, progress.best_scores.get(monitor.name)):
            progress.best_step, progress.best_scores = progress.step, scores.values
        if hasattr(self.parts.sched, "observe"):
            self.parts.sched.observe(monitor, value)
        self._notify("on_evaluation", dict(scores.values))
        self._agree()
        return scores

    def _test(self) -> dict[str, float]:
        """Score the best checkpoint on the test split, which nothing has looked at before."""
        progress, scores = self.progress, Scores()
        if progress.stop_reason is not None:
            log.info("Stopping early at step %d: %s", progress.step, progress.stop_reason)
        if progress.skipped_steps == progress.step:
            log.warning("Every step was skipped while fp16's loss scale came down, so the model is untrained.")
        self.saver.load_best()
        if "test" in self.data.datasets:
            scores = self._evaluate("test", self.state.ema, self._after_evaluation_batch)
        self._notify("on_end", progress.scores | scores.values)
        self.reporter.record_final(progress.step, scores.values | progress.take_logged(), scores.matrices)
        return progress.scores | scores.values

    def _after_evaluation_batch(self, split: str, samples: int) -> None:
        self.reporter.evaluating(self.progress.step, split, samples)
        if signal := self._agreed_signal():
            raise StopRequested(signal)

    def _agreed_signal(self) -> Signals | None:
        """A signal to any rank stops all at the same place."""
        [number] = highest([self.signals.received or 0])
        return Signals(number) if number else None

    def _agree(self) -> bool:
        """Spread a callback's wish to stop to all ranks. Returns whether any rank's clock asks for a save."""
        stop, save = highest([self.progress.stop_reason is not None, self.saver.is_due_by_this_clock()])
        if stop and self.progress.stop_reason is None:
            self.progress.stop_reason = "a callback on another rank asked for it"
        return bool(save)

    def _is_last_step(self) -> bool:
        return self.progress.step >= self.timeline.total_steps or self.progress.stop_reason is not None

    def _rate(self, step: int) -> float:
        return float(self.parts.sched(self.state.optimizer.peak_rate, step, self.timeline))

    def _training_values(self, rate: float) -> dict[str, float]:
        values = self.state.averages.take() | {"lr": rate}
        if self.progress.skipped_steps:
            values["train/skipped_steps"] = self.progress.skipped_steps
        if self.state.precision.scaler.is_enabled():
            values["train/loss_scale"] = self.state.precision.scaler.get_scale()
        return values | self.progress.take_logged()

    def _save(self) -> None:
        progress = self.progress
        self.saver.wait()  # or flushing the small file below would wait for the large one
        self.run.update(
            step=progress.step,
            metrics=progress.scores,
            best_step=progress.best_step,
            skipped_steps=progress.skipped_steps,
        )
        self.saver.save(self.reporter)

    def _notify(self, hook: str, *arguments: Any) -> None:
        for callback in self.parts.callbacks.values():
            if hasattr(callback, hook):
                getattr(callback, hook)(self._view, *arguments)
