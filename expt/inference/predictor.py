"""Predictions for single files."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from expt._base.seeding import Draw, derive_seed, one_thread, own_random_state, seed_globals
from expt.config.trust import foreign_targets
from expt.data.batches import is_graph, named_fields, stack_samples, to_device
from expt.data.sample_readers import Axis, Reading
from expt.data.samples import as_tensors, fields_of, further_fields, is_pair, pack_clouds, target_name
from expt.data.splits import Splits, Transforms
from expt.dist.settings import Dist
from expt.errors import ConfigError, DataError
from expt.inference.sources import BuiltInSource, OwnSource, Source, fields_taken, read_with
from expt.inference.stored_run import Given, StoredRun, Weights
from expt.log.reporter import class_labels
from expt.runs.describe import UNKNOWN_DATA
from expt.tasks.binary import Binary, Multilabel
from expt.tasks.calling import call_model
from expt.tasks.classification import Classification
from expt.tasks.model_loss import ModelLoss, predict_by_name
from expt.tasks.protocols import Task
from expt.tasks.segmentation import Segmentation

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """For segmentation, the score of a class is the share of the points that have it as their label."""

    output: NDArray[np.float32]  # the model's own; for segmentation, a row for each original point
    scores: dict[str, float]  # by class name, the answer first; empty unless the task has classes
    labels: NDArray[np.int64] | None = None  # for segmentation, the class number of each original point
    points: NDArray[np.float64] | None = None  # those points, as the file has them
    chosen: list[str] | None = None  # for task=multilabel, the classes above its threshold

    @property
    def class_name(self) -> str | None:
        return next(iter(self.scores), None)

    @property
    def score(self) -> float | None:
        return next(iter(self.scores.values()), None)


class Predictor:
    """A trained model with the preprocessing of its run. Call it with a file's path, or with an array.

    Each input goes through the model alone, in float32 and with fixed draws, so nothing else affects its result.
    `up` and `columns` describe point files that are laid out in another way than the training data's. `reader` reads
    files in expt's place: given a path, it returns an array, or a sample as the data set would give it.
    `model`, `data`, `task` and `transforms` take the place of the run's own.
    The model receives the run's weights, so give each Predictor one of its own.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        weights: Weights = "auto",
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        up: Axis | None = None,
        columns: Sequence[str] | None = None,
        reader: Callable[[Path], Any] | None = None,
        trust: bool = False,
        model: nn.Module | None = None,
        data: Splits | None = None,
        task: Task | None = None,
        transforms: Transforms | None = None,
    ) -> None:
        stored = StoredRun(run, trust, weights, Given(model, data, task, transforms))
        stored.vet({"model": stored.config["model"], "data.transforms": stored.pipelines("test")})
        kind, node = stored.task_class(), stored.config["data"]
        # expt's data sets, which all declare a fingerprint, turn a file into another sample than its bare array.
        may_be_built_in = "content" in stored.checkpoint["data"] and type(data) is not Splits
        if node["_target_"] == UNKNOWN_DATA["_target_"] and may_be_built_in and reader is None:
            raise ConfigError(
                f"{stored.path} does not tell how its data set read a file. From Python, pass data=..., made with the "
                "same arguments and not altered since, or a reader."
            )
        self._task = kind if isinstance(kind, type) else object
        self._has_classes, self._by_name = issubclass(self._task, Classification), issubclass(self._task, ModelLoss)
        self._threshold = getattr(task, "threshold", stored.config["task"].get("threshold", 0.5))
        # Only expt's own transforms are known to keep track of which point stands for which.
        is_tracked = not list(foreign_targets(stored.pipelines("test")))
        self._labels_points = is_tracked and isinstance(kind, type) and issubclass(kind, Segmentation)
        self._device, self._inputs = Dist(device=device).pick_device(), stored.checkpoint["inputs"]
        layout = {name: value for name, value in {"up": up, "columns": columns}.items() if value is not None}
        is_built_in = str(node["_target_"]).startswith("expt.data.")
        self.model, self.class_names = stored.model().to(self._device), stored.class_names
        further = fields_taken(self.model, self._inputs, self._by_name)
        self._source = BuiltInSource(node | layout) if is_built_in else OwnSource(self._inputs, further)
        self._further = {*further} if self._inputs["arguments"] or further else None  # None: not known, so all
        if layout and ".pcd" not in self._source.suffixes:
            raise ConfigError(f"{' and '.join(layout)}: only for runs on a built-in data set of point clouds. Drop it.")
        self._transforms = stored.transforms("test")
        self._reader = reader
        self.suffixes = None if reader else self._source.suffixes  # of the files that it reads; None for any

    def __call__(self, source: Source) -> Prediction:
        """An array is a cloud's points, or an image's pixels. A dict, a dataclass or a graph is a whole sample."""
        name = str(source) if isinstance(source, str | Path) else "The input"
        try:
            with own_random_state(self._device), torch.no_grad():
                seed_globals(derive_seed(0, Draw.EVAL_SAMPLE))
                if self._reader and isinstance(source, str | Path):
                    source = read_with(self._reader, Path(source))
                if not isinstance(source, Mapping) and named_fields(source) is not None:
                    return self._predict(source)
                reading = self._source.read(source)
                if reading.remark:
                    log.warning("%s: %s", name, reading.remark)
                return self._predict_reading(reading)
        except DataError as error:
            raise DataError(f"{name}: {str(error).rstrip('.')}.") from error

    def _predict_reading(self, reading: Reading) -> Prediction:
        if self._labels_points and "pos" in reading.sample and "inverse" not in reading.sample:
            points = np.asarray(reading.sample["pos"], np.float64)[:, :3]
            reading = Reading(reading.sample | {"inverse": np.arange(len(points))}, points)
        if self._inputs.get("x_is_mapping"):
            return self._predict((reading.sample, 0))
        if self._inputs.get("pairs") and "x" not in reading.sample:
            raise DataError("the run's samples are (x, y) pairs, so a dict needs an 'x'")
        prediction = self._predict((reading.sample["x"], 0) if self._inputs.get("pairs") else reading.sample)
        return dataclasses.replace(prediction, points=reading.points) if "inverse" in reading.sample else prediction

    def _batch_of(self, sample: Any, fields: dict[str, Tensor]) -> Any:
        if is_graph(sample):
            return stack_samples([sample])
        if is_pair(sample) and named_fields(sample[0]) is not None:
            return [stack_samples([sample[0]]), None]
        fields = {name: each for name, each in fields.items() if name != target_name(fields)}
        if self._further is not None:  # the model gets what it got in training
            fields = {
                name: each
                for name, each in fields.items()
                if name in self._further or name not in further_fields(fields)
            }
        texts = {name: [each] for name, each in fields_of(sample).items() if isinstance(each, str)}
        return (pack_clouds([fields]) if self._inputs["packed"] else stack_samples([fields])) | texts

    def _predict(self, sample: Any) -> Prediction:
        with one_thread():
            fields = as_tensors(sample := self._transforms.apply("test", sample))
        self._source.check(fields)
        batch = to_device(self._batch_of(sample, fields), self._device)
        seed_globals(derive_seed(0, Draw.EVAL_FORWARD), self._device)
        output = predict_by_name(self.model, batch) if self._by_name else call_model(self.model, batch)
        if not isinstance(output, Tensor):
            raise DataError(f"the model returns a {type(output).__name__}, not a tensor; use expt.load_model instead")
        if output.isnan().any():
            raise DataError("the model's answer is not a number; check the scale of its values")
        output, has_rows = torch.atleast_1d(output.float().cpu()), self._inputs["packed"] or is_graph(sample)
        if not (has_rows and (len(output) > 1 or "inverse" in fields)):  # else a row for each point
            output = output[0]
        if "inverse" in fields:
            return self._segmented(output[fields["inverse"]])
        return Prediction(
            output=output.numpy(), **(self._classes(output.double()) if output.ndim < 2 else {"scores": {}})
        )

    def _classes(self, logits: Tensor) -> dict[str, Any]:
        if issubclass(self._task, Multilabel):
            scores = self._ranked(logits.sigmoid().reshape(-1))
            return {"scores": scores, "chosen": [name for name, score in scores.items() if score > self._threshold]}
        if issubclass(self._task, Binary) and logits.numel() <= 2:
            yes = float((logits.diff() if logits.numel() == 2 else logits).sigmoid())
            ranked = list(zip(class_labels(self.class_names, 2), (1 - yes, yes), strict=True))
            return {"scores": dict(ranked[:: -1 if yes > self._threshold else 1])}
        has_classes = self._has_classes or (self._by_name and logits.numel() == len(self.class_names) > 1)
        return {"scores": self._ranked(logits.softmax(0)) if has_classes and logits.ndim else {}}

    def _segmented(self, rows: Tensor) -> Prediction:
        if not self._has_classes:
            return Prediction(output=rows.numpy(), scores={})
        labels = rows.argmax(dim=1)
        shares = labels.bincount(minlength=rows.shape[1]).double() / len(labels)
        present = {name: share for name, share in self._ranked(shares).items() if share}
        return Prediction(output=rows.numpy(), scores=present, labels=labels.numpy())

    def _ranked(self, scores: Tensor) -> dict[str, float]:
        names = class_labels(self.class_names, len(scores))
        ranked: dict[str, float] = {}
        values = scores.tolist()
        for index in scores.argsort(descending=True, stable=True).tolist():
            ranked.setdefault(names[index], values[index])  # two classes may share a name
        return ranked
