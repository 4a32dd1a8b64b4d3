"""The training loop: it moves batches, and keeps the time for evaluations, records, saves and signals."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from signal import Signals
from typing import Any

from expt.ckpt.saver import Saver
from expt.ckpt.state import Progress, Stateful
from expt.data.loader import Batch, Loader
from expt.data.splits import is_stream
from expt.dist.collectives import all_reduce_max
from expt.dist.signals import StopSignals
from expt.engine.averages import Averages
from expt.engine.callbacks import Run
from expt.engine.evaluation import Scores, evaluate
from expt.engine.experiment import Experiment
from expt.engine.nonfinite import count_skipped_step
from expt.engine.train_module import TrainModule
from expt.log.reporter import Reporter
from expt.runs.folder import RunFolder

log = logging.getLogger(__name__)


class StopRequested(Exception):
    """A signal has asked for a stop, and the run's state has been handed to the store."""

    def __init__(self, signal: Signals) -> None:
        self.signal = signal


@dataclass
class Loop:
    experiment: Experiment
    module: TrainModule
    loader: Loader
    progress: Progress
    averages: Averages  # of the steps since the last record
    run: RunFolder
    saver: Saver
    reporter: Reporter
    signals: StopSignals

    def __post_init__(self) -> None:
        experiment = self.experiment
        self._components, self._settings = experiment.components, experiment.settings
        self._timeline, self._splits = experiment.timeline, experiment.data.datasets
        self._view = Run(experiment.model, self.run.path, self._components.monitor, self._timeline, self.progress)

    def train(self) -> None:
        self._call_back("on_start")
        self._sync_flags()
        if self.progress.step == 1 and self.progress.is_mid_step and not is_stream(self._splits["train"]):
            self.reporter.show_samples(next(self.loader.training(self._timeline, 1)))  # the records start anew
        batches = self.loader.training(self._timeline, self.progress.step + 1)
        if self.progress.is_mid_step:  # a signal cut the last evaluation short
            self._evaluate_log_and_save()
            self.saver.wait()  # before workers are forked
        while not self._is_last_step():
            if signal := self._signal_to_any_rank():
                self._save()
                raise StopRequested(signal)
            self.step(batches)
            self._evaluate_log_and_save()

    def step(self, batches: Iterator[Batch]) -> Batch:
        progress, step = self.progress, self.progress.step + 1
        batch = self.reporter.throughput.timed(batches)
        if step == 1:
            self.reporter.show_samples(batch)
        result = self.module.train_step(batch, step)
        progress.step, progress.is_mid_step = step, True
        if result.not_finite:
            limit = min(self._settings.max_bad_steps, self._timeline.total_steps)
            count_skipped_step(progress, batch, result.not_finite, result.overflowed, limit)
        else:
            progress.bad_steps_in_a_row = 0
            for name, total, weight in result.sums:
                self.averages.add(name, total, weight)
        loss, rate = None if result.not_finite else result.loss, self.module.optimizers["main"].rate
        self.reporter.step_done(step, len(batch.indices), loss, rate)
        self._call_back("on_step")
        return batch

    def _evaluate_log_and_save(self) -> None:
        """As far as each is due at this step."""
        step, settings = self.progress.step, self._settings
        save_is_due = self._sync_flags()
        every_epochs = None if settings.eval_every_steps else settings.eval_every_epochs
        evaluating = self._is_last_step() or self._timeline.is_due(step, settings.eval_every_steps, every_epochs)
        if evaluating or step % self._components.log.every_steps == 0:
            rate = self.module.optimizers["main"].rate_at(step)  # before an evaluation can lower it
            scores = self._validate() if evaluating and "val" in self._splits else Scores()
            self.reporter.record(step, self._training_values(rate) | scores.values, scores.matrices)
            self.reporter.throughput.mention_slow_loader(settings.workers, is_stream(self._splits["train"]))
        self.progress.is_mid_step = False
        self.saver.store.raise_if_failed()
        if self._is_last_step() or save_is_due or self.saver.is_due():
            self._save()

    def _validate(self) -> Scores:
        progress, monitor, task = self.progress, self._components.monitor, self.module.task
        self.saver.wait()  # evaluation may fork workers, which is not safe beside the writer thread
        task_state = copy.deepcopy(task.state_dict()) if isinstance(task, Stateful) else None
        try:
            scores = self._evaluate("val")
        except StopRequested:
            if isinstance(task, Stateful) and task_state is not None:
                task.load_state_dict(task_state)  # the resume evaluates from the start
            self._save()
            raise
        progress.latest_scores, value = scores.values, scores.values[monitor.name]
        if monitor.improves(value, progress.best_scores.get(monitor.name)):
            progress.best_step, progress.best_scores = progress.step, scores.values
        for optimizer in self.module.optimizers.values():
            if hasattr(optimizer.schedule, "observe"):
                optimizer.schedule.observe(monitor, value)
        self._call_back("on_evaluation", dict(scores.values))
        self._sync_flags()
        return scores

    def test(self) -> dict[str, float]:
        """Score the best checkpoint on the test split, which nothing has looked at before."""
        progress = self.progress
        if progress.stop_reason is not None:
            log.info("Stopping early at step %d: %s", progress.step, progress.stop_reason)
        if progress.skipped_steps == progress.step:
            log.warning("Every step was skipped while fp16's loss scale came down, so the model is untrained.")
        self.saver.load_best()
        scores = self._evaluate("test") if "test" in self._splits else Scores()
        self._call_back("on_end", progress.scores | scores.values)
        self.reporter.record_final(progress.step, scores.values | progress.take_logged(), scores.matrices)
        return progress.scores | scores.values

    def _evaluate(self, split: str) -> Scores:
        def after_batch(prefix: str, samples: int) -> None:
            self.reporter.evaluating(self.progress.step, prefix, samples)
            if signal := self._signal_to_any_rank():
                raise StopRequested(signal)

        return evaluate(self.module, self.loader, split, self.experiment.data.class_names, after_batch)

    def _signal_to_any_rank(self) -> Signals | None:
        [number] = all_reduce_max([self.signals.received or 0])
        return Signals(number) if number else None

    def _sync_flags(self) -> bool:
        """Spread a callback's wish to stop to all ranks. Returns whether any rank's clock asks for a save."""
        stop, save = all_reduce_max([self.progress.stop_reason is not None, self.saver.is_due_by_this_clock()])
        if stop and self.progress.stop_reason is None:
            self.progress.stop_reason = "a callback on another rank asked for it"
        return bool(save)

    def _is_last_step(self) -> bool:
        return self.progress.step >= self._timeline.total_steps or self.progress.stop_reason is not None

    def _training_values(self, rate: float) -> dict[str, float]:
        values = self.averages.take() | {"lr": rate}
        if self.progress.skipped_steps:
            values["train/skipped_steps"] = self.progress.skipped_steps
        if (scaler := self.module.precision.scaler) is not None:
            values["train/loss_scale"] = scaler.get_scale()
        return values | self.progress.take_logged()

    def _save(self) -> None:
        progress = self.progress
        self.saver.wait()  # or flushing the small file below would wait for the large one
        self.run.update(**progress.position(), metrics=progress.scores, best_step=progress.best_step)
        self.saver.save(self.reporter.flush_to_disk)

    def _call_back(self, hook: str, *arguments: Any) -> None:
        for callback in self._components.callbacks.values():
            if hasattr(callback, hook):
                getattr(callback, hook)(self._view, *arguments)
