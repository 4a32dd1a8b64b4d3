"""The engine as a Python object, with no Hydra."""

import contextlib
import dataclasses
import functools
import inspect
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from expt.ckpt.settings import Checkpoints
from expt.ckpt.store import BEST, LAST
from expt.constraints import Seed, check_value
from expt.data.splits import Splits, Transforms
from expt.dist.collectives import decided_by_first
from expt.dist.group import join, on_failure
from expt.dist.launchers import world_size
from expt.dist.quiet import one_voice
from expt.dist.settings import Dist
from expt.engine.holding import holding
from expt.engine.optimizer import OptimizerFactory
from expt.engine.param_groups import ParamGroups
from expt.engine.parts import Parts
from expt.engine.saving import checkpoint_weights
from expt.engine.settings import Settings
from expt.engine.state import load_model
from expt.engine.training import plan_timeline, profile_finished, train
from expt.errors import ConfigError, suggest
from expt.failure import Failure
from expt.log.messages import messages_to_console
from expt.log.settings import Log
from expt.log.summary import show_result
from expt.runs.folder import Result
from expt.runs.identity import Recipe
from expt.runs.opening import open_run
from expt.sched import Schedule
from expt.tasks.protocols import Task


def _describe(value: Any) -> Any:
    """Plain data that stands for an object: its class, and those arguments that it keeps as attributes."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _describe(item) for name, item in value.items()}
    if isinstance(value, functools.partial):
        return _describe(value.func) | _describe(value.keywords)
    if inspect.isclass(value) or inspect.isroutine(value):
        return {"_target_": f"{value.__module__}.{value.__qualname__}"}
    if hasattr(value, "tolist"):
        return value.tolist() if np.prod(value.shape) <= 1024 else f"array of shape {tuple(value.shape)}"
    arguments = inspect.signature(type(value).__init__).parameters
    kept = {name: item for name, item in getattr(value, "__dict__", {}).items() if name in arguments}
    # Containers that a user's object was given are often logs that it appends to.
    if not type(value).__module__.startswith("expt."):
        kept = {name: item for name, item in kept.items() if type(item) in (type(None), bool, int, float, str)}
    return _describe(type(value)) | _describe(kept)


class Engine:
    """Trains `model` on `data`. `settings` are the `engine` keys, such as `epochs` and `batch_size`.

    `optim` makes the optimizer from parameter groups: `functools.partial(torch.optim.SGD, lr=0.1)`.
    A run in `folder` is resumed; without one, each `fit` makes a new folder under `outputs`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Splits,
        *,
        transforms: Transforms | None = None,
        task: Task | None = None,
        optim: OptimizerFactory | None = None,
        groups: ParamGroups | None = None,
        sched: Schedule | None = None,
        dist: Dist | None = None,
        ckpt: Checkpoints | None = None,
        log: Log | None = None,
        callbacks: Mapping[str, Any] | None = None,
        seed: Seed | None = 0,
        folder: str | Path | None = None,
        **settings: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(Settings)]
        for name in settings.keys() - set(known):
            raise ConfigError(
                f"Engine takes no {name!r}. {suggest(name, [*known, *inspect.signature(Engine).parameters])}"
            )
        check_value("seed", seed, Seed | None)
        check_value("callbacks", callbacks, Mapping[str, Any] | None)
        if not isinstance(data, Splits):
            raise ConfigError("data must be an expt.Splits, such as expt.Splits(train=..., val=...).")
        given: dict[str, Any] = {
            "transforms": transforms,
            "task": task,
            "optim": optim,
            "groups": groups,
            "sched": sched,
        }
        given |= {"dist": dist, "ckpt": ckpt, "log": log, "callbacks": callbacks}
        self._parts = Parts(Settings(**settings), **{name: part for name, part in given.items() if part is not None})
        if self._parts.dist.nproc > 1 and world_size() == 1:
            raise ConfigError(
                "A script cannot start its own ranks. Leave nproc out, and start it with "
                f"`torchrun --standalone --nproc-per-node {self._parts.dist.nproc}`."
            )
        self._model, self._data, self._folder = model, data, folder
        self._recipe = Recipe(self._as_config(seed))

    def _as_config(self, seed: int | None) -> dict[str, Any]:
        parts = self._parts
        config = {
            name: _describe(getattr(parts, name)) for name in ("task", "sched", "dist", "ckpt", "log", "callbacks")
        }
        parts.ckpt.spell_out_paths(config["ckpt"])
        return {
            "seed": _describe(seed),
            "model": _describe(self._model),
            "data": {"transforms": _describe(parts.transforms.pipelines)},
            "optim": _describe(parts.optim) | {"groups": _describe(dataclasses.asdict(parts.groups))},
            "engine": _describe(dataclasses.asdict(parts.settings)),
            **config,
        }

    def fit(self) -> Result:
        """Train, resume or, if the run is finished, only load it. Afterwards the model holds the best weights."""
        parts = self._parts
        fresh = f"outputs/{type(self._model).__name__}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        folder = Path(self._folder or fresh).absolute()
        with contextlib.ExitStack() as stack:
            if join(parts.dist):
                stack.enter_context(on_failure(Failure.show))
            stack.enter_context(one_voice())
            stack.enter_context(messages_to_console(parts.log.level))
            run = stack.enter_context(holding(open_run(folder, self._recipe, parts.ckpt.resume)))
            if not run.finished:
                return train(self._model, self._data, parts, plan_timeline(self._data, parts), run)
            if parts.log.profile_steps:
                profile_finished(self._model, self._data, parts, plan_timeline(self._data, parts), run)
            name = LAST if run.result.best_step is None else BEST
            weights = decided_by_first(lambda: checkpoint_weights(run.checkpoints / name))
            load_model(self._model.to(parts.device), weights)
            show_result(run.result, "This run had already finished")
            return run.result
