"""Scoring a stored run with the engine's own evaluator, on the batches that its training used."""

import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from expt.ckpt.settings import Checkpoints
from expt.config.build import build_data
from expt.config.stored import Overrides
from expt.data.fingerprint import fingerprint
from expt.data.progress import progress
from expt.data.splits import Splits, is_stream, length_of
from expt.dist.collectives import all_gather_objects
from expt.dist.launchers import rank, world_size
from expt.dist.settings import Dist
from expt.engine.backend import algorithms, keep_freed_memory
from expt.engine.batches import Loader
from expt.engine.evaluation import Evaluator
from expt.engine.forward import Forward
from expt.engine.parts import Parts
from expt.engine.precision import Precision, choose_precision
from expt.engine.reader import Batch
from expt.engine.settings import Settings
from expt.engine.shares import evaluation_limit
from expt.engine.strategies import Strategy
from expt.errors import ConfigError
from expt.inference.other_data import Relabel, choose_splits, class_numbers, files_of
from expt.inference.request import Request
from expt.inference.sample_rows import Row, sample_rows
from expt.inference.score_files import SplitScores
from expt.inference.stored_run import StoredRun
from expt.inference.voting import CollateViews, Views, vote
from expt.processes import usable_cores
from expt.seeding import Draw, derive_seed, seed_globals
from expt.stateful import Stateful
from expt.tasks.classification import Classification
from expt.tasks.metrics import ConfusionMatrix
from expt.tasks.protocols import Output, Task, metrics_of

log = logging.getLogger(__name__)


class _NumberedLoader(Loader):
    """Hands the task the numbers of a batch's samples too."""

    def evaluation(self, split: str) -> Iterator[Batch]:
        for batch in super().evaluation(split):
            yield dataclasses.replace(batch, parts=[(batch.samples[0], batch.parts[0])])


class _RecordingTask:
    def __init__(self, task: Task, class_names: Sequence[str]) -> None:
        self._task, self._class_names = task, class_names
        self.rows: dict[int, Row] = {}
        self.metrics = dict(metrics_of(task))
        if isinstance(task, Classification):
            self.metrics.setdefault("confusion", ConfusionMatrix(task.ignore_index))

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        numbers, views = batch
        output = vote(self._task, model, views)
        rows = sample_rows(self._task, views[0], output, len(numbers), self._class_names)
        self.rows |= zip(numbers, rows, strict=True)
        return output


