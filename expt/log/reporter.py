"""Sends a run's values to the console, `metrics.jsonl` and the trackers."""

import contextlib
import logging
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import torch
from PIL.Image import Image
from torch import Tensor

from expt._base.files import flush_to_disk
from expt._base.terminal import is_interactive
from expt._base.timeline import Timeline
from expt._base.validation import Checked, PositiveAmount, PositiveInt
from expt.data.loader import Batch
from expt.dist.group import before_forced_exit
from expt.errors import Failure
from expt.log.console import Bar, Throughput
from expt.log.media import Media, confusion_picture, samples_picture
from expt.log.messages import FILE_ONLY
from expt.log.mlflow import MLflow, MLflowRun
from expt.log.results import shown_scores
from expt.log.tensorboard import EventFile
from expt.log.wandb import WandB, WandBRun
from expt.runs.folder import RunFolder
from expt.runs.records import MetricsFile, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Log(Checked):
    """What a run logs, and where. These are the `log` keys.

    Args:
        every_steps: Training values are averaged over this many steps, and then written.
        level: The least important messages that are shown, of `debug`, `info`, `warning` and `error`.
        max_file_mb: How many megabytes a log file and its one predecessor may take together.
        profile_steps: Time and trace this many steps, after a warm-up. None profiles nothing.
        tensorboard: Whether to write TensorBoard's files into the run folder.
        wandb: Settings for logging to Weights & Biases too. In a config, choose `log=wandb`.
        mlflow: Settings for logging to MLflow too. In a config, choose `log=mlflow`.
    """

    every_steps: PositiveInt = 20
    level: Literal["debug", "info", "warning", "error", "DEBUG", "INFO", "WARNING", "ERROR"] = "info"
    max_file_mb: PositiveAmount = 20
    profile_steps: PositiveInt | None = None
    tensorboard: bool = True
    wandb: WandB | None = None
    mlflow: MLflow | None = None


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image]) -> None: ...

    def write_media(self, step: int, name: str, media: Media) -> None: ...

    def mark_end_of_training(self, step: int) -> None:
        """Note that what follows shares the last step's number, but is written again by a resume."""

    def flush_to_disk(self) -> None: ...

    def close(self, status: Status) -> None: ...


