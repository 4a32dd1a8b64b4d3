"""Predictions for single files."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from expt._base.files import expanded
from expt._base.seeding import Draw, derive_seed, own_random_state, seed_globals
from expt._base.validation import Votes, check_value
from expt.config.trust import foreign_targets
from expt.data.batches import named_fields
from expt.data.splits import Splits, Transforms
from expt.datasets.label_map import Classes
from expt.datasets.sample_readers import Axis, CloudReader, PartsReader, Reading
from expt.dist.settings import Dist
from expt.engine.precision import Precision
from expt.errors import ConfigError, DataError
from expt.inference.exported_run import ExportedRun
from expt.inference.passes import Passes
from expt.inference.sources import (
    BuiltInSource,
    OwnSource,
    Source,
    fields_of_points,
    fields_taken,
    naming_input,
    read_with,
)
from expt.inference.stored_run import Given, StoredRun, Weights
from expt.inference.taps import Tap
from expt.log.reporter import class_labels
from expt.runs.describe import UNKNOWN_DATA
from expt.surveys.own import split_fields
from expt.surveys.reader import Units
from expt.surveys.windowed import PointClasses, Rows, gathered, scores_by_windows
from expt.surveys.windows import Windows
from expt.tasks.binary import Binary, Multilabel
from expt.tasks.classification import Classification
from expt.tasks.model_loss import ModelLoss
from expt.tasks.protocols import Task
from expt.tasks.segmentation import Segmentation

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a `Predictor` returns for one input.

    Attributes:
        output: The model's own output, as an array. For segmentation it is (points, classes), with a row for each
            original point.
        scores: The probability of each class by its name, the answer first. For segmentation, a class's score is its
            share of the points. It is empty unless the task has classes.
        labels: For segmentation, the class number of each original point, as (points,). Otherwise None.
        points: For segmentation, those points as the file has them, as (points, 3). Otherwise None.
        chosen: For `task=multilabel`, the names of the classes above its threshold. Otherwise None.
    """

    output: NDArray[np.float32]  # the model's own; for segmentation, a row for each original point
    scores: dict[str, float]  # by class name, the answer first; empty unless the task has classes
    labels: NDArray[np.int64] | None = None  # for segmentation, the class number of each original point
    points: NDArray[np.float64] | None = None  # those points, as the file has them
    chosen: list[str] | None = None  # for task=multilabel, the classes above its threshold

    @property
    def class_name(self) -> str | None:
        """The name of the predicted class, or None if the task has no classes."""
        return next(iter(self.scores), None)

    @property
    def score(self) -> float | None:
        """The score of the predicted class, or None if the task has no classes."""
        return next(iter(self.scores.values()), None)


@dataclass(frozen=True)
class PredictedPoints:
    """Some points of a file, in its order. A class is its place in `Predictor.class_names`."""

    pos: NDArray[np.float64]  # z up; of LAS, in metres
    fields: dict[str, NDArray[Any]]  # a number for each point; `colour` has three, from 0 to 1
    labels: NDArray[np.int64] | None  # the file's own classes; -1 for a point that has none of the run's
    predicted: NDArray[np.int64] | None  # None unless the run segments
    confidence: NDArray[np.float32] | None  # the probability of the predicted class