@contextlib.contextmanager
def _threads_as_in_training(threads: int) -> Iterator[None]:
    """Their number can change rounding. A user's own choice stands."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(threads, usable_cores())))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _settings(stored: StoredRun, overrides: Overrides) -> tuple[Settings, int | None]:
    """With passes of the size that training had, whatever the world size is now; and the limit on samples."""
    engine = stored.config["engine"] | {"create_graph": False}
    for name in sorted(engine.keys() - {field.name for field in dataclasses.fields(Settings)}):
        raise ConfigError(f"{stored.path} sets engine.{name}, which this expt does not know. Upgrade expt to use it.")
    if not overrides.sets("engine.precision"):
        engine["precision"] = stored.checkpoint["precision"]
    if overrides.sets("engine.batch_size") != overrides.sets("engine.micro_batch"):  # either sets a pass's size
        size = engine["batch_size" if overrides.sets("engine.batch_size") else "micro_batch"] or engine["batch_size"]
        engine |= {"batch_size": size, "micro_batch": size}
    settings = Settings(**engine)
    in_a_pass = settings.micro_batch or -(-settings.batch_size // stored.checkpoint["scored_with"]["ranks"])
    limit = evaluation_limit(settings)
    changes: dict[str, Any] = {"micro_batch": in_a_pass, "eval_batches": limit and -(-limit // in_a_pass)}
    return dataclasses.replace(settings, **changes, workers=min(settings.workers, usable_cores())), limit


def _task(stored: StoredRun, overrides: Overrides) -> Any:
    seed_globals(derive_seed(stored.checkpoint["seed"], Draw.PARTS))
    task = stored.build("task", stored.config["task"])
    if isinstance(task, Stateful) and "task" in stored.checkpoint and not overrides.sets("task._target_"):
        task.load_state_dict(stored.checkpoint["task"])
    return task


class Scorer:
    def __init__(self, request: Request, dist: Dist) -> None:
        self._request, self._overrides = request, Overrides.parse(request.overrides)
        self.stored = stored = StoredRun(request.run, request.trust, request.weights, self._overrides)
        splits = "val", "test", *(["vote"] if request.votes else [])
        data = {name: node for name, node in stored.config["data"].items() if name != "transforms"}
        others = {group: stored.config[group] for group in ("model", "task")}
        stored.vet({"data": data, "data.transforms": stored.pipelines(*splits), **others})
        settings, self._limit = _settings(stored, self._overrides)
        self._parts = Parts(
            settings,
            stored.transforms(*splits),
            _task(stored, self._overrides),
            dist=dist,
            ckpt=Checkpoints("val/loss"),
        )
        if request.votes and not self._parts.transforms.pipelines["vote"]:
            raise ConfigError(
                "The run has no data.transforms.vote, so all votes would be alike. Add a step, such as "
                "'+data.transforms.vote.scale={_target_:expt.transforms.Scale,low:0.9,high:1.1}'."
            )
        self._model, self._device = stored.model(), self._parts.device
        self.precision = Precision(choose_precision(settings.precision, self._device, None, False), self._device)
        if isinstance(self._parts.task, nn.Module):
            self._parts.task.to(self._device)

    def load_data(self) -> tuple[Splits, dict[str, Any]]:
        """The data, and the data sets to score by the names of their splits."""
        config, checkpoint = self.stored.config, self.stored.checkpoint
        data = build_data(config, checkpoint["seed"])

        def differs() -> bool:
            return bool(fingerprint(data, config["data"].get("path")) != checkpoint["data"])

        is_same_config = config["data"] | {"transforms": None} == checkpoint["config"]["data"] | {"transforms": None}
        if is_same_config and rank() == 0 and differs():
            log.warning("The data is not as it was in training, so the scores may differ from the run's.")
        # The run's own data in another place is not new: most of it was trained on.
        is_new = self._overrides.sets("data.path") and not is_same_config and differs()
        return data, choose_splits(data, self._request.split, is_new)

    def score(self, data: Splits, chosen: dict[str, Any]) -> dict[str, SplitScores]:
        if self._limit:
            log.warning("Only the first %d samples count. To score all, add engine.eval_batches=null.", self._limit)
        if self._device.type == "cpu":
            keep_freed_memory()
        threads = self.stored.checkpoint["scored_with"]["threads"]
        with algorithms(self._parts.settings.deterministic), _threads_as_in_training(threads):
            return {split: self._score(data, split, dataset) for split, dataset in chosen.items()}

    def _loader(self, data: Splits, split: str, dataset: Any) -> Loader:
        parts, request = self._parts, self._request
        every_point = self.stored.config["data"]["_target_"] == "expt.data.Parts"
        relabel = Relabel(class_numbers(data.class_names, self.stored.class_names), every_point)
        viewed = copy.copy(data)
        viewed.datasets, viewed.collate = {split: dataset}, CollateViews(data.collate)
        views = Views(parts.transforms, relabel, request.votes, request.seed)
        return _NumberedLoader(viewed, views, parts.settings, 0, self._device, parts.dist.timeout)

    def _score(self, data: Splits, split: str, dataset: Any) -> SplitScores:
        names, files = self.stored.class_names or data.class_names, files_of(dataset)
        if self._limit and not is_stream(dataset):
            dataset = Subset(dataset, range(min(self._limit, len(dataset))))
        task = _RecordingTask(self._parts.task, names)
        parts = dataclasses.replace(self._parts, task=task)
        forward = Forward(self._model, parts, self.precision, Strategy(self._model, parts))
        share, done = -(-(length_of(dataset) or 0) // world_size()), 0
        with (
            contextlib.closing(self._loader(data, split, dataset)) as loader,
            progress(f"Scoring {split}", share) as advance,
        ):

            def after_batch(prefix: str, samples: int) -> None:
                nonlocal done
                advance(samples - done)
                done = samples

            scores = Evaluator(self._model, task, forward, loader, names)(split, None, after_batch)
        rows = dict(item for each in all_gather_objects(task.rows) for item in each.items())
        prefix = f"{split}_ema" if self.stored.weights == "ema" else split
        return SplitScores(
            metrics={prefix + name.removeprefix(split): value for name, value in scores.values.items()},
            samples=[{"sample": n} | ({"file": files[n]} if files else {}) | rows[n] for n in sorted(rows)],
            confusion=scores.matrices.get(f"{split}/confusion"),
            class_names=names,
        )
