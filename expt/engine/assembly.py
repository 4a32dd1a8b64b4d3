"""Putting the loop together, from nothing or from a checkpoint."""

import contextlib
import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from expt.ckpt.store import CheckpointStore
from expt.data.fingerprint import fingerprint
from expt.data.splits import Splits
from expt.dist.collectives import decided_by_first
from expt.dist.group import patient
from expt.dist.launchers import rank, world_size
from expt.dist.signals import StopSignals
from expt.engine.announce import announce
from expt.engine.backend import describe_hardware
from expt.engine.batches import Loader
from expt.engine.flops import flops_per_sample
from expt.engine.initial import announce_initial, carry_on, initialise
from expt.engine.inputs import describe_inputs
from expt.engine.loop import Loop
from expt.engine.parts import Parts
from expt.engine.precision import agree_on_precision
from expt.engine.profiler import Profiler
from expt.engine.resuming import Start, find_start
from expt.engine.saving import Saver
from expt.engine.state import TrainState
from expt.log.messages import messages_to_file
from expt.log.reporter import Reporter
from expt.runs.folder import RunFolder
from expt.terminal import console
from expt.timeline import Timeline
from expt.weights.loading import Loaded

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Assembly:
    """What it opens, `stack` closes."""

    data: Splits
    parts: Parts
    timeline: Timeline
    run: RunFolder
    stack: contextlib.ExitStack

    def loop(self, model: nn.Module) -> Loop:
        data, parts, timeline, run = self.data, self.parts, self.timeline, self.run
        data_print = decided_by_first(lambda: fingerprint(data, run.recipe.config["data"].get("path")))
        store = self.stack.enter_context(contextlib.closing(CheckpointStore(run.checkpoints, parts.ckpt.keep)))
        start = decided_by_first(lambda: find_start(run, store, parts.ckpt.continues, data_print, timeline))
        initial = initialise(model, parts, timeline, is_resuming=start is not None)
        flops = flops_per_sample(model, data, parts) if parts.log.profile_steps else None  # before it is sharded
        facts = self._facts(data_print, start)
        state = self.state(model, initial, start)

        # Nothing above has recorded anything, so a refusal leaves the folder as it was.
        signals = self._begin_attempt(state, initial, start)
        saver, recorded = Saver(store, parts.ckpt, state, timeline, facts), 0
        if start and start.is_own:
            saver.resumed_from(start.path)
            recorded = state.progress.step - (not state.progress.reviewed)
        reporter, profiler = self._reporter(recorded), self.profiler(timeline.total_steps - state.progress.step, flops)
        return Loop(parts, data, state, timeline, run, self.loader(), saver, reporter, profiler, signals)

    def state(self, model: nn.Module, initial: Loaded | None, start: Start | None) -> TrainState:
        parts, earlier = self.parts, start.checkpoint["precision"] if start else None
        fp32_only = parts.create_graph or parts.needs_closure
        precision = agree_on_precision(parts.settings.precision, parts.device, earlier, fp32_only)
        state = TrainState(model, self.data, parts, precision)
        carry_on(state, parts.ckpt.init, initial, self.timeline)
        if start:
            state.load_state_dict(start.checkpoint)
        return state

    def loader(self) -> Loader:
        parts = self.parts
        loader = Loader(self.data, parts.transforms, parts.settings, self.run.seed, parts.device, parts.dist.timeout)
        return self.stack.enter_context(contextlib.closing(loader))

    def profiler(self, steps_left: int, flops: float | None) -> Profiler:
        profiler = Profiler(self.parts.log.profile_steps or 0, steps_left, self.parts.device, self.run.path, flops)
        return self.stack.enter_context(contextlib.closing(profiler))

    def _facts(self, data_print: dict[str, Any], start: Start | None) -> dict[str, Any]:
        """What every checkpoint says about the run."""
        stored_inputs = start.checkpoint.get("inputs") if start and start.is_own else None
        return {
            "id": self.run.recipe.id,
            "config": self.run.recipe.config,
            "seed": self.run.seed,
            "class_names": self.data.class_names,
            "data": data_print,
            "data_settings": self.data.settings,
            "inputs": stored_inputs or decided_by_first(lambda: describe_inputs(self.data, self.parts.transforms)),
            "scored_with": {"ranks": world_size(), "threads": torch.get_num_threads()},
        }

    def _begin_attempt(self, state: TrainState, initial: Loaded | None, start: Start | None) -> StopSignals:
        parts, run = self.parts, self.run

        def abort() -> None:
            console.show_cursor()
            run.update(status="interrupted")

        signals = self.stack.enter_context(StopSignals(abort))
        monitor = dataclasses.asdict(parts.monitor)
        run.begin_attempt(describe_hardware(parts.device), total_steps=self.timeline.total_steps, monitor=monitor)
        self.stack.enter_context(messages_to_file(run.path / "logs" / f"rank{rank()}.log", parts.log.max_file_mb))
        announce(run, self.data, parts, state, self.timeline)
        announce_initial(parts.ckpt.init, initial)
        for notice in run.notices + ([start.notice] if start else []):
            log.info("%s", notice)
        return signals

    def _reporter(self, recorded: int) -> Reporter:
        parts, run = self.parts, self.run
        with patient():  # a tracker may be slow to connect
            reporter = Reporter(parts.log, run, recorded, self.timeline, self.data.class_names, parts.device)
        self.stack.callback(lambda: reporter.close(run.finished))  # once the run's end is recorded
        return reporter
