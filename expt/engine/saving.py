"""When the loop saves, and under which names."""

import time
from pathlib import Path
from typing import Any

from expt.ckpt.files import read_checkpoint
from expt.ckpt.settings import Checkpoints
from expt.ckpt.store import BEST, CheckpointStore, milestone_name
from expt.dist.collectives import decided_by_first
from expt.dist.group import patient
from expt.dist.launchers import rank
from expt.engine.finite import refuse_poisoned
from expt.engine.state import TrainState
from expt.log.reporter import Reporter
from expt.timeline import Timeline


class Saver:
    """All ranks make the same calls, and rank 0 writes. `facts` about the run go into every checkpoint."""

    def __init__(
        self,
        store: CheckpointStore,
        settings: Checkpoints,
        state: TrainState,
        timeline: Timeline,
        facts: dict[str, Any],
    ) -> None:
        self.store = store
        self._settings, self._state, self._timeline, self._facts = settings, state, timeline, facts
        self._parameter_names = {name for name, _ in state.model.named_parameters()}
        self._saved_at = time.monotonic()
        self._saved: tuple[int, bool] = (0, True)

    def _names(self) -> list[str]:
        progress, timeline = self._state.progress, self._timeline
        epoch = timeline.epoch_of(progress.step)
        is_milestone = progress.reviewed and timeline.ends_epoch(progress.step) and self._settings.is_milestone(epoch)
        return [BEST] * (progress.best_step == progress.step) + [milestone_name(epoch)] * is_milestone

    def is_due(self) -> bool:
        progress, settings, timeline = self._state.progress, self._settings, self._timeline
        may_get_a_name = progress.best_step == progress.step or timeline.ends_epoch(progress.step)
        return timeline.is_due(progress.step, settings.every_steps, settings.every_epochs) or (
            may_get_a_name and bool(self._names())
        )

    def is_due_by_this_clock(self) -> bool:
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def wait(self) -> None:
        """For the save in progress, however slow the disk is."""
        with patient():
            self.store.wait()

    def save(self, reporter: Reporter) -> None:
        """Does nothing if this very state is saved already."""

        def before_writing(snapshot: dict[str, Any]) -> None:
            refuse_poisoned(snapshot, self._parameter_names)
            reporter.flush_to_disk()

        progress = self._state.progress
        if self._saved != (progress.step, progress.reviewed):
            checkpoint = self._state.state_dict() | {"epoch": self._timeline.epoch_of(progress.step)} | self._facts
            if rank() == 0:
                self.store.save(checkpoint, self._names(), before_writing)
            self._saved, self._saved_at = (progress.step, progress.reviewed), time.monotonic()

    def resumed_from(self, path: Path) -> None:
        """Give the checkpoint the names that a kill may have kept it from getting."""
        if rank() == 0:
            self.store.publish(path, self._names())
        self._saved = (self._state.progress.step, self._state.progress.reviewed)

    def load_best(self) -> None:
        self.wait()
        if self._state.progress.best_step not in (None, self._state.progress.step):
            self._state.load_weights(decided_by_first(lambda: checkpoint_weights(self.store.folder / BEST)))


def checkpoint_weights(path: Path) -> dict[str, Any]:
    return {name: value for name, value in read_checkpoint(path).items() if name in ("model", "ema")}
