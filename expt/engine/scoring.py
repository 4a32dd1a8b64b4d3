"""What training and `expt evaluate` share beyond the task's scores: how much is scored, and the callbacks' scores."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from expt._base.seeding import Draw, derive_seed, seed_globals
from expt.ckpt.state import Progress, Stateful
from expt.data.loader import Loader
from expt.dist.collectives import broadcast
from expt.engine.callbacks import Run, scores_of
from expt.engine.evaluation import Batches, EvalModule, collect, ema_prefix
from expt.engine.modules import unchanged_buffers
from expt.errors import ConfigError
from expt.runs.records import CUT_AT, cut_of

log = logging.getLogger(__name__)
_RAW, _AVERAGED = ("val/", "test/"), ("val_ema/", "test_ema/")


def as_averaged(scores: Mapping[str, float]) -> dict[str, float]:
    """Scores that were taken with the averaged weights, by the names that say so."""
    return {ema_prefix(name): value for name, value in scores.items() if not name.startswith(_AVERAGED)}


@dataclass
class Scoring:
    """Reads splits as far as `limit` allows, and marks each score that covers less than its split as `.../cut_at`."""

    module: EvalModule
    loader: Loader
    progress: Progress
    limit: int | None  # in samples
    is_final: bool = False
    _cut: int | None = None  # of what the callback that is being called has collected

    def batches(self, split: str) -> Batches:
        return self.loader.evaluation(split, first=self.limit)

    def _cut_of_last_pass(self, split: str) -> int | None:
        if (cut := self.loader.cut_at(split)) and self.limit is None:
            cause = f"The {split} split is a stream that has not ended after {cut:,} samples"
            if not self.is_final:
                raise ConfigError(
                    f"{cause}. If it is endless, set engine.eval_batches or engine.final_eval_batches. "
                    "If it does end, give it a __len__."
                )
            log.warning("%s, so its scores are cut there. engine.final_eval_batches sets another limit.", cause)
        return cut

    def marks(self, split: str, values: Mapping[str, float]) -> dict[str, float]:
        """The marks for the task's scores of a split that has just been read. All ranks must call it."""
        cut, prefixes = self._cut_of_last_pass(split), (split, ema_prefix(split))
        return {f"{prefix}/{CUT_AT}": cut for prefix in prefixes if cut and f"{prefix}/loss" in values}

    def collect(self, function: Callable[[nn.Module, Any], Any], split: str, limit: int | None) -> Any:
        batches = self.batches(split) if limit is None else self.loader.evaluation(split, limit)
        with self.module.evaluating(), unchanged_buffers(self.module.model):
            collected = collect(self.module, batches, function)
        if limit is None and (cut := self._cut_of_last_pass(split)):
            self._cut = cut
        return collected

    def of_callback(self, callback: Any, hook: str, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        """Call a hook, and return the scores that it logs on rank 0, for the averaged weights too."""
        if not hasattr(callback, hook):
            return {}
        # The raw weights come last where that is known in time, so that a file which the callback writes is theirs.
        averaged = self._with_average(callback, hook, run, metrics) if scores_of(callback) else None
        scores = self._call(callback, hook, run, metrics)
        if averaged is None and scores:
            averaged = self._with_average(callback, hook, run, metrics)
        return scores | {name: value for name, value in (averaged or {}).items() if name not in scores}

    def _call(self, callback: Any, hook: str, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        """Call a hook once. Its scores are those that it declares, and any other held-out number that it logs."""
        progress, earlier = self.progress, self.progress.logged
        progress.logged, self._cut = {}, None
        seed_globals(derive_seed(0, Draw.EVAL_FORWARD), self.module.device)
        getattr(callback, hook)(run, dict(metrics))
        logged, progress.logged = progress.logged, earlier
        names = [name for name in logged if name.startswith((*_RAW, *_AVERAGED)) and name not in metrics]
        names += [name for name in scores_of(callback) if name in logged or name in earlier]
        earlier |= logged
        scores = {name: float(earlier.pop(name)) for name in dict.fromkeys(names)}
        if self._cut:
            scores |= {f"{name}/{CUT_AT}": self._cut for name in scores if not cut_of(name, metrics)}
        return broadcast(scores)

    def _with_average(self, callback: Any, hook: str, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        """Call a copy of the callback on the averaged weights. Nothing but its scores lasts."""
        if (ema := self.module.ema) is None:
            return {}
        progress = self.progress
        before = dict(progress.logged), list(progress.media), progress.stop_reason
        state = copy.deepcopy(callback.state_dict()) if isinstance(callback, Stateful) else None
        groups = [(group, dict(group)) for each in run.optimizers.values() for group in each.param_groups]
        # To the callback these are the model's weights, so it finds their scores under the usual names.
        own = {name.replace("_ema", "", 1): value for name, value in metrics.items() if name.startswith(_AVERAGED)}
        with ema.applied():
            scores = self._call(copy.copy(callback), hook, run, {**metrics, **own})
        progress.logged, progress.media, progress.stop_reason = before
        for group, settings in groups:
            group.update(settings)
        if state is not None:
            callback.load_state_dict(state)
        return as_averaged(scores)