class Predictor:
    """A trained model with the preprocessing of its run. Call it with a file's path, or with an array.

    Each input goes through the model alone, in float32 and with fixed random draws, so nothing else affects its result.
    The training data is not needed.

    Args:
        run: A run folder, a checkpoint, or an ONNX file that `expt export` wrote.
        weights: `raw`, or `ema` for the averaged weights. `auto` takes those that `ckpt.monitor` watched.
        device: `cpu`, `cuda` or `mps`. `auto` chooses among those that the machine has.
        up: The vertical axis of the point files, if it is not that of the training data.
        columns: The names of the columns of tables without a header, if they are not those of the training data.
        reader: Reads files in expt's place. Given a path, it returns an array, or a sample as the data set would give
            it.
        trust: Lets someone else's checkpoint import and run the code that it names.
        model: Receives the run's weights, in place of a model built from its config. Give each Predictor its own.
        data: A `Splits` that takes the place of the run's own data.
        task: A task that takes the place of the run's own.
        transforms: A `Transforms` that takes the place of the run's own.
        votes: Average this many passes through `data.transforms.vote`. None makes one plain pass.
        units: The units of a survey that states none, of `m`, `cm`, `mm`, `ft` and `us_ft`.

    Attributes:
        model: The network, with the run's weights and in evaluation mode.
        class_names: The names of the classes, in the order of their numbers.

    Raises:
        ConfigError: There is no checkpoint there, an option does not fit the run, or the run names code that is not
            trusted.
        DataError: The file is no checkpoint of an expt run.

    Example:
        predict = expt.Predictor("outputs/latest")
        prediction = predict(np.random.rand(256, 3))  # or a path, such as "chair.ply"
        print(prediction.class_name, prediction.score)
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
        votes: int | None = None,
        units: Units | None = None,
    ) -> None:
        check_value("votes", votes, Votes | None)
        opened = ExportedRun if Path(run).suffix.lower() == ".onnx" and expanded(run).is_file() else StoredRun
        self.stored = stored = opened(run, trust, weights, Given(model, data, task, transforms))
        splits = "test", *(["vote"] if votes else [])
        stored.vet({"model": stored.config["model"], "data.transforms": stored.pipelines(*splits)})
        own_windows = stored.checkpoint.get("data_settings", {}).get("windows")
        kind, node = stored.task_class(), stored.config["data"]
        # expt's data sets, which all declare a fingerprint, turn a file into another sample than its bare array.
        may_be_built_in = "content" in stored.checkpoint["data"] and type(data) is not Splits and not own_windows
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
        self.model, self.class_names, self._inputs = stored.model(), stored.class_names, stored.checkpoint["inputs"]
        self._device = Dist(device=device).pick_device(self.model)
        self.model = self.model.to(self._device)
        layout = {"up": up, "columns": columns, "units": units}
        layout = {name: each for name, each in layout.items() if each is not None}
        is_built_in = str(node["_target_"]).startswith("expt.data.")
        further = fields_taken(self.model, self._inputs, self._by_name)
        self._source = (
            BuiltInSource(node | layout) if is_built_in else OwnSource(self._inputs, further, bool(own_windows))
        )
        self.windows = Windows(**own_windows) if own_windows else getattr(self._source.reader, "windows", None)
        self.segments = self._has_classes and (bool(self.windows) or isinstance(self._source.reader, PartsReader))
        self.segments |= self._labels_points and "pos" in self._inputs["arguments"]
        self._label_map = Classes(node["label_map"]) if is_built_in and node.get("label_map") else None
        if units and not hasattr(self._source.reader, "units"):
            raise ConfigError("units: only for runs on data=lidar. Drop it.")
        if layout and ".pcd" not in self._source.suffixes:
            raise ConfigError(f"{' and '.join(layout)}: only for runs on a built-in data set of point clouds. Drop it.")
        self._passes = Passes(
            model=self.model,
            device=self._device,
            transforms=stored.transforms(*splits),
            check=self._source.check,
            is_packed=self._inputs["packed"],
            by_name=self._by_name,
            further={*further} if self._inputs["arguments"] or further else None,
            votes=votes,
            has_classes=self._has_classes,
        )
        self._reader = reader
        self.suffixes = None if reader else self._source.suffixes  # of the files that it reads; None for any

    @property
    def codes(self) -> list[int]:
        """The code that stands for each class in a LAS file."""
        return self._label_map.first_codes if self._label_map else list(range(len(self.class_names)))

    def __call__(self, source: Source) -> Prediction:
        """Predict on one input.

        Args:
            source: A file's path, a cloud's points (points, 3 or more), or an image's pixels. A dict, a dataclass or a
                graph is taken as a whole sample.

        Returns:
            The model's output, with its classes and their scores.

        Raises:
            DataError: The input cannot be read, or does not fit the model.
        """
        with self._predicting(source) as name:
            source = self._read_by_user(source)
            if self.windows:
                return self._predict_by_windows(list(self._chunks(source, name)), name)
            if not isinstance(source, Mapping) and named_fields(source) is not None:
                return self._predict(source)
            return self._predict_reading(next(self._chunks(source, name)))

    def embed(self, source: Source, layer: str = "auto") -> NDArray[np.float32]:
        """Compute what a layer of the model makes of one input.

        Args:
            source: A file's path, a cloud's points (points, 3 or more), or an image's pixels. A dict, a dataclass or a
                graph is taken as a whole sample.
            layer: A name in `model.named_modules()`, or `output`. `auto` takes what goes into the model's head.

        Returns:
            The layer's output, usually one vector. For segmentation it is (points, channels), with a row for each
            original point.

        Raises:
            ConfigError: The model has no such layer.
            DataError: The input cannot be read, or does not fit the model.
        """
        return copy.copy(self)._tapped_at(layer)(source).output

    def _tapped_at(self, layer: str) -> "Predictor":
        self._passes = dataclasses.replace(self._passes, tap=Tap.at(self.model, layer))
        return self

    @contextlib.contextmanager
    def point_classes(self, path: Path) -> Iterator[PointClasses]:
        """Of a run that `segments`. If it has windows, one of them is all that is held in memory."""
        with contextlib.ExitStack() as stack:
            if self.windows:
                with self._predicting(path) as name:
                    samples = (chunk.sample for chunk in self._chunks(self._read_by_user(path), name))
                    classes = stack.enter_context(gathered(self._by_windows(samples, name)))
            else:
                logits = torch.from_numpy(self(path).output)
                classes = stack.enter_context(gathered([(np.arange(len(logits), dtype=np.uint32), logits)]))
            yield classes

    def points(self, path: str | Path) -> Iterator[PredictedPoints]:
        """Go through a cloud's points and their predictions in chunks, so that a survey need not fit in memory.

        Args:
            path: The cloud's file.

        Returns:
            An iterator of chunks, in the file's order. Each has `pos` (points, 3), a dict of further `fields`, the
            file's own `labels`, the `predicted` class numbers and their `confidence`. The last three are None unless
            the run segments, and `labels` also if the file has none.

        Raises:
            DataError: The file cannot be read.
        """
        path, reader = Path(path), self._source.reader
        with contextlib.ExitStack() as stack:
            classes = stack.enter_context(self.point_classes(path)) if self.segments else None
            stack.enter_context(naming_input(path))
            if isinstance(reader, CloudReader) and self._reader is None:
                chunks: Iterable[tuple[Any, dict[str, Any], Any]] = fields_of_points(reader, path)
            else:
                fields, _ = split_fields(self._source.read(self._read_by_user(path)).sample)
                pos, labels = fields.pop("pos")[:, :3], fields.pop("y", None)
                chunks = [(pos, {n: each for n, each in fields.items() if each.ndim == 1 or n == "colour"}, labels)]
            for pos, fields, labels in chunks:
                own = None if labels is None or classes is None else self._class_numbers(labels)
                yield PredictedPoints(pos, fields, own, *((None, None) if classes is None else classes.take(len(pos))))

    def _class_numbers(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers = self._label_map.numbers(labels) if self._label_map else labels
        is_class = (numbers >= 0) & (numbers < len(self.class_names))
        return np.where(is_class & (numbers != self.stored.config["task"].get("ignore_index")), numbers, -1)

    @contextlib.contextmanager
    def _predicting(self, source: Source) -> Iterator[str]:
        in_float32 = Precision("fp32", self._device).float32_products()
        with naming_input(source) as name, own_random_state(self._device), torch.no_grad(), in_float32:
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE))
            yield name

    def _read_by_user(self, source: Source) -> Source:
        return read_with(self._reader, Path(source)) if self._reader and isinstance(source, str | Path) else source

    def _chunks(self, source: Source, name: str) -> Iterator[Reading]:
        said = set[str | None]([None])
        for reading in self._source.chunks(source):
            if reading.remark not in said:
                log.warning("%s: %s", name, reading.remark)
                said.add(reading.remark)
            yield reading

    def _by_windows(self, samples: Iterable[dict[str, Any]], name: str) -> Iterator[tuple[Rows, Tensor]]:
        def score(window: dict[str, Any]) -> Tensor:
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE))
            return self._output(window)[0]

        assert self.windows
        unlabelled = ({field: each for field, each in sample.items() if field != "y"} for sample in samples)
        return scores_by_windows(unlabelled, self.windows, score, name)

    def _predict_by_windows(self, chunks: list[Reading], name: str) -> Prediction:
        rows, scores = zip(*self._by_windows((chunk.sample for chunk in chunks), name), strict=True)
        points = [np.asarray(each.sample["pos"])[:, :3] if each.points is None else each.points for each in chunks]
        prediction = self._segmented(torch.cat(scores)[np.argsort(np.concatenate(rows))])
        return dataclasses.replace(prediction, points=np.concatenate(points, dtype=np.float64))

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

    def _predict(self, sample: Any) -> Prediction:
        output, is_of_points = self._output(sample)
        if self._passes.tap and not is_of_points:
            return Prediction(output=output.numpy(), scores={})
        if is_of_points:
            return self._segmented(output)
        return Prediction(
            output=output.numpy(), **(self._classes(output.double()) if output.ndim < 2 else {"scores": {}})
        )

    def _output(self, sample: Any) -> tuple[Tensor, bool]:
        return dataclasses.replace(self._passes, model=self.model)(sample)  # a user may have replaced the model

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
        if self._passes.tap or not self._has_classes:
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