class Trackers:
    """What shows a run's values elsewhere, such as TensorBoard. One that raises is dropped, and the run goes on."""

    def __init__(self) -> None:
        self._trackers: dict[str, Tracker] = {}
        self._waiting: list[Callable[[Tracker], object]] | None = []  # until the trackers are open

    def __bool__(self) -> bool:
        return bool(self._trackers)

    def _try(self, name: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001
            self._trackers.pop(name, None)
            log.warning("%s failed: %r. The run goes on without it; metrics.jsonl has every value.", name, error)

    def open(self, name: str, make: Callable[[], Tracker]) -> None:
        self._try(name, lambda: self._trackers.update({name: make()}))

    def release(self) -> None:
        waiting, self._waiting = self._waiting, None
        for action in waiting or ():
            self.each(action)

    def each(self, action: Callable[[Tracker], object]) -> None:
        if self._waiting is not None:
            self._waiting.append(action)
        for name, tracker in list(self._trackers.items()):
            self._try(name, action, tracker)


class Reporter:
    """Shows and records a run's values. On other ranks than 0 it only logs."""

    def __init__(
        self, timeline: Timeline, class_names: Sequence[str], device: torch.device, monitor: str | None = None
    ) -> None:
        self.throughput = Throughput(device)
        self._timeline, self._class_names, self._monitor = timeline, class_names, monitor
        self._metrics: MetricsFile | None = None
        self._trackers = Trackers()
        self._bar: Bar | None = None

    def open(self, settings: Log, run: RunFolder, step: int) -> None:
        """Take up the records after `step`. Pictures that came before have waited for this."""
        if not run.read_only:
            self._metrics = MetricsFile(run.path)
            self._metrics.rewind(step)
            hyperparameters = run.spec.config_settings
            if settings.tensorboard:
                self._trackers.open("TensorBoard", lambda: EventFile(run.path / "tensorboard", step, hyperparameters))
            if wandb := settings.wandb:
                self._trackers.open("W&B", lambda: WandBRun(wandb, run))
            if mlflow := settings.mlflow:
                self._trackers.open("MLflow", lambda: MLflowRun(mlflow, run))
        self._trackers.release()

    def __enter__(self) -> Self:
        self._bar = Bar(self._timeline.total_steps) if is_interactive() else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.hide()

    @contextlib.contextmanager
    def closing(self, run: RunFolder) -> Iterator[None]:
        """Tell the trackers how the block ends, also where another rank's failure ends the process."""

        def close(failure: Failure | None = None) -> None:
            status = run.record.status
            if failure is not None and status == "running":
                status = "interrupted" if failure.is_interruption else "failed"
            trackers, self._trackers = self._trackers, Trackers()
            trackers.each(lambda tracker: tracker.close(status))

        with before_forced_exit(close):
            try:
                yield
            except BaseException as error:
                close(Failure.of(error))
                raise
            close()

    def _position(self, step: int) -> str:
        timeline = self._timeline
        return f"epoch {timeline.epoch_of(step)}/{timeline.epochs}  step {step}/{timeline.total_steps}"

    def show_samples(self, batch: Batch) -> None:
        """Show a batch in TensorBoard alone, as other trackers would send the user's data away."""

        def show(tracker: Tracker) -> None:
            data = batch.micro_batches[0].data
            if isinstance(tracker, EventFile) and (picture := samples_picture(data, self._class_names)):
                tracker.write(0, {}, {"train/samples": picture})

        self._trackers.each(show)

    def step_done(self, step: int, samples: int, loss: float | None, rate: float) -> None:
        self.throughput.step_done(samples)
        if self._bar:
            if loss is not None:
                self._bar.losses.append(loss)
            left = self._timeline.total_steps - step
            self._bar.draw(step, self._position(step), lambda: [f"lr {rate:.2e}", *self.throughput.describe(left)])

    def evaluating(self, step: int, split: str, samples: int) -> None:
        if self._bar:
            self._bar.draw(step, self._position(step), lambda: [f"evaluating {split}: {samples:,} samples done"])

    def _row(self, step: int, values: Mapping[str, float], matrices: Mapping[str, Tensor]) -> dict[str, Any]:
        if self._trackers:
            pictures = {
                tag: confusion_picture(matrix, class_labels(self._class_names, len(matrix)))
                for tag, matrix in matrices.items()
            }
            self._trackers.each(lambda tracker: tracker.write(step, values, pictures))
        return {"step": step, "epoch": self._timeline.epoch_of(step), "time": time.time(), **values}

    def show_media(self, step: int, media: Sequence[tuple[str, Media]]) -> None:
        for name, each in media:
            self._trackers.each(operator.methodcaller("write_media", step, name, each))

    def record(self, step: int, values: Mapping[str, float], matrices: Mapping[str, Tensor]) -> None:
        if self._metrics:
            self._metrics.append(self._row(step, values, matrices))
        shown = {key: f"{key} {text}" for key, text in shown_scores(values, self._monitor).items()}
        scores = [shown.pop(key) for key in list(shown) if key.startswith(("val/", "val_ema/"))]
        line = [self._position(step), *shown.values(), *self.throughput.describe(self._timeline.total_steps - step)]
        log.info("%s", "  ".join(line), extra=FILE_ONLY if self._bar else None)
        if scores:
            log.info("%s", "  ".join([self._position(step), *scores]))

    def record_final(
        self, step: int, values: Mapping[str, float], matrices: Mapping[str, Tensor], media: Sequence[tuple[str, Media]]
    ) -> None:
        """Add the final scores to the last step's line, so that each step has one."""
        self._trackers.each(lambda tracker: tracker.mark_end_of_training(step))
        self.show_media(step, media)
        if self._metrics:
            self._metrics.add_to_step(self._row(step, values, matrices))

    def flush_to_disk(self) -> None:
        """Flush the records, so that no power cut leaves a checkpoint that is ahead of them."""
        if self._metrics:
            flush_to_disk(self._metrics.path)
        self._trackers.each(lambda tracker: tracker.flush_to_disk())


def class_labels(class_names: Sequence[str], count: int) -> Sequence[str]:
    return class_names if len(class_names) == count else [str(index) for index in range(count)]
